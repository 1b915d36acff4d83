"""The grouped products on GPU, as Triton kernels. Off the GPU, they run in Pallas's interpreter."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jaxtyping import Array

from opd_jax.kernels import triton
from opd_jax.kernels.shapes import Counts, Matrices, TokenFeatures

_COLUMNS = 128  # of a block of the result


def by_tile(
    x: TokenFeatures, weights: Matrices, counts: Counts, tile: int, result: str, transposed: bool
) -> TokenFeatures:
    width = weights.shape[1 if transposed else 2]
    return _by_tile(_widened(x), _widened(weights), counts, tile, result, transposed)[:, :width]


def by_expert(left: TokenFeatures, right: TokenFeatures, counts: Counts, tile: int) -> Matrices:
    return _by_expert(_widened(left), _widened(right), counts, tile)[:, : left.shape[1], : right.shape[1]]


def _widened(x: Array) -> Array:
    """A small adapter is narrower than the tensor cores take."""
    return jnp.pad(x, [(0, 0)] + [(0, -side % triton.LEAST_SIDE) for side in x.shape[1:]])


def _call(
    kernel: Callable[..., None], grid: tuple[int, ...], shape: jax.ShapeDtypeStruct, block: pallas.BlockSpec
) -> Callable[..., Array]:
    return triton.call(kernel, shape, warps=4, stages=3, grid=grid, out_specs=block, name="experts")


def _depth(x: Array) -> int:
    """The terms that are summed at a time, as measured on an H100. They fill the same shared memory in any dtype."""
    return 128 // x.dtype.itemsize


def _by_tile(
    x: TokenFeatures, weights: Matrices, counts: Counts, tile: int, result: str, transposed: bool
) -> TokenFeatures:
    """Each tile of tokens times its expert's matrix."""
    width = weights.shape[1 if transposed else 2]
    columns, depth = math.gcd(width, _COLUMNS), math.gcd(x.shape[1], _depth(x))
    owners = (jnp.arange(0, len(x), tile)[:, None] >= jnp.cumsum(counts)).sum(1, dtype=jnp.int32)

    def kernel(owners: Array, x: Array, weights: Array, out: Array) -> None:
        rows, own_columns = (
            pallas.ds(pallas.program_id(0) * tile, tile),
            pallas.ds(pallas.program_id(1) * columns, columns),
        )
        expert = owners[pallas.program_id(0)]

        def add(turn: Array, total: Array) -> Array:
            summed = pallas.ds(turn * depth, depth)
            matrix = weights[expert, own_columns, summed].T if transposed else weights[expert, summed, own_columns]
            return total + triton.dot(x[rows, summed], matrix)

        turns = (expert < weights.shape[0]).astype(jnp.int32) * (x.shape[1] // depth)  # the last tiles have no expert
        out[...] = jax.lax.fori_loop(0, turns, add, jnp.zeros((tile, columns))).astype(out.dtype)

    shape, block = jax.ShapeDtypeStruct((len(x), width), result), pallas.BlockSpec((tile, columns), lambda i, j: (i, j))
    return _call(kernel, (len(x) // tile, width // columns), shape, block)(owners, x, weights)


def _by_expert(left: TokenFeatures, right: TokenFeatures, counts: Counts, tile: int) -> Matrices:
    """For each expert, left.T @ right over its own tokens."""
    rows, columns = (math.gcd(x.shape[1], _COLUMNS) for x in (left, right))
    depth, ends = min(tile, _depth(left)), jnp.cumsum(counts, dtype=jnp.int32)

    def kernel(starts: Array, ends: Array, left: Array, right: Array, out: Array) -> None:
        expert, row, column = (pallas.program_id(axis) for axis in range(3))

        def add(turn: Array, total: Array) -> Array:
            tokens = pallas.ds(turn * depth, depth)
            return total + triton.dot(
                left[tokens, pallas.ds(row * rows, rows)].T, right[tokens, pallas.ds(column * columns, columns)]
            )

        out[...] = jax.lax.fori_loop(starts[expert] // depth, ends[expert] // depth, add, jnp.zeros((rows, columns)))

    shape = jax.ShapeDtypeStruct((len(counts), left.shape[1], right.shape[1]), jnp.float32)
    grid = len(counts), left.shape[1] // rows, right.shape[1] // columns
    block = pallas.BlockSpec((None, rows, columns), lambda expert, i, j: (expert, i, j))
    return _call(kernel, grid, shape, block)(ends - counts, ends, left, right)
