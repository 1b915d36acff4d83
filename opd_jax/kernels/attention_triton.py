"""FlashAttention over one packed row, as Triton kernels. JAX's own visits the blocks of other sequences too.

Each program holds one block of one head, and walks over a list of the blocks that it meets: of keys for the output
and the queries' gradient, and of queries for the keys' and values'. Off the GPU, they run in Pallas's interpreter.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas
from jaxtyping import Array, Bool, Int

from opd_jax.kernels import triton
from opd_jax.kernels.saving import COSTLY
from opd_jax.kernels.shapes import MASKED, Row
from opd_jax.kernels.spans import Spans

Sums = TypeVar("Sums")

BLOCK = 128  # a row is a multiple of it
_LOG2_E = math.log2(math.e)  # logits are in bits, as exp2 is what the hardware has


class _Route(NamedTuple):
    """For each held block, the blocks to walk over. Those that need no mask come first."""

    order: Int[Array, "held walked"]
    unmasked: Int[Array, " held"]
    needed: Int[Array, " held"]

    @classmethod
    def of(cls, needed: Bool[Array, "held walked"], whole: Bool[Array, "held walked"]) -> Self:
        return cls(jnp.argsort(2 - needed.astype(jnp.int32) - whole, axis=1), whole.sum(1), needed.sum(1))

    def walk(self, add: Callable[[Array, Sums, bool], Sums], sums: Sums) -> Sums:
        """Inside a kernel. Calls `add(block, sums, masked)` for each block on this program's list."""
        held = pallas.program_id(0)
        unmasked, needed = self.unmasked[held], self.needed[held]
        sums = jax.lax.fori_loop(0, unmasked, lambda turn, sums: add(self.order[held, turn], sums, False), sums)
        return jax.lax.fori_loop(unmasked, needed, lambda turn, sums: add(self.order[held, turn], sums, True), sums)


class Routes(NamedTuple):
    """A row's lists of blocks for the three kernels. They are made once, for all layers."""

    spans: Spans
    forward: _Route
    to_queries: _Route
    to_keys: _Route


def prepare(spans: Spans, dim: int) -> Routes:
    held = _held(dim)
    to_keys = _Route.of(*(x.T for x in spans.blocks(held // 4, held)))
    return Routes(spans, _Route.of(*spans.blocks(held, held // 2)), _Route.of(*spans.blocks(held, held // 4)), to_keys)


def attend(queries: Row, keys: Row, values: Row, routes: Routes, window: int, scale: float | None = None) -> Row:
    """The routes have the window already."""
    dim = queries.shape[-1]
    padding = ((0, 0), (0, 0), (0, max(triton.LEAST_SIDE, pallas.next_power_of_2(dim)) - dim))
    queries, keys, values = (jnp.pad(x, padding) for x in (queries, keys, values))
    return _attend(queries, keys, values, routes, scale or dim**-0.5)[..., :dim]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(queries: Row, keys: Row, values: Row, routes: Routes, scale: float) -> Row:
    return _forward(queries, keys, values, routes, scale)[0]


def _forward(queries: Row, keys: Row, values: Row, routes: Routes, scale: float) -> tuple[Row, tuple]:
    held = _held(queries.shape[-1])
    walked = held // 2

    def kernel(route: _Route, spans: Spans, queries: Any, keys: Any, values: Any, out: Any, normaliser: Any) -> None:
        own = pallas.program_id(0)
        rows = queries[_at(own, held)]

        def add(block: Array, sums: tuple[Array, Array, Array], masked: bool) -> tuple[Array, Array, Array]:
            old_peak, total, weighted = sums
            logits = triton.dot(rows, keys[_at(block, walked)].T) * (scale * _LOG2_E)
            if masked:
                logits = jnp.where(_visible(spans, own, held, block, walked), logits, MASKED)
            peak = jnp.maximum(old_peak, logits.max(1))
            weights, decay = jnp.exp2(logits - peak[:, None]), jnp.exp2(old_peak - peak)
            weighted = decay[:, None] * weighted + triton.dot(weights, values[_at(block, walked)])
            return peak, decay * total + weights.sum(1), weighted

        start = jnp.full(held, MASKED, jnp.float32), jnp.zeros(held), jnp.zeros(rows.shape)
        peak, total, weighted = route.walk(add, start)
        out[_at(own, held)] = (weighted / total[:, None]).astype(out.dtype)
        normaliser[_at(own, held)] = peak + jnp.log2(total)

    per_query = jax.ShapeDtypeStruct(queries.shape[1::-1], jnp.float32)
    results = _call(
        kernel, "attention_forward", routes.forward, routes.spans, [queries, keys, values], [queries, per_query]
    )
    attended, normaliser = (checkpoint_name(x, COSTLY) for x in results)
    return attended, (queries, keys, values, routes, attended, normaliser)


def _backward(scale: float, saved: tuple, cotangent: Row) -> tuple[Row, Row, Row, None]:
    """Recomputes each block's weights from the saved normaliser. With two kernels, no two programs add to one sum."""
    queries, keys, values, routes, attended, normaliser = saved
    held = _held(queries.shape[-1])
    walked = held // 4  # more is held than in the forward pass

    def queries_kernel(route: _Route, spans: Spans, *references: Any) -> None:
        queries, keys, values, cotangent, normaliser, mean, out = references
        own = pallas.program_id(0)
        rows, to_rows, normaliser, mean = (x[_at(own, held)] for x in (queries, cotangent, normaliser, mean))

        def add(block: Array, total: Array, masked: bool) -> Array:
            columns = keys[_at(block, walked)]
            logits = triton.dot(rows, columns.T) * (scale * _LOG2_E)
            if masked:
                logits = jnp.where(_visible(spans, own, held, block, walked), logits, MASKED)
            weights = jnp.exp2(logits - normaliser[:, None])
            to_logits = weights * (triton.dot(to_rows, values[_at(block, walked)].T) - mean[:, None])
            return total + triton.dot(to_logits, columns)

        out[_at(own, held)] = (scale * route.walk(add, jnp.zeros(rows.shape))).astype(out.dtype)

    def keys_kernel(route: _Route, spans: Spans, *references: Any) -> None:
        queries, keys, values, cotangent, normaliser, mean, keys_out, values_out = references
        own = pallas.program_id(0)
        own_keys, own_values = keys[_at(own, held)], values[_at(own, held)]

        def add(block: Array, sums: tuple[Array, Array], masked: bool) -> tuple[Array, Array]:
            at = _at(block, walked)
            rows, to_rows = queries[at], cotangent[at]
            logits = triton.dot(own_keys, rows.T) * (scale * _LOG2_E)
            if masked:
                logits = jnp.where(_visible(spans, block, walked, own, held, query_axis=1), logits, MASKED)
            weights = jnp.exp2(logits - normaliser[at][None])
            to_logits = weights * (triton.dot(own_values, to_rows.T) - mean[at][None])
            return sums[0] + triton.dot(to_logits, rows), sums[1] + triton.dot(weights, to_rows)

        to_keys, to_values = route.walk(add, (jnp.zeros(own_keys.shape), jnp.zeros(own_keys.shape)))
        keys_out[_at(own, held)] = (scale * to_keys).astype(keys_out.dtype)
        values_out[_at(own, held)] = to_values.astype(values_out.dtype)

    # Flat and behind a barrier, or XLA would transpose all layers' `attended` in place of these far smaller sums.
    mean = jax.lax.optimization_barrier((cotangent.astype(jnp.float32) * attended).sum(-1).ravel())
    mean = mean.reshape(queries.shape[:2]).T
    inputs = [queries, keys, values, cotangent, normaliser, mean]
    (to_queries,) = _call(queries_kernel, "attention_to_queries", routes.to_queries, routes.spans, inputs, [queries])
    by_query_head = _call(keys_kernel, "attention_to_keys", routes.to_keys, routes.spans, inputs, [queries, queries])
    to_keys, to_values = (x.reshape(*keys.shape[:2], -1, keys.shape[2]).sum(2) for x in by_query_head)
    return to_queries, to_keys, to_values, None


_attend.defvjp(_forward, _backward)


def _held(dim: int) -> int:
    """Tokens in a held block: fewer for wide heads, to fit in shared memory."""
    return BLOCK if dim <= 128 else BLOCK // 2


def _at(block: Array, size: int) -> pallas.Slice | slice:
    return pallas.ds(block * size, size)


def _visible(spans: Spans, query_block: Array, queries: int, key_block: Array, keys: int, query_axis: int = 0) -> Array:
    own = Spans(*(jnp.expand_dims(x[_at(query_block, queries)], 1 - query_axis) for x in spans))
    query_columns = jnp.expand_dims(query_block * queries + jnp.arange(queries), 1 - query_axis)
    return own.sees(query_columns, jnp.expand_dims(key_block * keys + jnp.arange(keys), query_axis))


def _call(
    kernel: Callable[..., None], name: str, route: _Route, spans: Spans, inputs: list[Array], like: list[Any]
) -> list[Array]:
    """Each program is handed its own head of the inputs, and of outputs shaped `like` those."""
    length, heads, dim = inputs[0].shape

    def own_head(x: Array) -> pallas.BlockSpec:
        if x.ndim == 2:
            return pallas.BlockSpec((None, length), lambda block, head: (head, 0))
        group = heads // x.shape[1]
        return pallas.BlockSpec((length, None, dim), lambda block, head: (0, jax.lax.div(head, group), 0))

    return triton.call(
        kernel,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like],
        grid=(len(route.order), heads),
        in_specs=[*jax.tree.map(lambda _: pallas.BlockSpec(), (route, spans)), *map(own_head, inputs)],
        out_specs=list(map(own_head, like)),
        warps=8,
        stages=2,
        name=name,
    )(route, spans, *inputs)
