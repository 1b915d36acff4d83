"""The grouped products in plain JAX. Off the TPU, XLA runs every expert on every token."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from opd_jax.kernels.shapes import Counts, Matrices, TokenFeatures


def _ragged_dot(left: Array, right: Array, counts: Counts, axes: jax.lax.RaggedDotDimensionNumbers) -> Array:
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jax.lax.ragged_dot_general(left, right, counts, axes, precision, preferred_element_type=jnp.float32)


def by_tile(
    x: TokenFeatures, weights: Matrices, counts: Counts, tile: int, result: str, transposed: bool
) -> TokenFeatures:
    summed = ([1], [2 if transposed else 1])
    axes = jax.lax.RaggedDotDimensionNumbers((summed, ([], [])), lhs_ragged_dimensions=[0], rhs_group_dimensions=[0])
    return _ragged_dot(x, weights, counts, axes).astype(result)


def by_expert(left: TokenFeatures, right: TokenFeatures, counts: Counts, tile: int) -> Matrices:
    summed = ([0], [0])
    axes = jax.lax.RaggedDotDimensionNumbers((summed, ([], [])), lhs_ragged_dimensions=[0], rhs_group_dimensions=[])
    return _ragged_dot(left, right, counts, axes)
