"""A task made ready for some models, before their weights are loaded."""

from dataclasses import replace
from typing import Any

from opd_jax import config
from opd_jax.checkpoints.stored import StoredModel
from opd_jax.data.batch import Episode
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import Conversation, Message, for_teacher
from opd_jax.data.oversize import check_prompt
from opd_jax.errors import UserError
from opd_jax.evaluation.tasks import Task
from opd_jax.fingerprints import checksum
from opd_jax.models.model import Model
from opd_jax.parallel import hosts
from opd_jax.rollouts.generate import Generator
from opd_jax.teachers.compare import compare
from opd_jax.teachers.find import FoundTeacher
from opd_jax.teachers.interface import Feature, Teacher


class PreparedTask:
    def __init__(
        self,
        task: Task,
        chat: Chat,
        student: StoredModel,
        teacher: FoundTeacher | None,
        dtype: str,
        briefing: config.Teacher,
    ):
        """`briefing` is what the teacher is told and the student is not."""
        self.task, self.chat, self.briefing = task, chat, briefing
        if not task.grader and not teacher:
            raise UserError("The task kl needs a teacher: --teacher, or in training teacher.model.")
        self.teacher = teacher = None if task.grader else teacher
        context = min(student.architecture.context, teacher.context) if teacher else student.architecture.context
        self.generator = Generator(task.problems, chat, task.settings, context, clip=not task.limit_was_given)
        sampling, agent = self.generator.sampling, self.generator.agent
        if task.name == "environment" and not (agent and agent.environment.has_reward):
            raise UserError("The task environment needs one with get_reward(): --environment, or environment.name.")
        if teacher:
            if agent:
                teacher.check_supports([Feature.MANY_TURNS])
            for problem in task.problems:
                check_prompt(problem, self._teacher_messages(problem), teacher.chat, teacher.context)
            teacher.check_room(self.generator.width + sampling.max_new_tokens)
        scorer = teacher and (teacher.identity, briefing.ema, checksum(map(self._teacher_messages, task.problems)))
        self.label = task.label(
            sampling,
            chat.template,
            chat.tokens_fingerprint,
            dtype,
            student.architecture.rope,
            scorer,
            agent and agent.identity,
        )
        self.settings = task.settings.model_dump() | sampling.model_dump() | {"dtype": dtype}
        self.settings |= {
            "teacher": teacher and teacher.name,
            "rendered_prompt": chat.render(task.problems[0].messages),
        }

    def _teacher_messages(self, problem: Conversation, episode: Episode | None = None) -> list[Message]:
        messages = episode.transcript.opening if episode and episode.transcript else problem.messages
        return for_teacher(self.briefing, problem.row, messages)

    def _row(self, episode: Episode) -> dict[str, Any]:
        row = {"response": self.chat.reply(episode), "length": episode.trained_tokens, "finished": episode.finished}
        if transcript := episode.transcript:
            row |= transcript.counts | {"reward": transcript.reward, "messages": transcript.messages}
        return row

    def __call__(self, student: Model, teacher: Teacher | None, name: str) -> dict[str, Any]:
        def describe(problems: list[Conversation], episodes: list[Episode]) -> list[dict[str, Any]]:
            rows = [self._row(episode) for episode in episodes]
            if teacher and self.teacher:
                prompts = self.teacher.chat.prompts(list(map(self._teacher_messages, problems, episodes)))
                briefed = [replace(episode, teacher_prompt=ids) for episode, ids in zip(episodes, prompts, strict=True)]
                length = self.generator.width + self.generator.sampling.max_new_tokens
                results = compare(student, teacher, briefed, self.chat.vocabulary, length)
                for row, result in zip(rows, results, strict=True):
                    scored = result["reverse_kl"][result.get("scored", ...)]
                    row["reverse_kl"] = float(scored.mean()) if len(scored) else None
                    if "scored" in result:
                        row["aligned_share"] = float(result["scored"].mean())
            return rows

        rows = [row for chunk in self.generator(student, self.task.problems, describe) for row in chunk]
        return {"model": name, "settings": self.settings} | hosts.together(lambda: self.task.result(rows))
