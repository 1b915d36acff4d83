"""The scores in a run's evaluations, and the checkpoint that has the best."""

from collections.abc import Collection, Mapping
from typing import Any

from opd_jax.checkpoints.run import Run
from opd_jax.checkpoints.store import saved_steps
from opd_jax.errors import UserError
from opd_jax.files import read_json

MORE_IS_BETTER = {"score": True, "accuracy": True, "reverse_kl": False, "loss": False}
Results = dict[int, dict[str, Any]]  # by step, without their rows


def measure_of(result: Mapping[str, Any]) -> str:
    """The name under which a result has its score."""
    return next(name for name in MORE_IS_BETTER if name in result)


def read_results(run: Run, label: str) -> Results:
    results = {}
    for file in run.evaluation_files():
        if file.parent.name == label:
            result = {key: value for key, value in read_json(file).items() if key != "rows"}
            if MORE_IS_BETTER.keys() & result.keys() and result[measure_of(result)] is not None:
                results[int(file.stem)] = result
    return results


def best_step(results: Results, among: Collection[int]) -> int | None:
    """Of equals, the earliest."""

    def merit(step: int) -> float:
        name = measure_of(results[step])
        return results[step][name] if MORE_IS_BETTER[name] else -results[step][name]

    return max(sorted(results.keys() & among), key=merit, default=None)


def best_checkpoint(run: Run) -> int:
    """By the first of the run's `eval.tasks`, or else by the one evaluation that it has."""
    labels = run.record.get("evaluations", [])[:1] or sorted({file.parent.name for file in run.evaluation_files()})
    steps = {label: best_step(read_results(run, label), saved_steps(run.path)) for label in labels}
    found = {step for step in steps.values() if step}
    if not found:
        raise UserError("none of its checkpoints has been evaluated. Run `opd eval --all-checkpoints` first.")
    if len(found) > 1:
        choices = ", ".join(f"@{step} by {label}" for label, step in steps.items() if step)
        raise UserError(f"its evaluations disagree on the best checkpoint. Choose one: {choices}.")
    return found.pop()
