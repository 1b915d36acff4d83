"""The scores in a run's evaluations, and the checkpoint that has the best."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from opd_jax.checkpoints.run import Run
from opd_jax.checkpoints.store import saved_steps
from opd_jax.errors import UserError
from opd_jax.files import read_json

MORE_IS_BETTER = {"score": True, "accuracy": True, "reverse_kl": False, "loss": False}
Results = dict[int, dict[str, Any]]  # by step, without their rows


def measure_of(result: Mapping[str, Any]) -> str:
    """The name under which a result has its score."""
    return next(name for name in MORE_IS_BETTER if name in result)


def name_of(result: Mapping[str, Any]) -> str:
    """The evaluation's label under eval.named, or else its task."""
    return result.get("name") or result["task"]


def read_results(run: Run, label: str) -> Results:
    results = {}
    for file in run.evaluation_files():
        if file.parent.name == label:
            result = {key: value for key, value in read_json(file).items() if key != "rows"}
            if MORE_IS_BETTER.keys() & result.keys() and result[measure_of(result)] is not None:
                results[int(file.stem)] = result
    return results


def merit_of(result: Mapping[str, Any]) -> float:
    name = measure_of(result)
    return result[name] if MORE_IS_BETTER[name] else -result[name]


def best_step(results: Results, among: Collection[int]) -> int | None:
    """Of equals, the earliest."""
    return max(sorted(results.keys() & among), key=lambda step: merit_of(results[step]), default=None)


def best_checkpoint(runs: Sequence[Run]) -> tuple[Run, int]:
    """Of one run, or of a sweep's. Runs with no evaluated checkpoint are passed over."""
    bests = {run: best for run in runs if (best := _best_by_label(run))}
    if not bests:
        raise UserError("none of its checkpoints has been evaluated. Run `opd eval --all-checkpoints` first.")
    labels = sorted(set.intersection(*map(set, bests.values())))
    if not labels:
        choices = ", ".join(f"{run.path.name} by {' and '.join(best)}" for run, best in bests.items())
        raise UserError(f"its runs were evaluated in different ways, so cannot be ranked. Choose one: {choices}.")

    def winner(label: str) -> tuple[Run, int]:
        run = max(bests, key=lambda run: bests[run][label].merit)
        return run, bests[run][label].step

    winners = {label: winner(label) for label in labels}
    if len(set(winners.values())) > 1:
        choices = ", ".join(f"{run.path.name}@{step} by {label}" for label, (run, step) in winners.items())
        raise UserError(f"its evaluations disagree on the best checkpoint. Choose one: {choices}.")
    return winners[labels[0]]


class _Best(NamedTuple):
    step: int
    merit: float


def _best_by_label(run: Run) -> dict[str, _Best]:
    """By the first evaluation in the run's config, or else by each that it has been given since."""
    labels = run.record.get("evaluations", [])[:1] or sorted({file.parent.name for file in run.evaluation_files()})
    steps, found = saved_steps(run.path), {}
    for label in labels:
        results = read_results(run, label)
        if step := best_step(results, steps):
            found[label] = _Best(step, merit_of(results[step]))
    return found
