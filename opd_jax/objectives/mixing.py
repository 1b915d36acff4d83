"""Refuses a loss that mixes tokens. A loss sees a chunk at a time, so its result would follow how they are packed."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from opd_jax.errors import UserError
from opd_jax.objectives.inputs import FACTS, LossInputs
from opd_jax.objectives.objective import Objective

_TOKENS = 32


def check_tokens_apart(objective: Objective, vocabulary_rows: int) -> None:
    """Calls the loss on random tokens, all at once and in two halves."""
    inputs = _random_inputs(objective, vocabulary_rows)
    whole = _all_that_it_computes(objective, inputs)
    for half in (np.s_[: _TOKENS // 2], np.s_[_TOKENS // 2 :]):
        for name, found in _all_that_it_computes(objective, _rows(inputs, half)).items():
            if not np.allclose(found, np.asarray(whole[name])[half], rtol=1e-3, atol=1e-5, equal_nan=True):
                raise UserError(
                    f"The loss {objective.name} mixes tokens: {name} at one token changes with the others, as after "
                    "a mean, a sort or a cumulative sum. It sees only a chunk of unrelated tokens at a time, so its "
                    "result would depend on batch.micro_tokens. docs/extending.md lists the sums that it may take."
                )


def _rows(inputs: LossInputs, rows: slice) -> LossInputs:
    return jax.tree.map(lambda values: values[rows], inputs)


@jax.jit
def _all_that_it_computes(objective: Objective, inputs: LossInputs) -> dict[str, Array]:
    def total(student: Array) -> tuple[Array, dict[str, Array]]:
        losses, metrics = objective(inputs._replace(student=student))
        found = {f"the metric {name}": values for name, values in metrics.items()} | {"its value": losses}
        return losses.sum().astype(float), found

    gradient, found = jax.grad(total, has_aux=True)(inputs.student)
    summed = {f"what it sums ({number})": values for number, values in enumerate(objective.values_to_sum(inputs), 1)}
    return found | summed | {"its gradient": gradient}


def _random_inputs(objective: Objective, vocabulary_rows: int) -> LossInputs:
    """From flat to sharp distributions, so that a loss that branches on them takes each branch."""
    random = np.random.default_rng(0)

    def numbers() -> np.ndarray:
        return random.standard_normal(_TOKENS, np.float32)

    def distributions() -> np.ndarray:
        logits = random.standard_normal((_TOKENS, vocabulary_rows), np.float32) * np.exp(1 + numbers())[:, None]
        return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)

    student, teacher = distributions(), distributions()
    targets = np.argmax(student + random.gumbel(size=student.shape), axis=-1)
    sampler = student[np.arange(_TOKENS), targets] + numbers() / 4
    facts = {name: random.uniform(0, 2 + 100 * (name == "position"), _TOKENS).astype(FACTS[name]) for name in FACTS}
    arrays: list[Any] = [student, targets, teacher, sampler, numbers() if objective.rewarded else None]
    references: Any = {name: distributions() for name in objective.needs.references}
    sums: Any = {number: numbers() for each in objective.needs.passes for number, _ in each}
    return LossInputs(*arrays)._replace(references=references, facts=facts, sums=sums)
