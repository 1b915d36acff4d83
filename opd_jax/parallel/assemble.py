"""Makes a sharded array from parts that different hosts hold. The devices' own links carry them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec


def assemble(own: dict[int, np.ndarray], target: jax.ShapeDtypeStruct, stacked: bool) -> jax.Array:
    """The sum over hosts of their `own` layers, which are zero where another host has the values.

    An array that is not `stacked` is one layer. A device needs room for a few whole layers. All hosts must take part.
    """
    if jax.process_count() == 1:
        values = np.empty(target.shape, target.dtype)
        for layer in list(own):  # popped, so that the host never holds them twice
            values[layer if stacked else ...] = own.pop(layer)
        return jax.make_array_from_callback(target.shape, target.sharding, values.__getitem__)

    mesh, shape = target.sharding.mesh, target.shape[stacked:]
    each_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    sender, *others = mesh.local_devices
    zeros = [jnp.zeros((1, *shape), target.dtype, device=device) for device in (sender, *others)]
    whole = jnp.zeros(target.shape, target.dtype, device=target.sharding)
    for layer in range(target.shape[0] if stacked else 1):
        parts = [jax.device_put(own[layer][None], sender) if layer in own else zeros[0], *zeros[1:]]
        layers = jax.make_array_from_single_device_arrays((mesh.size, *shape), each_device, parts)
        # Without the wait, a host would queue all of its layers on one device.
        whole = _adder(target.sharding)(whole, layers, layer if stacked else None).block_until_ready()
    return whole


@functools.cache
def _adder(sharding: NamedSharding) -> Callable[..., Any]:
    mesh = sharding.mesh

    def add(whole: jax.Array, parts: jax.Array, layer: int | None) -> jax.Array:
        total = jax.shard_map(
            lambda part: jax.lax.psum(part[0], mesh.axis_names),
            mesh=mesh,
            in_specs=PartitionSpec(mesh.axis_names),
            out_specs=PartitionSpec(),
        )(parts)
        return total if layer is None else jax.lax.dynamic_update_index_in_dim(whole, total, layer, 0)

    return jax.jit(add, out_shardings=sharding, donate_argnames="whole", keep_unused=True)
