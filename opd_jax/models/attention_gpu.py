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
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from opd_jax.models.layers import COSTLY
from opd_jax.models.spans import Spans
from opd_jax.parallel.devices import platform

Row = Float[Array, "length _heads dim"]
Sums = TypeVar("Sums")

WIDEST_HEAD = 256
_LEAST_SIDE = 16  # of a product on the tensor cores
_HIDDEN = -1e30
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


def flash_attention(queries: Row, keys: Row, values: Row, spans: Spans) -> Row:
    dim = queries.shape[-1]
    padding = ((0, 0), (0, 0), (0, max(_LEAST_SIDE, pallas.next_power_of_2(dim)) - dim))
    queries, keys, values = (jnp.pad(x, padding) for x in (queries, keys, values))
    return _attend(queries, keys, values, spans, dim**-0.5)[..., :dim]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(queries: Row, keys: Row, values: Row, spans: Spans, scale: float) -> Row:
    return _forward(queries, keys, values, spans, scale)[0]


def _forward(queries: Row, keys: Row, values: Row, spans: Spans, scale: float) -> tuple[Row, tuple]:
    held = _held(queries)
    walked = held // 2

    def kernel(route: _Route, spans: Spans, queries: Any, keys: Any, values: Any, out: Any, normaliser: Any) -> None:
        own = pallas.program_id(0)
        rows = queries[_at(own, held)]

        def add(block: Array, sums: tuple[Array, Array, Array], masked: bool) -> tuple[Array, Array, Array]:
            old_peak, total, weighted = sums
            logits = _dot(rows, keys[_at(block, walked)].T) * (scale * _LOG2_E)
            if masked:
                logits = jnp.where(_visible(spans, own, held, block, walked), logits, _HIDDEN)
            peak = jnp.maximum(old_peak, logits.max(1))
            weights, decay = jnp.exp2(logits - peak[:, None]), jnp.exp2(old_peak - peak)
            weighted = decay[:, None] * weighted + _dot(weights, values[_at(block, walked)])
            return peak, decay * total + weights.sum(1), weighted

        start = jnp.full(held, _HIDDEN, jnp.float32), jnp.zeros(held), jnp.zeros(rows.shape)
        peak, total, weighted = route.walk(add, start)
        out[_at(own, held)] = (weighted / total[:, None]).astype(out.dtype)
        normaliser[_at(own, held)] = peak + jnp.log2(total)

    per_query = jax.ShapeDtypeStruct(queries.shape[1::-1], jnp.float32)
    route = _Route.of(*spans.blocks(held, walked))
    results = _call(kernel, "attention_forward", route, spans, [queries, keys, values], [queries, per_query])
    attended, normaliser = (checkpoint_name(x, COSTLY) for x in results)
    return attended, (queries, keys, values, spans, attended, normaliser)


def _backward(scale: float, saved: tuple, cotangent: Row) -> tuple[Row, Row, Row, None]:
    """Recomputes each block's weights from the saved normaliser. With two kernels, no two programs add to one sum."""
    queries, keys, values, spans, attended, normaliser = saved
    held = _held(queries)
    walked = held // 4  # more is held than in the forward pass

    def queries_kernel(route: _Route, spans: Spans, *references: Any) -> None:
        queries, keys, values, cotangent, normaliser, mean, out = references
        own = pallas.program_id(0)
        rows, to_rows, normaliser, mean = (x[_at(own, held)] for x in (queries, cotangent, normaliser, mean))

        def add(block: Array, total: Array, masked: bool) -> Array:
            columns = keys[_at(block, walked)]
            logits = _dot(rows, columns.T) * (scale * _LOG2_E)
            if masked:
                logits = jnp.where(_visible(spans, own, held, block, walked), logits, _HIDDEN)
            weights = jnp.exp2(logits - normaliser[:, None])
            to_logits = weights * (_dot(to_rows, values[_at(block, walked)].T) - mean[:, None])
            return total + _dot(to_logits, columns)

        out[_at(own, held)] = (scale * route.walk(add, jnp.zeros(rows.shape))).astype(out.dtype)

    def keys_kernel(route: _Route, spans: Spans, *references: Any) -> None:
        queries, keys, values, cotangent, normaliser, mean, keys_out, values_out = references
        own = pallas.program_id(0)
        own_keys, own_values = keys[_at(own, held)], values[_at(own, held)]

        def add(block: Array, sums: tuple[Array, Array], masked: bool) -> tuple[Array, Array]:
            at = _at(block, walked)
            rows, to_rows = queries[at], cotangent[at]
            logits = _dot(own_keys, rows.T) * (scale * _LOG2_E)
            if masked:
                logits = jnp.where(_visible(spans, block, walked, own, held, query_axis=1), logits, _HIDDEN)
            weights = jnp.exp2(logits - normaliser[at][None])
            to_logits = weights * (_dot(own_values, to_rows.T) - mean[at][None])
            return sums[0] + _dot(to_logits, rows), sums[1] + _dot(weights, to_rows)

        to_keys, to_values = route.walk(add, (jnp.zeros(own_keys.shape), jnp.zeros(own_keys.shape)))
        keys_out[_at(own, held)] = (scale * to_keys).astype(keys_out.dtype)
        values_out[_at(own, held)] = to_values.astype(values_out.dtype)

    mean = (cotangent.astype(jnp.float32) * attended).sum(-1).T
    inputs = [queries, keys, values, cotangent, normaliser, mean]
    route = _Route.of(*spans.blocks(held, walked))
    (to_queries,) = _call(queries_kernel, "attention_to_queries", route, spans, inputs, [queries])
    route = _Route.of(*(x.T for x in spans.blocks(walked, held)))
    by_query_head = _call(keys_kernel, "attention_to_keys", route, spans, inputs, [queries, queries])
    to_keys, to_values = (x.reshape(*keys.shape[:2], -1, keys.shape[2]).sum(2) for x in by_query_head)
    return to_queries, to_keys, to_values, None


_attend.defvjp(_forward, _backward)


def _held(queries: Row) -> int:
    """Tokens in a held block: fewer for wide heads, to fit in shared memory."""
    return 128 if queries.shape[-1] <= 128 else 64


def _at(block: Array, size: int) -> pallas.Slice | slice:
    return pallas.ds(block * size, size)


def _dot(left: Array, right: Array) -> Array:
    return jnp.dot(left.astype(right.dtype), right, preferred_element_type=jnp.float32)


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

    return pallas.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like],
        grid=(len(route.order), heads),
        in_specs=[*jax.tree.map(lambda _: pallas.BlockSpec(), (route, spans)), *map(own_head, inputs)],
        out_specs=list(map(own_head, like)),
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=2),
        interpret=platform() != "gpu",
        name=name,
    )(route, spans, *inputs)
