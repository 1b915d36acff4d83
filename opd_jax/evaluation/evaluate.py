"""`opd eval`: a model, every checkpoint of a run or sweep, or a file of responses, on one task."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from opd_jax.checkpoints.compatibility import common_chat, common_context
from opd_jax.checkpoints.resolve import StoredModel
from opd_jax.checkpoints.run import Run, find_runs
from opd_jax.checkpoints.store import saved_steps
from opd_jax.config import ChatFormat, Inference, Teacher
from opd_jax.console import say
from opd_jax.data.batch import Episode
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import Conversation, Message, for_teacher, text_of, to_conversation
from opd_jax.data.rows import Row, read_rows
from opd_jax.errors import UserError
from opd_jax.evaluation.tasks import Task, headline
from opd_jax.files import read_json, write_json
from opd_jax.fingerprints import checksum
from opd_jax.models.model import Model
from opd_jax.parallel import hosts
from opd_jax.rollouts.generate import Generator, loader_for, resolve_for_inference
from opd_jax.teachers.compare import compare


class Evaluation:
    """A task made ready for some models, before their weights are loaded."""

    def __init__(
        self, task: Task, chat: Chat, student: StoredModel, teacher: StoredModel | None, dtype: str, briefing: Teacher
    ):
        """`briefing` is what the teacher is told and the student is not."""
        if not task.grader and not teacher:
            raise UserError("The task kl needs a teacher: --teacher, or in training teacher.model.")
        self.task, self.chat, self.briefing = task, chat, briefing
        teacher = None if task.grader else teacher
        context = common_context([student, teacher] if teacher else [student])
        self.generator = Generator(task.problems, chat, task.settings, context)
        example = chat.render(task.problems[0].messages)
        scorer = teacher and (teacher.fingerprint, checksum(map(self._teacher_messages, task.problems)))
        self.label = task.label(chat.template, dtype, student.architecture.rope, scorer)
        self.settings = task.settings.model_dump() | self.generator.sampling.model_dump()
        self.settings |= {"dtype": dtype, "teacher": teacher and teacher.name, "rendered_prompt": example}

    def _teacher_messages(self, problem: Conversation) -> list[Message]:
        return for_teacher(self.briefing, problem.row, problem.messages)

    def __call__(self, student: Model, teacher: Model | None, name: str) -> dict[str, Any]:
        length = self.generator.width + self.generator.sampling.max_new_tokens

        def describe(problems: list[Conversation], episodes: list[Episode]) -> list[dict[str, Any]]:
            rows = [
                {"response": self.chat.reply(episode), "length": len(episode.completion), "finished": episode.finished}
                for episode in episodes
            ]
            if teacher and not self.task.grader:
                prompts = self.chat.prompts([self._teacher_messages(problem) for problem in problems])
                briefed = [replace(episode, teacher_prompt=ids) for episode, ids in zip(episodes, prompts, strict=True)]
                results = compare(student, teacher, briefed, self.chat.vocabulary, length)
                for row, result in zip(rows, results, strict=True):
                    row["reverse_kl"] = float(result["reverse_kl"].mean())
            return rows

        rows = [row for chunk in self.generator(student, self.task.problems, describe) for row in chunk]
        return {"model": name, "settings": self.settings} | _graded(self.task, rows)


def _graded(task: Task, rows: list[dict[str, Any]]) -> dict[str, Any]:
    if task.grader:
        verdicts = task.grade([row["response"] for row in rows])
        rows = [row | verdict for row, verdict in zip(rows, verdicts, strict=True)]
    return task.result(rows)


class Evaluator:
    """Evaluates one model after another, loading the teacher once."""

    def __init__(self, task: str, data: str | Path, teacher: str | Path, options: dict[str, Any]):
        self.options = Inference.read(options)
        self.task = Task(task, str(data), self.options)
        if teacher and self.task.grader:
            raise UserError(f"The task {task} does not use a teacher. Leave out --teacher.")
        self.teachers = [resolve_for_inference(teacher, self.options)] if teacher else []
        self.loaded: dict[Mesh, list[Model]] = {}

    def prepare(self, model: str | Path) -> tuple[Evaluation, StoredModel]:
        stored = resolve_for_inference(model, self.options)
        chat = common_chat(stored, self.teachers, self.options.part(ChatFormat))
        return Evaluation(
            self.task, chat, stored, next(iter(self.teachers), None), self.options.dtype, Teacher()
        ), stored

    def run(self, evaluation: Evaluation, stored: StoredModel) -> dict[str, Any]:
        loader = loader_for([stored, *self.teachers], self.options)
        if loader.mesh not in self.loaded:
            self.loaded = {loader.mesh: [loader.frozen(teacher) for teacher in self.teachers]}
        return evaluation(loader.frozen(stored), next(iter(self.loaded[loader.mesh]), None), stored.name)

    def kept(self, model: str | Path, folder: Path, rows: bool = False) -> dict[str, Any]:
        """Evaluates only once. A checkpoint's result is kept in its run, and any other model's in `folder`."""
        evaluation, stored = self.prepare(model)
        path, _, step = stored.name.rpartition("@")
        if step.isdecimal() and Run(path).exists:
            file = Run(path).evaluation_file(evaluation.label, int(step))
        else:
            file = folder / evaluation.label / f"{stored.fingerprint}.json"
        earlier = hosts.on_leader(file.exists)
        if not earlier:
            hosts.on_leader(functools.partial(write_json, file, self.run(evaluation, stored)))
        result = hosts.on_leader(
            lambda: {key: value for key, value in read_json(file).items() if rows or key != "rows"}
        )
        say(f"{model}  {headline(result)}{'  (done before)' * earlier}")
        return result


def evaluate(
    model: str | Path, task: str, data: str | Path = "", teacher: str | Path = "", **options: Any
) -> dict[str, Any]:
    """The scores, the settings, and under "rows" every response. `options` are the fields of `config.Inference`."""
    evaluator = Evaluator(task, data, teacher, options)
    return evaluator.run(*evaluator.prepare(model))


def evaluate_checkpoints(
    folder: str | Path, task: str, data: str | Path = "", teacher: str | Path = "", **options: Any
) -> list[dict[str, Any]]:
    """Evaluates every checkpoint of a run or sweep that has no such result yet, into RUN/evaluations/."""
    runs = find_runs(folder)
    evaluator = Evaluator(task, data, teacher, options)
    summaries = []
    for run in runs:
        for step in hosts.on_leader(functools.partial(saved_steps, run.path)):
            summaries.append(evaluator.kept(f"{run.path}@{step}", run.path))
    if not summaries:
        raise UserError(f"{folder} has no checkpoints yet.")
    return summaries


def evaluate_responses(responses: str | Path, task: str, data: str | Path = "", **options: Any) -> dict[str, Any]:
    """Grades a file with one `response` per row, `samples` rows for each problem in turn; or `opd sample`'s rows."""
    settings = Inference.read(options)
    problems = Task(task, str(data), settings)
    if not problems.grader:
        raise UserError("The task kl needs a model. `opd score` gives the KL on given responses.")
    texts = [_response(row) for row in read_rows(str(responses), ["response"])]
    if len(texts) != len(problems.problems) * settings.samples:
        raise UserError(
            f"{responses} has {len(texts)} responses, but there are {len(problems.problems)} problems with "
            f"{settings.samples} samples each. Check --data, --samples and --max-rows."
        )
    head = {"responses": str(responses), "settings": problems.settings.model_dump()}
    return head | _graded(problems, [{"response": text} for text in texts])


def _response(row: Row) -> str:
    if column := row.column("response"):
        return text_of(row.values[column], row)
    if row.column("messages") and (last := to_conversation(row, Inference()).messages[-1])["role"] == "assistant":
        return last["content"]
    raise UserError(f'{row.where} has no response. A row should be like {{"response": "..."}}.')
