"""IW-OPD: a token counts for less the further its rollout has already drifted from the teacher.

Xie et al., "On the Position Bias of On-Policy Distillation", arXiv 2606.22600.

    --config.loss.name=experiments/methods/iw_opd.py:loss
"""

import jax.numpy as jnp

from opd_jax.objectives.losses import surrogate


def loss(tokens, first_weight=1.5):
    """The weight falls from `first_weight` towards 1, with the share of the rollout's drift that is behind it."""
    drift = jnp.abs(tokens.teacher_rewards)
    total = tokens.sequence_mean(drift) * tokens.length
    share_ahead = jnp.clip(1 - tokens.past(drift) / (total + 1e-8), 0, 1)
    weights = 1 + (first_weight - 1) * share_ahead
    return surrogate(tokens.ratio, weights * tokens.teacher_rewards), {"drift_weight": weights}
