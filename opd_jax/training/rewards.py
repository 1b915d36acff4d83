"""Between sampling and scoring: task rewards, then the user's hook. The hosts share the work and its results."""

import itertools
import math
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opd_jax import extensions
from opd_jax.data.chat import Chat
from opd_jax.errors import UserError
from opd_jax.evaluation.graders import Grader, Reply, Verdict
from opd_jax.objectives.advantages import group_centred
from opd_jax.parallel import hosts
from opd_jax.parallel.parts import Part
from opd_jax.parallel.signals import interruptible
from opd_jax.training.examples import Example


@dataclass(frozen=True)
class Rewarder:
    grader: Grader
    coefficient: float
    samples: int  # of each prompt
    sources: Sequence[Any]
    chat: Chat
    part: Part

    def __call__(self, examples: list[Example]) -> list[Example]:
        own = [index for index, example in enumerate(examples) if example.mine]
        verdicts = hosts.together(lambda: self._grade([examples[index] for index in own]))
        by_index = dict(pair for pairs in self.part.gather(list(zip(own, verdicts, strict=True))) for pair in pairs)
        rewards = np.array([by_index[index]["correct"] for index in range(len(examples))], float)
        groups = rewards.reshape(-1, self.samples)
        advantages, means = self.coefficient * group_centred(groups).ravel(), groups.mean(1).repeat(self.samples)

        rewarded = []
        for index, example in enumerate(examples):
            parts = {f"reward/{name}": value for name, value in by_index[index].get("parts", {}).items()}
            episode = replace(example.episode, advantage=advantages[index])
            own_rewards = {"reward": rewards[index], **parts}
            rewarded.append(replace(example, episode=episode, rewards=own_rewards, group_reward=means[index]))
        return rewarded

    def _grade(self, examples: list[Example]) -> list[Verdict]:
        episodes = [example.episode for example in examples]
        rewards = [episode.transcript.reward if episode.transcript else None for episode in episodes]
        replies = [
            Reply(self.chat.reply(episode), episode.finished, episode.trained_tokens, reward)
            for episode, reward in zip(episodes, rewards, strict=True)
        ]
        references = [self.sources[example.source].reference(example.row) for example in examples]
        verdicts = self.grader.grade(replies, references)
        for verdict, reward in zip(verdicts, rewards, strict=True):
            if reward is not None and self.grader.name != "environment":  # as in TRL, the two add up
                verdict["correct"] += reward
                verdict["parts"] = verdict.get("parts", {}) | {"environment": reward}
        return verdicts


@dataclass(slots=True)
class HookRollout:
    """What `batch.hook` is given. It may set the last two."""

    row: dict[str, Any]
    text: str
    finished: bool
    length: int
    reward: float | None
    weight: float = 1.0
    teacher_context: str | None = None  # None keeps the row's own


_READ_ONLY = operator.attrgetter("text", "finished", "length", "reward")


@dataclass(frozen=True)
class Hook:
    """Shows each prompt's rollouts to the user's function, on one host, and applies what it has set."""

    code: extensions.Extension
    sources: Sequence[Any]
    chat: Chat
    context_length: int  # the most tokens that the teacher can read; 0 if there is none
    part: Part

    def __call__(self, examples: list[Example], step: int) -> list[Example]:
        groups = [list(group) for _, group in itertools.groupby(examples, lambda example: example.place)]
        own = hosts.together(lambda: [self._call(group, step) for group in groups if group[0].mine])
        settings = (each for part in self.part.gather(own) for group in part for each in group)
        chosen = {(place, sample): (weight, context) for place, sample, weight, context in settings}
        return hosts.together(lambda: [self._changed(example, *chosen[example.key]) for example in examples])

    def _call(self, group: list[Example], step: int) -> list[tuple[int, int, float, str | None]]:
        """Each rollout's key, weight and context."""
        row = self.sources[group[0].source].row(group[0].row)
        rollouts = [self._shown(example, row.values) for example in group]
        given, before = list(rollouts), [_READ_ONLY(rollout) for rollout in rollouts]
        with extensions.reporting(f"{self.code.name} failed on {row.where}"), interruptible():
            result = self.code.function(given, step)
            unchanged = before == [_READ_ONLY(rollout) for rollout in rollouts] and len(given) == len(rollouts)
            if not unchanged or not (result is None or result is given):
                raise UserError("a hook may only set weight and teacher_context. Weight 0 leaves a rollout out.")
            for rollout in rollouts:
                self._check(rollout)
        pairs = zip(group, rollouts, strict=True)
        return [(*example.key, float(rollout.weight), rollout.teacher_context) for example, rollout in pairs]

    def _shown(self, example: Example, row: dict[str, Any]) -> HookRollout:
        episode, reward = example.episode, example.rewards.get("reward")
        if reward is None and episode.transcript:
            reward = episode.transcript.reward
        reward = None if reward is None else float(reward)
        return HookRollout(row, self.chat.reply(episode), bool(episode.finished), episode.trained_tokens, reward)

    def _check(self, rollout: HookRollout) -> None:
        if not isinstance(rollout.weight, numbers.Real | np.bool_) or not 0 <= float(rollout.weight) < math.inf:
            raise UserError(f"a weight should be a finite number of at least 0, not {rollout.weight!r:.80}.")
        if not isinstance(rollout.teacher_context, str | None):
            raise UserError(f"teacher_context should be text, not {rollout.teacher_context!r:.80}.")
        if rollout.teacher_context and not self.context_length:
            raise UserError("it set teacher_context, and this run's loss has no teacher.")

    def _changed(self, example: Example, weight: float, context: str | None) -> Example:
        episode = example.episode
        if context is not None and weight:
            opening = episode.transcript and episode.transcript.opening
            prompt = self.sources[example.source].teacher_prompt(example.row, opening, context)
            episode = replace(episode, teacher_prompt=prompt)
            if len(prompt) + len(episode.completion) > self.context_length:
                raise UserError(
                    f"With the teacher_context from {self.code.name}, a prompt of {len(prompt)} tokens and its rollout "
                    f"of {len(episode.completion)} do not fit the teacher's context of {self.context_length}."
                )
        return replace(example, episode=episode, weight=weight)
