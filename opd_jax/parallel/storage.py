"""How bfloat16 is held on each kind of device. Only this module knows that a CPU keeps it as uint16."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from opd_jax.parallel.devices import on_cpu

Tree = TypeVar("Tree")


def activation_dtype(dtype: str) -> str:
    """XLA's CPU backend computes bfloat16 only in products, and converts all around everything else."""
    return "float32" if on_cpu() else dtype


def storage_dtype(dtype: str) -> str:
    """On CPU, reading or writing a slice of bfloat16 converts the whole array. Its bits are spared that."""
    return "uint16" if on_cpu() and dtype == "bfloat16" else dtype


def to_storage(x: Array, like: Array | None = None) -> Array:
    """With `like`, an array in storage, `x` first takes the dtype that it stands for."""
    if like is not None:
        x = x.astype(jnp.bfloat16 if like.dtype == jnp.uint16 else like.dtype)
    return x.view(storage_dtype(x.dtype.name))


def from_storage(x: Array) -> Array:
    return x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x


def rounded(x: Array, dtype: str, result: DTypeLike) -> Array:
    """`x`, perhaps from `to_storage`, at the precision of `dtype` in an array of `result`."""
    x = from_storage(x)
    if x.dtype == jnp.float32 and dtype == "bfloat16":  # XLA may drop a mere cast there and back
        x = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return x.astype(result)


def not_before(x: Array, weights: Tree) -> Tree:
    """Left alone, a CPU widens all layers' weights before it uses any. It ignores barriers, but not a dependency."""
    zero = jnp.isnan(x.ravel()[0]).astype(jnp.uint16)
    return jax.tree.map(lambda weight: weight | zero if weight.dtype == jnp.uint16 else weight, weights)
