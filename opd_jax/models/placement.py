"""The meshes and kernels that suit some models and devices."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from opd_jax.config import MeshShape
from opd_jax.errors import UserError
from opd_jax.kernels.checks import Sizes, checked_kernels
from opd_jax.kernels.table import Job, Kernels
from opd_jax.models.architecture import Architecture
from opd_jax.models.model import Model
from opd_jax.parallel.chips import slices_of
from opd_jax.parallel.mesh import abstract_mesh, make_mesh


def parameter_count(architecture: Architecture) -> int:
    model = Model({}, architecture, None, "float32", abstract_mesh())
    return sum(shape.size for shape in model.shapes("float32").values())


def tensor_sizes(spec: Architecture, devices: int) -> list[int]:
    """Those that split both the heads and the devices evenly."""
    return [size for size in range(1, spec.heads + 1) if spec.heads % size == 0 and devices % size == 0]


def mesh_shapes(given: MeshShape, devices: int, models: Sequence[Architecture], slices: int = 1) -> list[MeshShape]:
    """Fills in the axes left at 0: one way for each `expert` and `tensor`, from the least, with the most `fsdp`."""
    fixed = (given.data or slices) * (given.fsdp or 1) * (given.expert or 1) * (given.tensor or 1)
    complete = given.data and given.fsdp and given.tensor
    if slices > 1 and (given.data % slices or devices % fixed or (complete and fixed < devices)):
        raise UserError(
            f"On {slices} slices of {devices // slices} chips, mesh.data must be a multiple of {slices}, "
            "and the other axes must fit in one slice. Leave mesh.data at 0."
        )
    if fixed > devices or (devices % fixed and not complete):
        raise UserError(
            f"The mesh needs {fixed} devices or a multiple, but there are {devices}. "
            "Change mesh.data, mesh.fsdp, mesh.expert or mesh.tensor."
        )
    experts = math.gcd(*(model.experts.total for model in models if model.experts)) or 1
    if experts % (given.expert or 1):
        raise UserError(
            f"mesh.expert={given.expert} must divide the number of experts of each model that has them, and one must."
        )
    if complete:  # it may leave some devices unused
        return [given.model_copy(update={"expert": given.expert or 1})]

    def tensors(expert: int) -> list[int]:
        free = devices * (given.expert or 1) // (fixed * expert)
        if given.tensor:
            return [given.tensor]
        return [free] if given.data and given.fsdp else tensor_sizes(models[0], free)

    def filled(expert: int, tensor: int) -> MeshShape:
        rest = devices // (expert * tensor)
        if given.data:
            return MeshShape(data=given.data, fsdp=rest // given.data, expert=expert, tensor=tensor)
        widths = (model.width // math.gcd(model.width, expert) for model in models)  # both axes split them
        fsdp = given.fsdp or math.gcd(rest // slices, *widths)
        return MeshShape(data=rest // fsdp, fsdp=fsdp, expert=expert, tensor=tensor)

    most = math.gcd(experts, devices // fixed)
    sizes = [given.expert] if given.expert else [size for size in range(1, most + 1) if most % size == 0]
    return [filled(expert, tensor) for expert in sizes for tensor in tensors(expert)]


def mesh_for(models: Sequence[Architecture], given: MeshShape) -> Mesh:
    shape = mesh_shapes(given, jax.device_count(), models, len(slices_of(jax.devices())))[0].model_dump()
    if jax.process_count() > 1 and math.prod(shape.values()) < jax.device_count():
        raise UserError(f"On several hosts the mesh must use all {jax.device_count()} devices. Leave an axis at 0.")
    return make_mesh(**shape)


def job_for(models: Sequence[Architecture], dtype: str, attention: str = "auto", deterministic: bool = False) -> Job:
    return Job(dtype, max(spec.head_dim for spec in models), attention, deterministic)


def kernels_for(models: Sequence[Architecture], job: Job, mesh: Mesh) -> Kernels:
    """Checked on these devices, at these models' sizes."""

    def sizes(spec: Architecture) -> Sizes:
        expert = (spec.mlp_width, spec.width) if spec.experts else None
        return Sizes(spec.heads, spec.kv_heads, spec.head_dim, spec.window, expert)

    return checked_kernels(job, tuple(map(sizes, models)), mesh)
