"""SDPO: the teacher is a moving average of the student, and reads a correct answer from the same group.

Hübotter et al., "Reinforcement Learning via Self-Distillation", arXiv 2601.20802.

    --config.batch.hook=experiments/methods/sdpo.py:show_a_correct_sibling
    --config.reward.name=math
    --config.reward.coefficient=0
    --config.teacher.ema=0.95
    --config.loss.name=jsd
    --config.loss.top_k=100
"""

import re


def show_a_correct_sibling(group, step):
    for rollout in group:
        correct = [other for other in group if other is not rollout and other.reward >= 0.5]
        if correct:
            answer = re.sub(r"(?s)^.*</think>\s*", "", correct[0].text)  # without its thinking
            rollout.teacher_context = f"A correct answer to the user's question:\n\n{answer}"
        else:
            rollout.weight = 0  # the teacher would know no more than the student
