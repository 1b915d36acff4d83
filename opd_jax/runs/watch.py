"""`opd eval --watch`: evaluates a run's checkpoints as they appear. The two share nothing but the run's folder."""

import functools
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from opd_jax.checkpoints import watchers
from opd_jax.checkpoints.run import Run, sweep_runs
from opd_jax.checkpoints.scores import Results, best_step
from opd_jax.checkpoints.store import saved_steps
from opd_jax.console import say
from opd_jax.data.rows import version_of_rows
from opd_jax.errors import UserError
from opd_jax.evaluation.evaluate import TaskRunner
from opd_jax.files import copy_file, make_folder
from opd_jax.fingerprints import checksum
from opd_jax.parallel import hosts
from opd_jax.runs.board import Board, evaluation_scalars

POLL_SECONDS = 10.0


def watch(
    folder: str | Path,
    task: str,
    data: str | Path = "",
    teacher: str | Path = "",
    overwrite: bool = False,
    teacher_url: str = "",
    **options: Any,
) -> list[dict[str, Any]]:
    """Returns once the run's last step has been evaluated. Until then it waits, also through a preemption."""
    run, runner = Run(folder), TaskRunner(task, data, teacher, options, teacher_url)
    hosts.on_leader(lambda: _check_is_one_run(run))
    if data:  # a mistyped name should fail now, and not at the first checkpoint
        hosts.together(lambda: version_of_rows(str(data), runner.options.subset, runner.options.split))
    name = checksum([task, str(data), str(teacher), runner.options])  # a restart takes over its own note
    earlier_best = hosts.on_leader(lambda: watchers.read_note(run.path, name).get("best"))
    results: Results = {}

    def note(watching: bool = True) -> None:
        best = best_step(results, saved_steps(run.path)) if earlier_best in (None, *results) else earlier_best
        watchers.write_note(run.path, name, results, best, watching)

    def look() -> tuple[list[int], int]:
        note()  # before the listing, so that what is listed stays
        _check_is_one_run(run)
        return saved_steps(run.path), run.record.get("steps", 0)

    status = ""
    try:
        while True:
            saved, last = hosts.on_leader(look)
            earlier_best = earlier_best if earlier_best in saved else None
            for step in [step for step in results if step > max(saved, default=0)]:
                del results[step]  # the run has gone back, and will take that step again
            if step := min(set(saved) - set(results), default=0):
                if result := _evaluate(runner, run, step, overwrite):
                    results[step] = result
            elif saved and saved[-1] >= last:
                return list(results.values())
            else:
                if status != (status := _waiting_for(run, saved, last)):
                    say(status)
                time.sleep(POLL_SECONDS)
    finally:
        if hosts.is_leader():
            note(watching=False)


def _check_is_one_run(run: Run) -> None:
    if run.exists:
        return
    if sweep_runs(run.path):
        raise UserError(f"{run.path} is a sweep, and --watch follows one run. Name a cell, or use --all-checkpoints.")
    if run.path.is_file() or ("@" in run.path.name and Run(str(run.path).rpartition("@")[0]).exists):
        raise UserError(f"--watch takes a run's --workdir, and {run.path} is not one.")
    if run.config_file.exists() and not run.exists:  # asked again, since the run may have just started
        raise UserError(f"--watch takes a run's --workdir, and {run.path} holds a model.")


def _waiting_for(run: Run, saved: list[int], last: int) -> str:
    if not last:
        return f"Waiting for a run to start in {run.path}."
    return f"Waiting for a checkpoint after step {max(saved, default=0)} of {last}."


def _evaluate(runner: TaskRunner, run: Run, step: int, overwrite: bool) -> dict[str, Any] | None:
    """None if the run was already deleting that checkpoint when the watcher arrived."""
    try:
        result = runner.kept(f"{run.path}@{step}", run.path, overwrite=overwrite)
    except (UserError, OSError):
        if step in hosts.on_leader(functools.partial(saved_steps, run.path)):
            raise
        say(f"Checkpoint {step} was deleted before it could be evaluated.")
        return None
    hosts.on_leader(lambda: _show_in_tensorboard(run, step, result, overwrite))
    return result


def _show_in_tensorboard(run: Run, step: int, result: dict[str, Any], overwrite: bool) -> None:
    """TensorBoard follows one writer in a folder, and a bucket cannot append: so a folder of its own, a file a step."""
    folder = run.path / "tensorboard" / result["label"]
    if any(folder.glob(f"*.{step:09}")) and not overwrite:
        return
    make_folder(folder)
    with TemporaryDirectory() as staging:
        with closing(Board(Path(staging), step - 1)) as board:
            board.add(step, evaluation_scalars(result))
        for file in Path(staging).iterdir():
            copy_file(file, folder / f"{file.name}.{step:09}")
