"""The shapes that the mesh can take for some models and devices."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from opd_jax.config import MeshShape
from opd_jax.errors import UserError
from opd_jax.models.architecture import Architecture
from opd_jax.models.model import Model
from opd_jax.parallel.mesh import abstract_mesh, make_mesh


def parameter_count(architecture: Architecture) -> int:
    model = Model({}, architecture, None, "float32", abstract_mesh())
    return sum(shape.size for shape in model.shapes("float32").values())


def tensor_sizes(spec: Architecture, devices: int) -> list[int]:
    """Those that split both the heads and the devices evenly."""
    return [size for size in range(1, spec.heads + 1) if spec.heads % size == 0 and devices % size == 0]


def mesh_shapes(given: MeshShape, devices: int, models: Sequence[Architecture]) -> list[MeshShape]:
    """The ways to fill in the axes left at 0: one for each `tensor`, from the least, with the most `fsdp`."""
    fixed = math.prod(size or 1 for size in (given.data, given.fsdp, given.tensor))
    if fixed > devices or (devices % fixed and not (given.data and given.fsdp and given.tensor)):
        raise UserError(
            f"The mesh needs {fixed} devices or a multiple, but there are {devices}. "
            "Change mesh.data, mesh.fsdp or mesh.tensor."
        )
    free = devices // fixed
    if given.data and given.fsdp:
        return [MeshShape(data=given.data, fsdp=given.fsdp, tensor=given.tensor or free)]

    def with_tensor(tensor: int) -> MeshShape:
        rows = devices // tensor
        if given.data:
            return MeshShape(data=given.data, fsdp=rows // given.data, tensor=tensor)
        fsdp = given.fsdp or math.gcd(rows, *(model.width for model in models))
        return MeshShape(data=rows // fsdp, fsdp=fsdp, tensor=tensor)

    return [with_tensor(size) for size in ([given.tensor] if given.tensor else tensor_sizes(models[0], free))]


def mesh_for(models: Sequence[Architecture], given: MeshShape) -> Mesh:
    shape = mesh_shapes(given, jax.device_count(), models)[0]
    if jax.process_count() > 1 and shape.data * shape.fsdp * shape.tensor < jax.device_count():
        raise UserError(f"On several hosts the mesh must use all {jax.device_count()} devices. Leave an axis at 0.")
    return make_mesh(shape.data, shape.fsdp, shape.tensor)
