"""Chooses the shape of the mesh for some models and devices."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh, Mesh

from opd_jax.config import MeshShape
from opd_jax.errors import UserError
from opd_jax.models.architecture import Architecture
from opd_jax.models.model import Model
from opd_jax.parallel.devices import device_bytes
from opd_jax.parallel.mesh import AXIS_NAMES, make_mesh

# Sampling holds a whole copy of the student on every `tensor` group. It may take this share of a device.
_SAMPLER_SHARE = 0.3


def parameter_count(architecture: Architecture) -> int:
    model = Model({}, architecture, None, "float32", AbstractMesh((1, 1, 1), AXIS_NAMES))  # type: ignore[arg-type]
    return sum(shape.size for shape in model.shapes("float32").values())


def choose_shape(given: MeshShape, devices: int, device_bytes: float, models: Sequence[Architecture]) -> MeshShape:
    """Fills in the axes left at 0: the least `tensor` that lets the first model sample, then the most `fsdp`."""
    fixed = math.prod(size or 1 for size in (given.data, given.fsdp, given.tensor))
    if fixed > devices or (devices % fixed and not (given.data and given.fsdp and given.tensor)):
        raise UserError(
            f"The mesh needs {fixed} devices or a multiple, but there are {devices}. "
            "Change mesh.data, mesh.fsdp or mesh.tensor."
        )
    free, tensor = devices // fixed, given.tensor
    if not tensor:
        needed = 2 * parameter_count(models[0]) / (_SAMPLER_SHARE * device_bytes)
        sizes = [size for size in range(1, free + 1) if math.gcd(free, models[0].heads) % size == 0]
        tensor = free if given.data and given.fsdp else next((size for size in sizes if size >= needed), sizes[-1])
        free //= tensor
    fsdp = given.fsdp or (free if given.data else math.gcd(free, *(model.width for model in models)))
    return MeshShape(data=given.data or free // (1 if given.fsdp else fsdp), fsdp=fsdp, tensor=tensor)


def mesh_for(models: Sequence[Architecture], given: MeshShape) -> Mesh:
    shape = choose_shape(given, jax.device_count(), device_bytes(), models)
    if jax.process_count() > 1 and shape.data * shape.fsdp * shape.tensor < jax.device_count():
        raise UserError(f"On several hosts the mesh must use all {jax.device_count()} devices. Leave an axis at 0.")
    return make_mesh(shape.data, shape.fsdp, shape.tensor)
