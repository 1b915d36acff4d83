"""Each expert's matrix times its own tokens, as Triton kernels.

On GPU, XLA would multiply every token by every expert. The tokens come sorted by expert, with each expert's run padded
to whole tiles. Off the GPU, the kernels run in Pallas's interpreter.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int, Shaped

from opd_jax.parallel.devices import platform
from opd_jax.parallel.storage import rounded

Tokens = Float[Array, "tokens _features"]
Matrices = Shaped[Array, "experts outputs inputs"]
Counts = Int[Array, " experts"]  # each a multiple of the tile

_LEAST_SIDE = 16  # of a product on the tensor cores
_COLUMNS, _DEPTH = 128, 32  # of a block of the result, and of what is summed at a time


def tile_for(tokens: int, experts: int) -> int:
    """Rows at a time: about a quarter of an expert's mean share, so that padding adds about an eighth."""
    return min(128, max(_LEAST_SIDE, pallas.next_power_of_2(tokens // (4 * experts))))


def tiled_product(x: Tokens, weights: Matrices, dtype: str, result: str, *, counts: Counts, tile: int) -> Tokens:
    """Each run of `counts[e]` tokens times `weights[e].T`, and zeros after the last."""
    _, outputs, inputs = weights.shape
    x = jnp.pad(x, ((0, 0), (0, -inputs % _LEAST_SIDE)))  # a small adapter is narrower than that
    weights = jnp.pad(weights, ((0, 0), (0, -outputs % _LEAST_SIDE), (0, -inputs % _LEAST_SIDE)))
    return _product(x, weights, counts, dtype, result, tile)[:, :outputs]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _product(x: Tokens, weights: Matrices, counts: Counts, dtype: str, result: str, tile: int) -> Tokens:
    return _by_tile(rounded(x, dtype, dtype), rounded(weights, dtype, dtype), counts, tile, result, transposed=True)


def _forward(x: Tokens, weights: Matrices, counts: Counts, dtype: str, result: str, tile: int) -> tuple[Tokens, tuple]:
    return _product(x, weights, counts, dtype, result, tile), (x, weights, counts)


def _backward(dtype: str, _: str, tile: int, saved: tuple, cotangent: Tokens) -> tuple[Tokens, Matrices | None, None]:
    x, weights, counts = saved
    cotangent = cotangent.astype(dtype)
    to_x = _by_tile(cotangent, rounded(weights, dtype, dtype), counts, tile, x.dtype.name, transposed=False)
    if weights.dtype != jnp.float32:  # frozen
        return to_x, None, None
    return to_x, _by_expert(cotangent, rounded(x, dtype, dtype), counts, tile), None


_product.defvjp(_forward, _backward)


def _dot(left: Array, right: Array) -> Array:
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)


def _call(
    kernel: Callable[..., None], grid: tuple[int, ...], shape: jax.ShapeDtypeStruct, block: pallas.BlockSpec
) -> Callable[..., Array]:
    options = triton.CompilerParams(num_warps=4, num_stages=3)
    return pallas.pallas_call(
        kernel,
        shape,
        grid=grid,
        out_specs=block,
        compiler_params=options,
        interpret=platform() != "gpu",
        name="experts",
    )


def _by_tile(x: Tokens, weights: Matrices, counts: Counts, tile: int, result: str, transposed: bool) -> Tokens:
    """Each tile of tokens times its expert's matrix."""
    width = weights.shape[1 if transposed else 2]
    columns, depth = math.gcd(width, _COLUMNS), math.gcd(x.shape[1], _DEPTH)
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
            return total + _dot(x[rows, summed], matrix)

        turns = (expert < weights.shape[0]).astype(jnp.int32) * (x.shape[1] // depth)  # the last tiles have no expert
        out[...] = jax.lax.fori_loop(0, turns, add, jnp.zeros((tile, columns))).astype(out.dtype)

    shape, block = jax.ShapeDtypeStruct((len(x), width), result), pallas.BlockSpec((tile, columns), lambda i, j: (i, j))
    return _call(kernel, (len(x) // tile, width // columns), shape, block)(owners, x, weights)


def _by_expert(left: Tokens, right: Tokens, counts: Counts, tile: int) -> Matrices:
    """For each expert, left.T @ right over its own tokens."""
    rows, columns = (math.gcd(x.shape[1], _COLUMNS) for x in (left, right))
    depth, ends = min(tile, _DEPTH), jnp.cumsum(counts, dtype=jnp.int32)

    def kernel(starts: Array, ends: Array, left: Array, right: Array, out: Array) -> None:
        expert, row, column = (pallas.program_id(axis) for axis in range(3))

        def add(turn: Array, total: Array) -> Array:
            tokens = pallas.ds(turn * depth, depth)
            return total + _dot(
                left[tokens, pallas.ds(row * rows, rows)].T, right[tokens, pallas.ds(column * columns, columns)]
            )

        out[...] = jax.lax.fori_loop(starts[expert] // depth, ends[expert] // depth, add, jnp.zeros((rows, columns)))

    shape = jax.ShapeDtypeStruct((len(counts), left.shape[1], right.shape[1]), jnp.float32)
    grid = len(counts), left.shape[1] // rows, right.shape[1] // columns
    block = pallas.BlockSpec((None, rows, columns), lambda expert, i, j: (expert, i, j))
    return _call(kernel, grid, shape, block)(ends - counts, ends, left, right)
