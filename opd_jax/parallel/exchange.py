"""Takes tokens to the shards that hold their experts, and brings the results back.

Buffers have a fixed size, so the tokens travel in rounds, as many as the busiest pair of shards needs. Uneven routing
costs time, but neither memory nor tokens.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

TokenStates = Float[Array, "tokens width"]
Mixed = Float32[Array, "tokens width"]
Shares = Float32[Array, "tokens active"]
Chosen = Int[Array, "tokens active"]

# The seats in a round, as a share of a shard's choices. Smaller rounds need less memory, and the last wastes less.
ROUND_SHARE = 5 / 8


def at_their_experts(
    mix: Callable[[Any, TokenStates, Shares, Chosen], TokenStates],
    own: int,
    weights: Any,
    x: TokenStates,
    shares: Shares,
    chosen: Chosen,
) -> Mixed:
    """Inside a `shard_map` over all axes, in which each shard of the `expert` axis has `weights` for `own` experts.

    `mix` sums a shard's experts' outputs for each token. It is given the expert number `own` for an empty place.
    """
    shards, active = jax.lax.axis_size("expert"), chosen.shape[1]
    capacity = math.ceil(ROUND_SHARE * chosen.size / shards)

    def one_round(number: Array, floats: tuple[Any, TokenStates, Shares], queues: _Queues) -> Mixed:
        weights, x, shares = floats
        leaving, seats = queues.of_round(number, capacity)
        tokens = _swap(_take(x, leaving // active, 0))
        their_shares = _swap(_take(shares.ravel(), leaving, 0))
        experts = _swap(_take(queues.chosen % own, leaving, own))
        results = mix(weights, tokens, their_shares[:, None], experts[:, None])
        returned = _take(_swap(results), seats, 0)
        return returned.reshape(len(x), active, -1).sum(1, dtype=jnp.float32)

    queues = _Queues.of(chosen.ravel(), own, shards)
    # Every device takes as many rounds as any, since a collective that only some reach never returns.
    longest = jax.lax.pmax(queues.lengths.max(), jax.sharding.get_abstract_mesh().axis_names)
    return _sum_of_rounds(one_round, -(-longest // capacity), (weights, x, shares), queues)


class _Queues(NamedTuple):
    """One shard's choices, waiting in a queue for each shard."""

    chosen: Int[Array, " choices"]
    order: Int[Array, " choices"]  # the queues, end to end
    starts: Int[Array, " shards"]
    lengths: Int[Array, " shards"]
    shards: Int[Array, " choices"]  # the queue of each choice, and...
    ranks: Int[Array, " choices"]  # ...how many are ahead of it

    @classmethod
    def of(cls, chosen: Int[Array, " choices"], own: int, count: int) -> Self:
        order, shards = jnp.argsort(chosen), chosen // own
        lengths = jnp.bincount(shards, length=count)
        starts = jnp.cumsum(lengths) - lengths
        return cls(chosen, order, starts, lengths, shards, jnp.argsort(order) - starts[shards])

    def of_round(self, number: Array, capacity: int) -> tuple[Int[Array, " seats"], Int[Array, " choices"]]:
        """The choice in each seat, and the seat of each choice. Where there is none, the index is out of range."""
        ranks = number * capacity + jnp.arange(capacity)
        leaving = jnp.where(ranks < self.lengths[:, None], self.order[self.starts[:, None] + ranks], len(self.order))
        seats = jnp.where(
            self.ranks // capacity == number, self.shards * capacity + self.ranks % capacity, leaving.size
        )
        return leaving.ravel(), seats


def _take(x: Array, indices: Array, otherwise: int) -> Array:
    return x.at[indices].get(mode="fill", fill_value=otherwise)


def _swap(x: Array) -> Array:
    """The i-th part of shard j's rows becomes the j-th part of shard i's."""
    return jax.lax.all_to_all(x, "expert", 0, 0, tiled=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_of_rounds(one_round: Callable[..., Mixed], rounds: Array, floats: tuple, queues: _Queues) -> Mixed:
    """JAX cannot differentiate a loop of unknown length. The backward pass runs each round again, and keeps none."""
    _, x, _ = floats
    return jax.lax.fori_loop(0, rounds, lambda n, total: total + one_round(n, floats, queues), jnp.zeros(x.shape))


def _forward(one_round: Callable[..., Mixed], rounds: Array, floats: tuple, queues: _Queues) -> tuple[Mixed, tuple]:
    return _sum_of_rounds(one_round, rounds, floats, queues), (rounds, floats, queues)


def _backward(one_round: Callable[..., Mixed], saved: tuple, cotangent: Mixed) -> tuple[None, tuple, None]:
    rounds, floats, queues = saved
    weights, x, shares = floats

    def add_round(number: Array, totals: tuple) -> tuple:
        _, backward = jax.vjp(lambda *floats: one_round(number, floats, queues), *floats)
        return jax.tree.map(_add, totals, backward(cotangent), is_leaf=lambda total: total is None)

    to_weights = jax.tree.map(lambda weight: jnp.zeros_like(weight) if weight.dtype == jnp.float32 else None, weights)
    return None, jax.lax.fori_loop(0, rounds, add_round, (to_weights, jnp.zeros_like(x), jnp.zeros_like(shares))), None


def _add(total: Array | None, part: Array) -> Array | None:
    """Frozen weights have no total."""
    return None if total is None else total + part


_sum_of_rounds.defvjp(_forward, _backward)
