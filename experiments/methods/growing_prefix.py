"""Sample and distil only the start of each answer, and more of it at every step.

Zhang et al., "Fast and Effective On-policy Distillation from Reasoning Prefixes", arXiv 2602.15260.

    --config.sampling.budget=experiments/methods/growing_prefix.py:budget
    --config.loss.name=sampled_reverse_kl

The prefix stops growing at `sampling.max_new_tokens`.
"""

TOKENS_PER_STEP = 256


def budget(step):
    return 1 + TOKENS_PER_STEP * (step - 1)
