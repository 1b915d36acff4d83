"""What the student pays for text on which a teacher with another tokenizer gives no loss.

The teacher has no probability for a token that it lacks, or for one that starts inside a token of its own. It does have
an upper bound, and the student pays for exceeding that. A student that writes what the teacher would pays nothing.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from opd_jax.objectives.divergences import IMPOSSIBLE, LogProbs, PerToken


def on_unshared_tokens(student: LogProbs, bounds: LogProbs, shared: Bool[Array, " vocab"]) -> PerToken:
    """sum of p * log(p / b) - p + b, over the unshared tokens whose p exceeds their bound b.

    b is the teacher's probability of the first token with which it would spell that one.
    """
    excess = jnp.where(shared, 0, jax.nn.relu(student - bounds))
    return jnp.sum(jnp.exp(student) * (excess + jnp.expm1(-excess)), axis=-1)


def inside_a_teacher_token(
    target_logprobs: PerToken,
    teacher: Float[Array, "tokens teacher_vocab"],
    ranks: Int[Array, " teacher_vocab"],
    ranges: Int[Array, "tokens 2 2"],
) -> PerToken:
    """log(p / b)^2 / 2, where the sampled token's p exceeds b. Its gradient is that of the sampled reverse KL.

    b is the teacher's probability that its token goes on as this one does. See `Aligned.ranges`.
    """

    def log_mass(first: Array, end: Array) -> PerToken:
        return jax.nn.logsumexp(jnp.where((first[:, None] <= ranks) & (ranks < end[:, None]), teacher, IMPOSSIBLE), -1)

    bounds = log_mass(*ranges[:, 1].T) - log_mass(*ranges[:, 0].T)
    return jax.nn.relu(target_logprobs - bounds) ** 2 / 2
