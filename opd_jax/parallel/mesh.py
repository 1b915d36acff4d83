"""The device mesh, and the one table that maps logical axis names onto it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from opd_jax.parallel.chips import slices_of

Axes = tuple[str | None, ...]

AXIS_NAMES = ("data", "fsdp", "expert", "tensor")
ROW_AXES = ("data", "fsdp", "expert")
MESH_AXES: dict[str | None, tuple[str, ...]] = {
    "rows": ROW_AXES,
    "replicas": ("data",),  # rows, while the other row axes split the width
    "tokens": ("tensor",),  # between layers, where the backward pass keeps them
    "experts": ("expert", "fsdp"),  # whole experts are gathered without a transposition
    "own experts": ("expert",),  # once gathered
    "embed": ("fsdp", "expert"),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    None: (),
}


def make_mesh(data: int = 1, fsdp: int = 1, expert: int = 1, tensor: int = 1, devices: Sequence[Any] = ()) -> Mesh:
    """Only `data` crosses the slow network between a TPU's slices."""
    # jax.make_mesh refuses GPUs on several nodes, and shapes that split an axis of a TPU's torus.
    used = (devices or jax.devices())[: data * fsdp * expert * tensor]
    slices = slices_of(used)
    shape = (data // len(slices), fsdp, expert, tensor)
    grids = [mesh_utils.create_device_mesh(shape, own, allow_split_physical_axes=True) for own in slices]
    return Mesh(np.concatenate(grids), AXIS_NAMES, axis_types=(AxisType.Auto,) * len(AXIS_NAMES))


def abstract_mesh(data: int = 1, fsdp: int = 1, expert: int = 1, tensor: int = 1) -> Any:
    """A mesh with no devices, which is enough to give arrays their shardings."""
    return AbstractMesh((data, fsdp, expert, tensor), AXIS_NAMES)


def copies_mesh(mesh: Mesh, tensor: int) -> Mesh:
    """The same devices in the same order, as groups of `tensor` that each hold a whole model."""
    return Mesh(mesh.devices.reshape(-1, 1, 1, tensor), AXIS_NAMES, axis_types=mesh.axis_types)


def describe_mesh(sizes: Mapping[str, int]) -> str:
    """Most models have no experts, so that axis is named only when in use."""
    return " x ".join(f"{axis} {size}" for axis, size in sizes.items() if axis != "expert" or size > 1)


def row_shards(mesh: Mesh | AbstractMesh) -> int:
    """The number of parts into which the mesh splits a batch."""
    return math.prod(mesh.shape[axis] for axis in ROW_AXES)


def _partition(mesh: Mesh | AbstractMesh, axes: Axes, shape: tuple[int, ...], skip: Axes) -> PartitionSpec:
    """Each mesh axis splits the first of the array's axes that asks for it, and that it divides."""
    free = {name: count for name, count in mesh.shape.items() if name not in skip}
    parts = []
    for axis, size in zip(axes, shape, strict=False):
        names = []
        for name in MESH_AXES[axis]:
            if name in free and size % free[name] == 0:
                size //= free.pop(name)
                names.append(name)
        parts.append(tuple(names) or None)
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
