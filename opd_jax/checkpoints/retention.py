"""Which checkpoints are kept. A file RUN/retention/STEP.KIND says that a checkpoint is not an ordinary one."""

from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, get_args

from orbax.checkpoint import checkpoint_managers as policies

from opd_jax.checkpoints import store, watchers
from opd_jax.config import Checkpointing
from opd_jax.files import replacing

# A `finished` one stays whole, a `needed` one keeps its weights, and a `passing` one goes when newer ones come.
Kind = Literal["finished", "needed", "passing"]


def mark(run: Path, step: int, kind: Kind, reason: str) -> None:
    file = run / "retention" / f"{step}.{kind}"
    if not file.exists():
        with replacing(file) as note:
            note.write(reason + "\n")


def marked(run: Path, kind: Kind) -> list[int]:
    return [int(file.stem) for file in run.glob(f"retention/*.{kind}") if file.stem.isdecimal()]


def forget(run: Path, after: int) -> None:
    """Those steps will be taken again."""
    for kind in get_args(Kind):
        for step in marked(run, kind):
            if step > after:
                (run / "retention" / f"{step}.{kind}").unlink()


def thin_out(run: Path, settings: Checkpointing, best: Collection[int] = ()) -> None:
    """Counts only whole checkpoints, so a failed save never costs a good one."""
    steps, every = store.saved_steps(run), settings.keep_weights_every
    whole = [policies.LatestN(settings.keep), policies.CustomSteps(marked(run, "finished"))]
    weights = [*whole, policies.CustomSteps([*marked(run, "needed"), *best, *watchers.held(run, steps)])]
    if every == 1:
        weights.append(policies.CustomSteps(list(set(steps) - set(marked(run, "passing")))))
    elif every:
        weights.append(policies.EveryNSteps(every))

    def preserved(chosen: list[Any]) -> list[bool]:
        checkpoints: Any = [SimpleNamespace(step=step) for step in steps]
        policy = policies.AnyPreservationPolicy(chosen)
        return list(policy.should_preserve(checkpoints, context=policies.PreservationContext()))

    for step, keep_whole, keep_weights in zip(steps, preserved(whole), preserved(weights), strict=True):
        if not keep_whole:
            store.remove(run, step, keep_weights)
        if not keep_weights:
            (run / "retention" / f"{step}.passing").unlink(missing_ok=True)
