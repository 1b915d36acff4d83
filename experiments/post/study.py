"""The stages that experiments are made of. Each keeps its work in one folder, and is skipped once finished."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

import opd_jax
from experiments.post.cities import write_cities
from experiments.post.results import Arm
from experiments.post.scales import Scale
from experiments.post.world import write_world
from opd_jax.checkpoints.resolve import resolve_architecture
from opd_jax.checkpoints.run import Run
from opd_jax.checkpoints.scores import measure_of, merit_of
from opd_jax.checkpoints.store import saved_steps
from opd_jax.config import Config, Inference
from opd_jax.errors import UserError
from opd_jax.evaluation.evaluate import TaskRunner
from opd_jax.evaluation.tasks import TASKS, Task
from opd_jax.files import read_json
from opd_jax.models.placement import parameter_count
from opd_jax.parallel import hosts

Entry = TypeVar("Entry")


class Stage(NamedTuple):
    """One method's runs, one for each seed."""

    runs: list[Run]
    configs: list[Config]
    search: dict[float, float]  # validation score by learning rate
    before: "Stage | None"  # that its students come from

    @property
    def models(self) -> list[Path]:
        return [run.path for run in self.runs]

    @property
    def chain(self) -> list["Stage"]:
        return [*(self.before.chain if self.before else []), self]


class Study:
    def __init__(self, scale: Scale, folder: Path):
        self.scale, self.folder = scale, folder
        self._runners: dict[tuple[str, bool], TaskRunner] = {}

    def prepare(self) -> None:
        """The generated world, and any models that are trained from scratch."""
        hosts.on_leader(lambda: write_world(self.folder / "world", self.scale.new_people))
        hosts.on_leader(lambda: write_cities(self.folder / "cities"))
        for name, config in self.scale.pretraining.items():
            _train(config, self.folder / name)

    def config(self, name: str) -> Config:
        return _entry(self.scale.runs, name)

    def with_lora(self, name: str) -> dict[str, Any]:
        """Changes to that config. An adapter wants about ten times the rate."""
        rate = self.config(name).optimizer.learning_rate
        return {"lora.rank": self.scale.lora_rank, "optimizer.learning_rate": 10 * rate}

    def written(self, name: str) -> Path:
        writing = _entry(self.scale.writing, name)
        options = writing.part(Inference).model_dump(exclude_unset=True)
        return opd_jax.sample_to_file(writing.model, writing.data, self.folder / "written" / f"{name}.jsonl", **options)

    def train(self, name: str, config: Config, changes: Mapping[str, Any], tune_on: Sequence[str] = ()) -> Stage:
        """Among the `changes`, a Stage or a list has a value for each seed. The rate is tuned on the first seed."""
        student = changes.get("student.model")
        before = student if isinstance(student, Stage) else None

        def run(seed: int, rate: float) -> tuple[Run, Config]:
            own = {key: _for_seed(value, seed) for key, value in changes.items()}
            own["seed"] = seed + 100 * len(before.chain if before else [])  # a later stage draws other rows
            chosen = opd_jax.load_config(config, own | {"optimizer.learning_rate": rate})
            return _train(chosen, self.folder / name / f"rate={rate:g},seed={seed}"), chosen

        rate = changes.get("optimizer.learning_rate", config.optimizer.learning_rate)
        search = self.search(lambda rate: run(0, rate)[0].path, rate, tune_on)
        runs, configs = zip(*(run(seed, next(iter(search), rate)) for seed in range(self.scale.seeds)), strict=True)
        return Stage(list(runs), list(configs), search, before)

    def search(self, train: Callable[[float], Path], start: float, exams: Sequence[str]) -> dict[float, float]:
        """The validation scores of the models that `train` makes, by rate and best first. Empty if not tuned."""

        def validate(rate: float) -> float:
            model = train(rate)
            return float(np.mean([merit_of(self.examine(model, exam, validation=True)) for exam in exams]))

        if not (self.scale.tune and exams):
            return {}
        if self.scale.rates:
            return dict(sorted(((rate, validate(rate)) for rate in self.scale.rates), key=lambda pair: -pair[1]))
        return opd_jax.tune(validate, start)

    def examine(self, model: str | Path, name: str, validation: bool = False, rows: bool = False) -> dict[str, Any]:
        exam = _entry(self.scale.exams, name)
        data = exam.validation if validation else exam.data
        if validation and not data:
            raise UserError(f"Tuning needs a validation set. Set --config.exams.{name}.validation=FILE.")
        if exam.answers_of:
            answers = self.examine(model, exam.answers_of, validation, rows=True)["rows"]
            return Task(exam.task, data, exam.part(Inference)).result(answers)
        if (name, validation) not in self._runners:
            # Every model sits the same exam, however it was prompted in training.
            alike = exam.model_dump(include={"system_prompt", "temperature", "top_p", "dtype"})
            alike["prompt_suffix"] = TASKS[exam.task].prompt_suffix if exam.task in TASKS else ""
            options = alike | exam.part(Inference).model_dump(exclude_unset=True)
            self._runners[name, validation] = TaskRunner(exam.task, data, exam.teacher, options)
        return self._runners[name, validation].kept(model, self.folder / "evaluations", rows)

    def measure(self, models: Sequence[str | Path], exam: str, name: str) -> list[float]:
        """Another figure of an exam than its score, such as `mean_length`."""
        return [round(self.examine(model, exam)[name], 3) for model in models]

    def reference(self, label: str, models: Sequence[str | Path], exams: Sequence[str]) -> Arm:
        """Models to compare with: one, or one for each seed."""
        arm = Arm(label)
        self._add_point(arm, models, exams, [0, 0, 0, 0])
        return arm

    def curve(self, label: str, stage: Stage, exams: Sequence[str], whole: bool = False, priced_as: str = "") -> Arm:
        """Test scores at the start and at every checkpoint. `whole` begins with the stages before."""
        stages = stage.chain if whole else [stage]
        arm = self.reference(label, [config.student.model for config in stages[0].configs], exams)
        arm.learning_rate, arm.search = stage.configs[0].optimizer.learning_rate, stage.search
        for part in stages:
            config, metrics = part.configs[0], [hosts.on_leader(run.metrics) for run in part.runs]
            start = [values[-1] for values in arm.costs.values()]
            for step in hosts.on_leader(functools.partial(saved_steps, part.runs[0].path)):
                planned = step % config.checkpoint.every == 0  # others were saved by the clock
                if step == config.steps or (planned and (step.bit_count() == 1 or not self.scale.doubling)):
                    flops = np.mean([_flops(config, lines[step - 1], priced_as) for lines in metrics], axis=0)
                    costs = np.add(start, [step, step * config.batch.prompts, *flops])
                    self._add_point(arm, [f"{run.path}@{step}" for run in part.runs], exams, costs.tolist())
        return arm

    def _add_point(self, arm: Arm, models: Sequence[str | Path], exams: Sequence[str], costs: list[float]) -> None:
        for values, cost in zip(arm.costs.values(), costs, strict=True):
            values.append(round(cost))
        for exam in exams:
            results = [self.examine(model, exam) for model in models]
            scores = [round(result[measure_of(result)], 4) for result in results]
            arm.scores.setdefault(exam, []).append(scores)
            arm.intervals.setdefault(exam, []).append([round(bound, 4) for bound in results[0]["interval"] or []])


def _entry(entries: dict[str, Entry], name: str) -> Entry:
    if name not in entries:
        raise UserError(f"This scale has no settings for {name}, so it cannot run this experiment.")
    return entries[name]


def _for_seed(value: Any, seed: int) -> Any:
    if isinstance(value, Stage):
        return value.runs[seed].path
    return value[seed] if isinstance(value, list) else value


def _train(config: Config, folder: Path) -> Run:
    """`train` would go on to another number of steps, or keep a longer run, and neither is the run asked for."""
    run = Run(folder)
    steps = hosts.on_leader(lambda: read_json(run.config_file)["steps"] if run.last_step else config.steps)
    if steps != config.steps:
        raise UserError(f"{folder} is a run of {steps} steps, not {config.steps}. Choose another --workdir.")
    return opd_jax.train(config, folder)


def _flops(config: Config, totals: dict[str, Any], priced_as: str) -> tuple[float, float]:
    """So far: the student's, and with the teacher's scoring or its writing of the data."""
    student = totals["total_flops_sample"] + totals["total_flops_update"]
    teacher = totals["total_flops_score"] + totals["total_flops_data"]
    if priced_as and config.loss.name != "policy_gradient":
        ours, theirs = (parameter_count(resolve_architecture(name)) for name in (config.student.model, priced_as))
        teacher = totals["total_flops_update"] / (2 if config.lora.rank else 3) * theirs / ours
    return student, student + teacher
