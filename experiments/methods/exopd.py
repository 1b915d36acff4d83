"""ExOPD: aim beyond the teacher, in the direction that leads from a reference model to it.

Yang et al., "Learning beyond Teacher: Generalized On-Policy Distillation with Reward Extrapolation", arXiv 2602.12125.

    --config.loss.name=experiments/methods/exopd.py:loss
    --config.references.base=BASE

BASE is the student as it starts or, for the paper's "reward correction", the teacher before its RL.
"""

from opd_jax.objectives.losses import surrogate


def loss(tokens, scale=1.25):
    """A = scale * log(teacher / base) - log(sampler / base). A scale of 1 is the sampled reverse KL."""
    teacher_gain = tokens.teacher_logprobs - tokens.reference_logprobs("base")
    advantages = tokens.teacher_rewards + (scale - 1) * teacher_gain
    return surrogate(tokens.ratio, advantages), {"teacher_gain": teacher_gain}
