"""The student writes a step's examples: alone, or in an environment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opd_jax.config import Teacher
from opd_jax.data.batch import Episode
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import Conversation, for_teacher
from opd_jax.models.model import Model
from opd_jax.rollouts.agents.agent import Agent
from opd_jax.rollouts.sampler import Sampler
from opd_jax.training.examples import Example

OnFinish = Callable[[Example], None]  # may be told of a rollout while others are still being sampled


@dataclass(frozen=True)
class Alone:
    sampler: Sampler

    def __call__(self, student: Model, blanks: list[Example], step: int, on_finish: OnFinish) -> list[Example]:
        def written(index: int, rollout: Episode) -> Example:
            return replace(blanks[index], episode=replace(rollout, teacher_prompt=blanks[index].episode.prompts[1]))

        prompts = [example.episode.prompt for example in blanks]
        rollouts = self.sampler(student, prompts, step, on_finish=lambda *ended: on_finish(written(*ended)))
        return [written(index, rollout) for index, rollout in enumerate(rollouts)]


@dataclass(frozen=True)
class InEnvironment:
    sampler: Sampler
    agent: Agent
    sources: Sequence[Any]
    briefing: Teacher  # what only the teacher is told
    chat: Chat

    def __call__(self, student: Model, blanks: list[Example], step: int, on_finish: OnFinish) -> list[Example]:
        starts = [
            Conversation(self.sources[each.source].messages(each.row), self.sources[each.source].row(each.row))
            for each in blanks
        ]
        written = []
        for example, start, rollout in zip(
            blanks, starts, self.agent(self.sampler, student, starts, step), strict=True
        ):
            assert rollout.transcript
            opening = rollout.transcript.opening
            briefed = for_teacher(self.briefing, start.row, opening)
            teacher_prompt = rollout.prompt if briefed is opening else self.chat.prompts([briefed])[0]
            written.append(replace(example, episode=replace(rollout, teacher_prompt=teacher_prompt)))
        return written
