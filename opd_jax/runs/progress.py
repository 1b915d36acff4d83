"""Evaluations in the course of a run."""

from collections.abc import Collection
from typing import Any

from opd_jax.checkpoints.run import Run
from opd_jax.checkpoints.scores import Results, best_step, read_results
from opd_jax.checkpoints.usage import usage_of
from opd_jax.config import Generation
from opd_jax.errors import UserError
from opd_jax.evaluation.evaluate import Prepared
from opd_jax.evaluation.held_out import HeldOutLoss
from opd_jax.evaluation.prepared import PreparedTask
from opd_jax.evaluation.tasks import Task
from opd_jax.parallel import hosts
from opd_jax.runs.setup import Setup
from opd_jax.teachers.interface import Teacher
from opd_jax.teachers.local import LocalTeacher
from opd_jax.training.optimizer import State


class Progress:
    def __init__(self, setup: Setup, run: Run):
        config, models = setup.config, setup.models
        self.run, self.every, self.last = run, config.eval.every, config.steps
        self.loader, self.teacher = setup.sizing.loader, models.teachers[0]
        options = Generation.read(
            {"environment": config.environment.name} | config.eval.changed(*Generation.model_fields)
        )
        usage = usage_of(config, setup.sizing.longest)

        def prepare(name: str, data: str) -> Prepared:
            if name == "loss":
                return HeldOutLoss(data, options, usage, models.chat, models.student, config.dtype)
            task = Task(name, data, options, usage)
            return PreparedTask(task, models.chat, models.student, self.teacher, config.dtype, config.teacher)

        named = _data_by_task(config.eval.task_names, config.eval.data)
        self.tasks = hosts.together(lambda: [prepare(name, data) for name, data in named.items()])
        self.labels = [task.label for task in self.tasks]
        hosts.check_agreement({"the evaluations": self.labels})
        self._results: Results | None = None  # of the first task, on the leader

    def due(self, step: int) -> list[Prepared]:
        if not self.tasks or (step not in (0, self.last) and not (self.every and step % self.every == 0)):
            return []
        written = hosts.on_leader(lambda: [self.run.evaluation_file(label, step).exists() for label in self.labels])
        return [task for task, exists in zip(self.tasks, written, strict=True) if not exists]

    def evaluate(self, task: Prepared, state: State, step: int) -> dict[str, Any]:
        teacher: Teacher | None = None
        if task.teacher:
            teacher = LocalTeacher(state.ema_teacher) if state.ema_teacher else task.teacher.load(self.loader)
        result = task(state.student, teacher, f"{self.run.path.resolve()}@{step}")
        if task is self.tasks[0] and hosts.is_leader():
            self.results[step] = {key: value for key, value in result.items() if key != "rows"}
        return result

    @property
    def results(self) -> Results:
        if self._results is None:
            self._results = read_results(self.run, self.labels[0]) if self.labels else {}
        return self._results

    def best(self, among: Collection[int]) -> int | None:
        """By the first task. Only the leader may ask."""
        return best_step(self.results, among)


def _data_by_task(names: list[str], data: dict[str, str]) -> dict[str, str]:
    """A task of one's own goes by its whole name, or by its function's."""
    short = {name: name.rpartition(":")[2] for name in names}
    if stray := sorted(data.keys() - {*short, *short.values()}):
        raise UserError(f"eval.data.{stray[0]} is not for any of eval.tasks ({', '.join(names)}).")
    return {name: data.get(name) or data.get(short[name], "") for name in names}
