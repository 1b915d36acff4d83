"""This host's episodes of a step: the student's rollouts with their rewards, text from the data, or some of each."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from opd_jax.data.batch import Episode, Ids
from opd_jax.data.order import apportion, draw_rows
from opd_jax.data.sources import Conversations
from opd_jax.models.model import Model
from opd_jax.objectives.advantages import group_centred
from opd_jax.training.experiment import Experiment


@dataclass(frozen=True)
class Group:
    """The episodes of one row of one source."""

    place: int  # in the step's whole batch
    source: int
    row: int
    episodes: list[Episode]
    prompts: tuple[Ids, Ids] | None = None  # the student's and the teacher's, if the student writes the episodes
    rewards: tuple[float, ...] = ()


def read_groups(experiment: Experiment, step: int) -> list[Group]:
    """Draws and tokenises. It needs no model, so it can run ahead of the devices."""
    config, sources, part = experiment.config, experiment.sources, experiment.part
    count, share = config.batch.prompts, config.batch.rollout_share
    rows = draw_rows(config.seed, step, count, [len(source) for source in sources], experiment.source_weights)
    before, after = (apportion(steps * count, [share, 1 - share])[0] for steps in (step - 1, step))
    return [
        Group(place, source, row, [], cast(Conversations, sources[source]).prompts(row))
        if place < after - before
        else Group(place, source, row, sources[source].episodes(row))
        for place, (source, row) in list(enumerate(rows))[part.number :: part.parts]
    ]


def roll_out(experiment: Experiment, student: Model, step: int, groups: list[Group]) -> list[Group]:
    samples = experiment.config.batch.samples_per_prompt
    prompts = [group.prompts[0] for group in groups if group.prompts for _ in range(samples)]
    numbers = [group.place * samples + index for group in groups if group.prompts for index in range(samples)]
    rollouts = iter(experiment.sampler(student, prompts, step, numbers))
    return [
        replace(group, episodes=[replace(next(rollouts), teacher_prompt=group.prompts[1]) for _ in range(samples)])
        if group.prompts
        else group
        for group in groups
    ]


def reward(experiment: Experiment, groups: list[Group]) -> list[Group]:
    assert experiment.grader
    responses, references = [], []
    for group in groups:
        reference = cast(Conversations, experiment.sources[group.source]).reference(group.row)
        responses += [experiment.chat.reply(episode) for episode in group.episodes]
        references += [reference] * len(group.episodes)
    scores = [verdict["correct"] for verdict in experiment.grader.grade(responses, references)]
    rewards = np.array(scores, float).reshape(-1, experiment.config.batch.samples_per_prompt)
    advantages = experiment.config.reward.coefficient * group_centred(rewards)
    return [
        replace(
            group,
            episodes=[
                replace(episode, advantage=value) for episode, value in zip(group.episodes, centred, strict=True)
            ],
            rewards=tuple(raw.tolist()),
        )
        for group, raw, centred in zip(groups, rewards, advantages, strict=True)
    ]
