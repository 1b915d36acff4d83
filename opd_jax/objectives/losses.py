"""The built-in losses. Each is written as a user's would be: the loss of each token, with options as keywords."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from opd_jax.objectives import divergences
from opd_jax.objectives.divergences import PerToken, kl
from opd_jax.objectives.tokens import Tokens


def reverse_kl(tokens: Tokens) -> PerToken:
    """K_t + ratio_t * sum_(k>=1) discount^k * K_(t+k), with K = KL(student, teacher)."""
    divergence = kl(tokens.student, tokens.teacher)
    if not tokens.discounted:
        return divergence
    return divergence + tokens.ratio * tokens.future(divergence)


def sampled_reverse_kl(tokens: Tokens, baseline: bool = False, clip: float = 0.0) -> PerToken:
    advantages = tokens.teacher_returns
    if baseline:
        advantages += kl(tokens.student, tokens.teacher)
    if tokens.rewarded:
        advantages = tokens.teacher_coefficient * advantages + tokens.task_advantages
    return surrogate(tokens.ratio, advantages, clip)


def forward_kl(tokens: Tokens) -> PerToken:
    return kl(tokens.teacher, tokens.student)


def jsd(tokens: Tokens, beta: float = 0.5) -> PerToken:
    return divergences.jsd(tokens.student, tokens.teacher, beta)


def cross_entropy(tokens: Tokens) -> PerToken:
    return -tokens.student_logprobs


def policy_gradient(tokens: Tokens, clip: float = 0.0) -> PerToken:
    return surrogate(tokens.ratio, tokens.task_advantages, clip)


def surrogate(ratio: PerToken, advantages: PerToken, clip: Any = 0.0) -> PerToken:
    """-ratio * A; PPO's pessimistic bound on that if clip > 0."""
    advantages = jax.lax.stop_gradient(advantages)
    clipped = (clip > 0) & jnp.where(advantages > 0, ratio > 1 + clip, ratio < 1 - clip)
    return -jnp.where(clipped, 1 + jnp.sign(advantages) * clip, ratio) * advantages


LOSSES: dict[str, Callable[..., PerToken]] = {
    loss.__name__: loss  # type: ignore[misc]
    for loss in (reverse_kl, sampled_reverse_kl, forward_kl, jsd, cross_entropy, policy_gradient)
}
