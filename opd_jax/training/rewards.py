"""Task rewards: each host grades its own rollouts, and all centre the rewards within each prompt's samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opd_jax.data.chat import Chat
from opd_jax.evaluation.graders import Grader, Reply, Verdict
from opd_jax.objectives.advantages import group_centred
from opd_jax.parallel import hosts
from opd_jax.parallel.parts import Part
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
        advantages = self.coefficient * group_centred(rewards.reshape(-1, self.samples)).ravel()

        rewarded = []
        for index, example in enumerate(examples):
            parts = {f"reward/{name}": value for name, value in by_index[index].get("parts", {}).items()}
            episode = replace(example.episode, advantage=advantages[index])
            rewarded.append(replace(example, episode=episode, rewards={"reward": rewards[index], **parts}))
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
