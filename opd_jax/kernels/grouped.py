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

from opd_jax.kernels import grouped_megablox, grouped_plain, grouped_triton
from opd_jax.kernels.shapes import Counts, Matrices, TokenFeatures
from opd_jax.parallel.storage import activation_dtype, rounded


class Products(NamedTuple):
    """One kind of device's way to multiply."""

    by_tile: Callable[..., TokenFeatures]  # each token times its expert's matrix, and zeros after the last expert's
    by_expert: Callable[..., Matrices]  # left.T @ right, over each expert's own tokens
    least_tile: int
    most_tile: int

    def tile_for(self, tokens: int, experts: int) -> int:
        """Rows at a time: about a quarter of an expert's mean share, so that padding adds about an eighth."""
        return min(self.most_tile, max(self.least_tile, next_power_of_2(tokens // (4 * experts))))


PRODUCTS = {
    "plain": Products(grouped_plain.by_tile, grouped_plain.by_expert, 1, 1),
    "triton": Products(grouped_triton.by_tile, grouped_triton.by_expert, 16, 128),
    "megablox": Products(grouped_megablox.by_tile, grouped_megablox.by_expert, 16, 512),
}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 5, 6))
def grouped_product(
    products: Products, tile: int, counts: Counts, x: TokenFeatures, weights: Matrices, dtype: str, result: str
) -> TokenFeatures:
    """Each run of `counts[e]` tokens times `weights[e].T`, and zeros after the last."""
    return products.by_tile(_operand(x, dtype), _operand(weights, dtype), counts, tile, result, transposed=True)


def _forward(
    products: Products, tile: int, counts: Counts, x: TokenFeatures, weights: Matrices, dtype: str, result: str
) -> tuple[TokenFeatures, tuple]:
    return grouped_product(products, tile, counts, x, weights, dtype, result), (counts, x, weights)


def _backward(
    products: Products, tile: int, dtype: str, _: str, saved: tuple, cotangent: TokenFeatures
) -> tuple[None, TokenFeatures, Matrices | None]:
    counts, x, weights = saved
    cotangent = _operand(cotangent, dtype)
    to_x = products.by_tile(cotangent, _operand(weights, dtype), counts, tile, x.dtype.name, transposed=False)
    if weights.dtype != jnp.float32:  # frozen
        return None, to_x, None
    return None, to_x, products.by_expert(cotangent, _operand(x, dtype), counts, tile)


grouped_product.defvjp(_forward, _backward)


def _operand(x: Array, dtype: str) -> Array:
    return rounded(x, dtype, activation_dtype(dtype))
