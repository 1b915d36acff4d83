"""The device mesh, and the one table that maps logical axis names onto it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

Axes = tuple[str | None, ...]

AXIS_NAMES = ("data", "fsdp", "tensor")
ROW_AXES = ("data", "fsdp")
MESH_AXES: dict[str | None, tuple[str, ...]] = {
    "rows": ROW_AXES,
    "tokens": ("tensor",),  # between layers, where the backward pass keeps them
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    None: (),
}


def make_mesh(data: int = 1, fsdp: int = 1, tensor: int = 1, devices: Sequence[Any] = ()) -> Mesh:
    # jax.make_mesh refuses GPUs on several nodes, and shapes that split an axis of a TPU's torus.
    shape = (data, fsdp, tensor)
    used = (devices or jax.devices())[: math.prod(shape)]
    grid = mesh_utils.create_device_mesh(shape, used, allow_split_physical_axes=True)
    return Mesh(grid, AXIS_NAMES, axis_types=(AxisType.Auto,) * 3)


def abstract_mesh(data: int = 1, fsdp: int = 1, tensor: int = 1) -> Any:
    """A mesh with no devices, which is enough to give arrays their shardings."""
    return AbstractMesh((data, fsdp, tensor), AXIS_NAMES)


def copies_mesh(mesh: Mesh, tensor: int) -> Mesh:
    """The same devices in the same order, as groups of `tensor` that each hold a whole model."""
    return Mesh(mesh.devices.reshape(-1, 1, tensor), AXIS_NAMES, axis_types=mesh.axis_types)


def row_shards(mesh: Mesh | AbstractMesh) -> int:
    """The number of parts into which the mesh splits a batch."""
    return math.prod(mesh.shape[axis] for axis in ROW_AXES)


def _partition(mesh: Mesh | AbstractMesh, axes: Axes, shape: tuple[int, ...], skip: Axes) -> PartitionSpec:
    parts = []
    for axis, size in zip(axes, shape, strict=False):
        names = tuple(name for name in MESH_AXES[axis] if name not in skip and name in mesh.shape)
        divides = size % math.prod(mesh.shape[name] for name in names) == 0
        parts.append(names if names and divides else None)
    return PartitionSpec(*parts)


def sharding(mesh: Mesh | AbstractMesh, axes: Axes, shape: tuple[int, ...], skip: Axes = ()) -> NamedSharding:
    """Where an array lives. It is replicated over the `skip` mesh axes and any that do not divide it."""
    return NamedSharding(mesh, _partition(mesh, axes, shape, skip))


def device_bytes_of(tree: Any) -> int:
    """On each device, for arrays or shapes with shardings."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def on_mesh(mesh: Mesh) -> AbstractContextManager[object]:
    """Inside a jitted step, tells the functions below which mesh is meant."""
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def local_partition(axes: Axes, shape: tuple[int, ...]) -> PartitionSpec:
    """Over the mesh axes that no enclosing `shard_map` has taken."""
    mesh = jax.sharding.get_abstract_mesh()
    return _partition(mesh, axes, shape, skip=mesh.manual_axes)


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Names the leading axes of an activation."""
    if not jax.sharding.get_abstract_mesh().auto_axes:
        return x
    return jax.lax.with_sharding_constraint(x, local_partition(axes, x.shape))


def per_device(function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
    """Runs `function` on each device's own shards, for work that the compiler cannot split by itself."""
    axes = set(jax.sharding.get_abstract_mesh().auto_axes)
    if not axes:
        return function
    return jax.shard_map(function, in_specs=inputs, out_specs=outputs, axis_names=axes, check_vma=False)
