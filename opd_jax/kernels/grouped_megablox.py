"""The grouped products on TPU, by JAX's Megablox kernels. Off the TPU, they run in Pallas's interpreter."""

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

from opd_jax.kernels import tpu
from opd_jax.kernels.shapes import Counts, Matrices, TokenFeatures
from opd_jax.parallel.devices import platform


def by_tile(
    x: TokenFeatures, weights: Matrices, counts: Counts, tile: int, result: str, transposed: bool
) -> TokenFeatures:
    tiling = tile, _block(x.shape[1], 2048), _block(weights.shape[1 if transposed else 2], 2048)
    some = counts.at[0].add(tile * (counts.sum() == 0))  # so that the kernel's grid is never empty
    y = gmm(x, weights, some, jnp.dtype(result), tiling, transpose_rhs=transposed, interpret=platform() != "tpu")
    return jnp.where(jnp.arange(len(y))[:, None] < counts.sum(), y, 0)  # the kernel never wrote the rest


def by_expert(left: TokenFeatures, right: TokenFeatures, counts: Counts, tile: int) -> Matrices:
    tiling = tile, _block(left.shape[1], 1024), _block(right.shape[1], 1024)  # it holds three float32 results
    return tgmm(left.T, right, counts, jnp.dtype("float32"), tiling, interpret=platform() != "tpu")


def _block(side: int, most: int) -> int:
    """A whole side, or a multiple of 128 that divides it if there is one. A partial block costs as much as a whole."""
    if not tpu.takes_large_blocks():
        most = 768
    if side <= most:
        return side
    return next((block for block in range(most, 511, -tpu.LANES) if side % block == 0), most)
