"""How weights are held, and made ready for a layer. Only this module knows that a CPU keeps bfloat16 as uint16."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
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
    if x.dtype == jnp.dtype(result) == jnp.float32 and dtype == "bfloat16":  # XLA may drop a mere cast there and back
        x = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return x.astype(result)


def stored_as(x: Array, dtype: str) -> Array:
    return to_storage(from_storage(x).astype(dtype))


@struct.dataclass
class Trained:
    """A weight in the computation dtype, whose gradient is wanted in float32."""

    value: Array
    master: Array  # a float32 stand-in, for which the gradient is taken. Its values are never read


def ready(weights: Tree, dtype: str, after: Array | None = None) -> Tree:
    """Plain arrays with the precision of `dtype`, for a layer. Those that take a gradient are float32.

    Where layers are unrolled, `after` is the layer's input.
    """
    if after is not None:
        weights = _not_before(after, weights)

    def prepare(weight: Any) -> Array:
        if isinstance(weight, Trained):
            return _with_gradient_to(weight.master, rounded(weight.value, dtype, jnp.float32))
        return rounded(weight, dtype, from_storage(weight).dtype)

    return jax.tree.map(prepare, weights, is_leaf=lambda node: isinstance(node, Trained))


@jax.custom_jvp
def _with_gradient_to(master: Array, value: Array) -> Array:
    return value


_with_gradient_to.defjvp(lambda primals, tangents: (primals[1], tangents[0]), symbolic_zeros=True)


def _not_before(x: Array, weights: Tree) -> Tree:
    """Left alone, a CPU widens all layers' weights before it uses any. It ignores barriers, but not a dependency."""
    zero = jnp.isnan(x.ravel()[0]).astype(jnp.uint16)
    return jax.tree.map(lambda weight: weight | zero if weight.dtype == jnp.uint16 else weight, weights)
