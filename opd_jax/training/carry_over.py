"""Carrying over: later batches are sampled beside a step's own, so that no slot waits for the longest rollout.

A step trains on the first whole groups to finish, and the others go on under the new weights. Their cache is computed
again, so it takes no memory during the update, and a resumed run has the same one.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from opd_jax.data.batch import Episode
from opd_jax.models.model import Model
from opd_jax.rollouts.rollout import Rollout
from opd_jax.training.examples import BatchReader, Example, OnFinish, RollOut, SamplingState, Unfinished

_NOT_STARTED = Unfinished(np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(0, np.int32))


@dataclass(eq=False)
class Group:
    """One prompt's rollouts."""

    prompts: list[Example]
    rollouts: list[Rollout]
    steps_left: int  # in which it may still be trained, after this one

    @property
    def ended(self) -> bool:
        return all(rollout.ended for rollout in self.rollouts)


def choose(groups: list[Group], finished: list[Group], later_sizes: list[int]) -> list[Group] | None:
    """The groups to train on now, or None if more must finish. `later_sizes` are those of the next steps' batches.

    They are the first to finish, except that the later steps must have room for each of the others before it is due.
    """
    chosen: dict[Group, None] = {}
    for steps, room in enumerate(itertools.accumulate(later_sizes, initial=0)):
        needed = sum(group.steps_left <= steps for group in groups) - room
        ready = (group for group in finished if group.steps_left <= steps and group not in chosen)
        chosen |= dict.fromkeys(itertools.islice(ready, max(0, needed - len(chosen))))
        if len(chosen) < needed:
            return None
    return [group for group in groups if group in chosen]


@dataclass(frozen=True)
class CarryOver(RollOut):
    read_batch: BatchReader
    most_lag: int  # steps

    def __call__(
        self, student: Model, prompts: list[Example], step: int, state: SamplingState, on_finish: OnFinish
    ) -> tuple[list[Example], SamplingState]:
        """`on_finish` is not called: a rollout has no host until its group has been chosen."""
        in_flight, last = dict(state.in_flight), step + self.most_lag
        for batch in range(state.batches_read + 1, last + 1):
            in_flight |= {(batch, number): _NOT_STARTED for number in range(len(self.read_batch(batch)[0]))}
        groups = self._groups(in_flight, step)
        later = [
            len(self.read_batch(batch)[0]) // self.read_batch.samples_per_prompt for batch in range(step + 1, last + 1)
        ]
        chosen = self._sample_until_enough(student, groups, later)

        for rollout in (rollout for group in groups for rollout in group.rollouts):
            tokens, logprobs = np.array(rollout.completion, np.int32), np.array(rollout.logprobs, np.float32)
            before = in_flight[rollout.step, rollout.number].drawn_at
            drawn_at = np.pad(before, (0, len(tokens) - len(before)), constant_values=step)
            in_flight[rollout.step, rollout.number] = Unfinished(tokens, logprobs, drawn_at)

        # The chosen ones take the places of the step's own prompts, and with them an update and a host.
        examples, pairs = [], (pair for group in chosen for pair in zip(group.prompts, group.rollouts, strict=True))
        for place, (prompt, rollout) in zip(prompts, pairs, strict=True):
            lag = step - float(in_flight.pop((rollout.step, rollout.number)).drawn_at.mean())
            example = self.completed(prompt, rollout)
            examples.append(replace(example, place=place.place, update=place.update, mine=place.mine, lag=lag))
        return examples, replace(state, in_flight=in_flight, batches_read=last)

    def _groups(self, in_flight: dict[tuple[int, int], Unfinished], step: int) -> list[Group]:
        """Oldest first, which is the order in which they get slots."""
        groups, size = [], self.read_batch.samples_per_prompt
        for batch in sorted({batch for batch, _ in in_flight}):
            prompts = self.read_batch(batch)[0]
            rollouts = self.new_rollouts(prompts, batch)
            for first in (first for first in range(0, len(prompts), size) if (batch, first) in in_flight):
                own, began = rollouts[first : first + size], step
                for rollout in own:
                    tokens, logprobs, drawn_at = in_flight[batch, rollout.number]
                    rollout.add_drawn(
                        tokens, logprobs, bool(np.isin(tokens[-1:], self.sampler.vocabulary.stop_ids).any())
                    )
                    began = int(drawn_at.min(initial=began))
                groups.append(Group(prompts[first : first + size], own, began + self.most_lag - step))
        return groups

    def _sample_until_enough(self, student: Model, groups: list[Group], later_sizes: list[int]) -> list[Group]:
        finished = [group for group in groups if group.ended]
        going = [(group, rollout) for group in groups for rollout in group.rollouts if not rollout.ended]
        for index, (_, rollout) in enumerate(going):
            rollout.index = index
        chosen = choose(groups, finished, later_sizes)

        def note_finish(index: int, _: Episode) -> None:
            nonlocal chosen
            group = going[index][0]
            if chosen is None and group.ended and group not in finished:
                finished.append(group)
                chosen = choose(groups, finished, later_sizes)

        rollouts = [rollout for _, rollout in going]
        self.sampler.extend(student, rollouts, on_finish=note_finish, until=lambda: chosen is not None)
        assert chosen is not None
        return chosen
