"""The built-in losses. Each is written as a user's would be: the loss of each token, with options as keywords.

p is the student's distribution, q the teacher's, x the target token, and ratio = p(x) / p_sampler(x).
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from opd_jax.objectives import divergences
from opd_jax.objectives.divergences import PerToken, kl
from opd_jax.objectives.tokens import Tokens


def reverse_kl(tokens: Tokens, centre_future: bool = True) -> PerToken:
    """K_t + ratio_t * (sum_(k>=1) discount^k * K_(t+k) - b_t), with K = sum p * log(p / q) and b a baseline."""
    divergence = kl(tokens.student, tokens.teacher)
    if not tokens.discounted:
        return divergence
    return divergence + tokens.ratio * _future(tokens, divergence, centre_future)


def sampled_reverse_kl(
    tokens: Tokens, baseline: bool = False, clip: float = 0.0, centre_future: bool = True
) -> PerToken:
    """-ratio_t * (r_t + sum_(k>=1) discount^k * r_(t+k) - b_t), with r = log q(x) - log p_sampler(x)."""
    rewards = tokens.teacher_rewards
    advantages = rewards + _future(tokens, rewards, centre_future)
    if baseline:  # for r_t itself, whose mean is -K_t
        advantages += kl(tokens.student, tokens.teacher)
    if tokens.rewarded:
        advantages = tokens.teacher_coefficient * advantages + tokens.task_advantages
    return surrogate(tokens.ratio, advantages, clip)


def _future(tokens: Tokens, values: PerToken, centred: bool) -> PerToken:
    return tokens.future(values) - (tokens.future_baseline(values) if centred else 0)


def forward_kl(tokens: Tokens) -> PerToken:
    """sum q * log(q / p)."""
    return kl(tokens.teacher, tokens.student)


def jsd(tokens: Tokens, beta: float = 0.5) -> PerToken:
    """beta * KL(q, m) + (1 - beta) * KL(p, m), with m = beta * q + (1 - beta) * p."""
    return divergences.jsd(tokens.student, tokens.teacher, beta)


def cross_entropy(tokens: Tokens) -> PerToken:
    """-log p(x)."""
    return -tokens.student_logprobs


def policy_gradient(tokens: Tokens, clip: float = 0.0) -> PerToken:
    """-ratio_t * (R - mean(R over the prompt's samples))."""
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
