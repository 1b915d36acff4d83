"""Evaluations in the course of a run."""

from collections.abc import Collection
from typing import Any, NamedTuple

from opd_jax.checkpoints.run import Run
from opd_jax.checkpoints.scores import Results, best_step, read_results
from opd_jax.checkpoints.usage import Usage, usage_of
from opd_jax.config import Evaluation, Generation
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


class Scheduled(NamedTuple):
    """One of the run's evaluations, ready to be run."""

    task: Prepared
    every: int
    name: str  # its label under eval.named, if it has one

    @property
    def label(self) -> str:
        """Its folder in RUN/evaluations."""
        return f"{self.name}-{self.task.label.rpartition('-')[2]}" if self.name else self.task.label


class Progress:
    def __init__(self, setup: Setup, run: Run):
        config, models = setup.config, setup.models
        self.run, self.last = run, config.steps
        self.loader, self.teacher = setup.sizing.loader, models.teachers[0]
        # Each evaluation brings its own settings, and must not inherit those of another with the same task.
        usage: Usage = usage_of(config, setup.sizing.longest) | {"tasks": {}}

        def prepare(settings: Evaluation) -> Prepared:
            chosen = settings.changed(*Generation.model_fields)
            options = Generation.read({"environment": config.environment.name} | chosen)
            if settings.task == "loss":
                return HeldOutLoss(settings.data, options, usage, models.chat, models.student, config.dtype)
            task = Task(settings.task, settings.data, options, usage)
            return PreparedTask(task, models.chat, models.student, self.teacher, config.dtype, config.teacher)

        _check_data_is_used(config.eval.task_names, config.eval.data)
        self.evaluations = hosts.together(
            lambda: [
                Scheduled(prepare(settings), settings.every, name if name in config.eval.named else "")
                for name, settings in config.eval.evaluations.items()
            ]
        )
        self.labels = [evaluation.label for evaluation in self.evaluations]
        hosts.check_agreement({"the evaluations": self.labels})
        self._results: Results | None = None  # of the first evaluation, on the leader

    def due(self, step: int) -> list[Scheduled]:
        due = [each for each in self.evaluations if step in (0, self.last) or (each.every and step % each.every == 0)]
        if not due:
            return []
        written = hosts.on_leader(lambda: [self.run.evaluation_file(each.label, step).exists() for each in due])
        return [each for each, exists in zip(due, written, strict=True) if not exists]

    def evaluate(self, evaluation: Scheduled, state: State, step: int) -> dict[str, Any]:
        task = evaluation.task
        teacher: Teacher | None = None
        if task.teacher:
            teacher = LocalTeacher(state.ema_teacher) if state.ema_teacher else task.teacher.load(self.loader)
        result = task(state.student, teacher, f"{self.run.path.resolve()}@{step}")
        if evaluation.name:
            result = {"name": evaluation.name} | result
        if evaluation is self.evaluations[0] and hosts.is_leader():
            self.results[step] = {key: value for key, value in result.items() if key != "rows"}
        return result

    @property
    def results(self) -> Results:
        if self._results is None:
            self._results = read_results(self.run, self.labels[0]) if self.labels else {}
        return self._results

    def best(self, among: Collection[int]) -> int | None:
        """By the first evaluation. Only the leader may ask."""
        return best_step(self.results, among)


def _check_data_is_used(names: list[str], data: dict[str, str]) -> None:
    """A task of one's own goes by its whole name, or by its function's."""
    if stray := sorted(data.keys() - {*names, *(name.rpartition(":")[2] for name in names)}):
        raise UserError(f"eval.data.{stray[0]} is not for any of eval.tasks ({', '.join(names)}).")
