"""`opd eval`: a model, or every checkpoint of a run or sweep, on one task."""

import functools
import json
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from opd_jax import config
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.run import Run, find_runs
from opd_jax.checkpoints.store import saved_steps
from opd_jax.checkpoints.stored import StoredModel
from opd_jax.checkpoints.usage import Usage, as_trained
from opd_jax.config import ChatFormat, Inference
from opd_jax.console import say
from opd_jax.errors import UserError
from opd_jax.evaluation.held_out import HeldOutLoss
from opd_jax.evaluation.prepared import PreparedTask
from opd_jax.evaluation.score import resolve_teacher
from opd_jax.evaluation.tasks import Task, check_task, headline
from opd_jax.files import read_json, write_json
from opd_jax.parallel import hosts
from opd_jax.rollouts.generate import loader_for, resolve_for_inference
from opd_jax.teachers.find import find_teachers

Prepared = PreparedTask | HeldOutLoss


class TaskRunner:
    """Evaluates one model after another, reading the problems and loading the teacher once."""

    def __init__(
        self, task: str, data: str | Path, teacher: str | Path, options: dict[str, Any], teacher_url: str = ""
    ):
        self.name, self.data, self.options = task, str(data), Inference.read(options)
        if (teacher or teacher_url) and task != "kl":
            raise UserError(f"The task {task} does not use a teacher. Leave out --teacher.")
        check_task(task, self.data)
        if task == "kl" and not teacher:
            raise UserError("The task kl needs a teacher: --teacher.")
        self.teachers = [resolve_teacher(teacher, teacher_url, self.options)] if teacher else []
        self._tasks: dict[str, Task] = {}
        self._loaded: dict[tuple[Mesh, str], Loader] = {}  # which holds the teacher's weights

    def prepare(self, model: str | Path) -> tuple[Prepared, StoredModel]:
        stored = resolve_for_inference(model, self.options)
        chat_format = self.options.part(ChatFormat)
        chat, found = hosts.together(lambda: find_teachers(stored, self.teachers, chat_format, config.Teacher()))
        teacher, dtype = next(iter(found), None), as_trained(self.options, stored.usage).dtype
        prepared: Prepared
        if self.name == "loss":
            prepared = HeldOutLoss(self.data, self.options, stored.usage, chat, stored, dtype)
        else:
            prepared = PreparedTask(self._task(stored.usage), chat, stored, teacher, dtype, config.Teacher())
        hosts.check_agreement({"the model": stored.identity, "the task with its data and settings": prepared.label})
        return prepared, stored

    def _task(self, usage: Usage) -> Task:
        key = json.dumps(usage, sort_keys=True)
        if key not in self._tasks:
            self._tasks[key] = Task(self.name, self.data, self.options, usage)
        return self._tasks[key]

    def run(self, prepared: Prepared, stored: StoredModel) -> dict[str, Any]:
        local = [teacher for teacher in self.teachers if isinstance(teacher, StoredModel)]
        loader = loader_for([stored, *local], as_trained(self.options, stored.usage))
        key = loader.mesh, loader.dtype
        if key not in self._loaded:
            self._loaded = {key: loader_for([stored, *local], as_trained(self.options, stored.usage))}
        teacher = prepared.teacher.load(self._loaded[key]) if prepared.teacher else None
        return prepared(loader.frozen(stored), teacher, stored.name)

    def kept(self, model: str | Path, folder: Path, rows: bool = False, overwrite: bool = False) -> dict[str, Any]:
        """Evaluates only once. A checkpoint's result is kept in its run, and any other model's in `folder`."""
        prepared, stored = self.prepare(model)
        if stored.checkpoint and Run(stored.checkpoint[0]).exists:
            file = Run(stored.checkpoint[0]).evaluation_file(prepared.label, stored.checkpoint[1])
        else:
            file = folder / prepared.label / f"{stored.identity}.json"
        earlier = not overwrite and hosts.on_leader(file.exists)
        if not earlier:
            hosts.on_leader(functools.partial(write_json, file, self.run(prepared, stored)))
        result = hosts.on_leader(
            lambda: {key: value for key, value in read_json(file).items() if rows or key != "rows"}
        )
        say(f"{model}  {headline(result)}{'  (done before)' * earlier}")
        return result | {"label": prepared.label}


def evaluate(
    model: str | Path, task: str, data: str | Path = "", teacher: str | Path = "", teacher_url: str = "", **options: Any
) -> dict[str, Any]:
    """The scores, the settings, and under "rows" every response. `options` are the fields of `config.Inference`."""
    runner = TaskRunner(task, data, teacher, options, teacher_url)
    return runner.run(*runner.prepare(model))


def evaluate_checkpoints(
    folder: str | Path,
    task: str,
    data: str | Path = "",
    teacher: str | Path = "",
    overwrite: bool = False,
    teacher_url: str = "",
    **options: Any,
) -> list[dict[str, Any]]:
    """Evaluates every checkpoint of a run or sweep that has no such result yet, into RUN/evaluations/."""
    runs, runner = find_runs(folder), TaskRunner(task, data, teacher, options, teacher_url)
    summaries = []
    for run in runs:
        for step in hosts.on_leader(functools.partial(saved_steps, run.path)):
            summaries.append(runner.kept(f"{run.path}@{step}", run.path, overwrite=overwrite))
    if not summaries:
        raise UserError(f"{folder} has no checkpoints yet.")
    return summaries
