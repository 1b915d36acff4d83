"""Pairs of reductions over the vocabulary. A GPU does each pair in one pass over memory."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from opd_jax.objectives.divergences import IMPOSSIBLE
from opd_jax.parallel.devices import platform

Wide = Float32[Array, "*tokens vocab"]
Pair = tuple[Float32[Array, "*tokens 1"], Float32[Array, "*tokens 1"]]


def peak_and_total(x: Wide) -> Pair:
    """max(x), and sum(exp(x - max(x)))."""
    if platform() != "gpu":
        peak = x.max(-1, keepdims=True)
        return peak, jnp.exp(x - peak).sum(-1, keepdims=True)

    def merge(one: Pair, other: Pair) -> Pair:
        (peak, total), (other_peak, other_total) = one, other
        decay = jnp.exp(-jnp.abs(peak - other_peak))
        merged = jax.lax.select(peak > other_peak, total + decay * other_total, decay * total + other_total)
        return jnp.maximum(peak, other_peak), merged

    peak, total = jax.lax.reduce((x, jnp.ones_like(x)), (IMPOSSIBLE, 0.0), merge, [x.ndim - 1])
    return peak[..., None], total[..., None]


def both_sums(x: Wide, y: Wide) -> Pair:
    if platform() != "gpu":
        return x.sum(-1, keepdims=True), y.sum(-1, keepdims=True)
    of_x, of_y = jax.lax.reduce((x, y), (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), [x.ndim - 1])
    return of_x[..., None], of_y[..., None]
