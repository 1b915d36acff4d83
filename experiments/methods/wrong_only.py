"""Distil only the rollouts that got the answer wrong.

The teacher's path of Zheng et al., "SCOPE: Signal-Calibrated On-Policy Distillation Enhancement with Dual-Path Adaptive
Weighting", arXiv 2604.10688, without its perplexity weights.

    --config.loss.name=experiments/methods/wrong_only.py:loss
    --config.reward.name=math
    --config.reward.coefficient=0

With a coefficient of 0 the reward only chooses rollouts, and adds no policy gradient.
"""

from opd_jax.objectives.losses import surrogate


def loss(tokens):
    # The raw reward: in a group that is all wrong, no rollout is below the mean.
    wrong = tokens.reward <= 0
    return surrogate(tokens.ratio, wrong * tokens.teacher_rewards), {"wrong_share": wrong}
