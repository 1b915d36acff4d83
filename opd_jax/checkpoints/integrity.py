"""Checks on arrays that are written or read. They run on the devices, so each host touches only its own shards."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, UInt32

from opd_jax.models.model import Weights


def checksums(arrays: Weights) -> dict[str, int]:
    """Equal on every mesh, and changed by any one flipped bit."""
    return {name: int(total) for name, total in jax.device_get(_checksums(arrays)).items()}


def not_finite(arrays: Weights) -> list[str]:
    """The names of those that hold NaN or infinity."""
    return [name for name, finite in jax.device_get(_finite(arrays)).items() if not finite]


@jax.jit
def _checksums(arrays: Weights) -> dict[str, UInt32[Array, ""]]:
    return {name: _checksum(array) for name, array in arrays.items()}


def _checksum(array: Array) -> UInt32[Array, ""]:
    """The sum, modulo 2^32, of each element's bits times an odd number that tells its place."""
    bits = array.view(f"uint{8 * array.dtype.itemsize}").astype(jnp.uint32)
    place = jnp.zeros(array.shape, jnp.uint32)
    for axis in range(array.ndim):
        stride = jnp.uint32(math.prod(array.shape[axis + 1 :]) % 2**32)
        place += stride * jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    return (bits * (2 * place + 1)).sum(dtype=jnp.uint32)


@jax.jit
def _finite(arrays: Weights) -> dict[str, Bool[Array, ""]]:
    return {name: jnp.isfinite(array).all() for name, array in arrays.items()}
