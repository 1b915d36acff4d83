"""The forward KL first, to cover the teacher's modes; then the reverse KL, to settle on the best of them.

The two-stage schedule of Xu et al., "PACED: Distillation and On-Policy Self-Distillation at the Frontier of Student
Competence", arXiv 2603.11178, without its pass-rate weights.

    --config.loss.name=experiments/methods/forward_then_reverse.py:loss
    --config.loss.options.forward_steps=50
"""

import jax.numpy as jnp

from opd_jax.objectives.divergences import kl


def loss(tokens, forward_steps=50):
    forward = tokens.step <= forward_steps  # traced, so the switch compiles nothing
    losses = jnp.where(forward, kl(tokens.teacher, tokens.student), kl(tokens.student, tokens.teacher))
    return losses, {"forward_stage": forward}
