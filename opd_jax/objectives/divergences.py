"""Divergences between next-token distributions, given as log-probabilities over the last axis.

An impossible token has the finite log-probability IMPOSSIBLE, so it adds nothing and no gradient is NaN.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from opd_jax.parallel.devices import on_cpu

IMPOSSIBLE = -1e30
_BLOCK = 128

LogProbs = Float[Array, "*tokens vocab"]
Buckets = Float[Array, "*tokens buckets"]  # log-probabilities of a few tokens, and of all the rest together
PerToken = Float[Array, "*tokens"]


def kl(p: LogProbs, q: LogProbs) -> PerToken:
    """KL(p, q) = sum p * (log p - log q)."""
    return jnp.sum(jnp.exp(p) * (p - q), axis=-1)


def jsd(student: LogProbs, teacher: LogProbs, beta: float) -> PerToken:
    """beta * KL(teacher, m) + (1 - beta) * KL(student, m), with m = beta * teacher + (1 - beta) * student."""
    # Among distributions, m minimises the sum. So no gradient comes through it, and it need not be computed.
    mixture = jax.lax.stop_gradient(jnp.logaddexp(teacher + jnp.log(beta), student + jnp.log1p(-beta)))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def entropy(p: LogProbs) -> PerToken:
    return -jnp.sum(jnp.exp(p) * p, axis=-1)


def pick(p: LogProbs, tokens: Array) -> PerToken:
    """The log-probability of one token at each position."""
    if on_cpu():
        return jnp.take_along_axis(p, tokens[..., None], axis=-1)[..., 0]
    # An accelerator fuses this sum, and its gradient, with the other work on `p`. A gather would have both written out.
    return jnp.where(jnp.arange(p.shape[-1]) == tokens[..., None], p, 0).sum(-1)


def top_k(p: LogProbs, k: int) -> tuple[Float[Array, "*tokens k"], Array]:
    """The k likeliest tokens' log-probabilities and ids."""
    k, size = min(k, p.shape[-1]), p.shape[-1]
    # XLA's fast kernel on CPU takes only matrices; anything else is sorted in full.
    rows = jax.lax.stop_gradient(p).reshape(-1, size)
    if size <= 4 * k * _BLOCK:
        values, ids = jax.lax.top_k(rows, k)
    else:  # they all lie in the k blocks with the greatest maxima, and a maximum costs far less than a sort
        blocks = jnp.pad(rows, ((0, 0), (0, -size % _BLOCK)), constant_values=-jnp.inf).reshape(len(rows), -1, _BLOCK)
        _, chosen = jax.lax.top_k(blocks.max(-1), k)
        candidates = jnp.take_along_axis(blocks, chosen[..., None], axis=1)
        values, places = jax.lax.top_k(candidates.reshape(len(rows), -1), k)
        ids = jnp.take_along_axis(chosen, places // _BLOCK, axis=1) * _BLOCK + places % _BLOCK
    return values.reshape(*p.shape[:-1], k), ids.reshape(*p.shape[:-1], k)


def bucket(p: LogProbs, ids: Int[Array, "*tokens k"]) -> Buckets:
    """Over these tokens, and one more outcome for all the rest. An id beyond the vocabulary is impossible."""
    kept = jnp.put_along_axis(jnp.zeros(p.shape, bool), ids, True, axis=-1, inplace=False, mode="drop")
    rest = jax.nn.logsumexp(jnp.where(kept, IMPOSSIBLE, p), axis=-1, keepdims=True)
    return jnp.concatenate([jnp.take_along_axis(p, ids, axis=-1, mode="fill", fill_value=IMPOSSIBLE), rest], axis=-1)


def top_k_overlap(student: LogProbs, teacher: LogProbs, k: int) -> PerToken:
    """The share of the teacher's k likeliest tokens that are also among the student's."""
    (_, student_ids), (values, teacher_ids) = top_k(student, k), top_k(teacher, k)
    possible = values > IMPOSSIBLE / 2
    shared = (teacher_ids[..., :, None] == student_ids[..., None, :]).any(-1)
    return (shared & possible).sum(-1) / possible.sum(-1)
