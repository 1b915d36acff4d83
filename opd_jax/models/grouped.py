"""Each expert's matrix times its own tokens, with all three products, forward and backward, in the computation dtype.

The tokens come sorted by expert, and each expert's run is padded to whole tiles.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import next_power_of_2
from jaxtyping import Array

from opd_jax.models import grouped_gpu, grouped_tpu
from opd_jax.models.grouped_shapes import Counts, Matrices, Tokens
from opd_jax.parallel.devices import has_kernels, platform
from opd_jax.parallel.storage import activation_dtype, rounded


class Products(NamedTuple):
    """One kind of device's way to multiply."""

    by_tile: Callable[..., Tokens]  # each token times its expert's matrix, and zeros after the last expert's
    by_expert: Callable[..., Matrices]  # left.T @ right, over each expert's own tokens
    least_tile: int
    most_tile: int

    def tile_for(self, tokens: int, experts: int) -> int:
        """Rows at a time: about a quarter of an expert's mean share, so that padding adds about an eighth."""
        return min(self.most_tile, max(self.least_tile, next_power_of_2(tokens // (4 * experts))))


def _ragged_dot(left: Array, right: Array, counts: Counts, axes: jax.lax.RaggedDotDimensionNumbers) -> Array:
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jax.lax.ragged_dot_general(left, right, counts, axes, precision, preferred_element_type=jnp.float32)


def _plain_by_tile(x: Tokens, weights: Matrices, counts: Counts, tile: int, result: str, transposed: bool) -> Tokens:
    summed = ([1], [2 if transposed else 1])
    axes = jax.lax.RaggedDotDimensionNumbers((summed, ([], [])), lhs_ragged_dimensions=[0], rhs_group_dimensions=[0])
    return _ragged_dot(x, weights, counts, axes).astype(result)


def _plain_by_expert(left: Tokens, right: Tokens, counts: Counts, tile: int) -> Matrices:
    summed = ([0], [0])
    axes = jax.lax.RaggedDotDimensionNumbers((summed, ([], [])), lhs_ragged_dimensions=[0], rhs_group_dimensions=[])
    return _ragged_dot(left, right, counts, axes)


PRODUCTS = {
    "plain": Products(_plain_by_tile, _plain_by_expert, 1, 1),  # off the TPU, XLA runs every expert on every token
    "gpu": Products(grouped_gpu.by_tile, grouped_gpu.by_expert, 16, 128),
    "tpu": Products(grouped_tpu.by_tile, grouped_tpu.by_expert, 16, 512),
}


def best_products(dtype: str) -> Products:
    """The TPU's kernels cannot be asked for float32's full precision."""
    if not has_kernels() or (platform() == "tpu" and dtype == "float32"):
        return PRODUCTS["plain"]
    return PRODUCTS[platform()]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 5, 6))
def grouped_product(
    products: Products, tile: int, counts: Counts, x: Tokens, weights: Matrices, dtype: str, result: str
) -> Tokens:
    """Each run of `counts[e]` tokens times `weights[e].T`, and zeros after the last."""
    return products.by_tile(_operand(x, dtype), _operand(weights, dtype), counts, tile, result, transposed=True)


def _forward(
    products: Products, tile: int, counts: Counts, x: Tokens, weights: Matrices, dtype: str, result: str
) -> tuple[Tokens, tuple]:
    return grouped_product(products, tile, counts, x, weights, dtype, result), (counts, x, weights)


def _backward(
    products: Products, tile: int, dtype: str, _: str, saved: tuple, cotangent: Tokens
) -> tuple[None, Tokens, Matrices | None]:
    counts, x, weights = saved
    cotangent = _operand(cotangent, dtype)
    to_x = products.by_tile(cotangent, _operand(weights, dtype), counts, tile, x.dtype.name, transposed=False)
    if weights.dtype != jnp.float32:  # frozen
        return None, to_x, None
    return None, to_x, products.by_expert(cotangent, _operand(x, dtype), counts, tile)


grouped_product.defvjp(_forward, _backward)


def _operand(x: Array, dtype: str) -> Array:
    return rounded(x, dtype, activation_dtype(dtype))
