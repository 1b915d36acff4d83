"""Decides which rollouts decode where, and which pages they hold. It is plain Python, and touches no device.

Every host runs the same scheduler on the same results, so the hosts agree without telling each other anything.
"""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opd_jax.data.batch import Episode, Ids
from opd_jax.parallel.devices import divide_up
from opd_jax.rollouts.pages import PagePool
from opd_jax.rollouts.rollout import Rollout
from opd_jax.rollouts.shape import SamplerShape

PROMPT_SLOT = -1  # where a copy keeps its latest prompt
OnFinish = Callable[[int, Episode], None]


class Prefill(NamedTuple):
    """Puts one chunk of a sequence into the cache."""

    slot: int
    tokens: Ids
    start: int
    pages: list[int]


class Fork(NamedTuple):
    """Starts slots from the latest prompt: each gets its recurrent state, and a copy of its last page."""

    page: int
    targets: dict[int, int]  # the page of each slot


class Copy:
    """The slots and pages of one copy of the model, and the jobs that must run, in order, before it decodes."""

    def __init__(self, shape: SamplerShape):
        self.shape, self.pool = shape, PagePool(shape.pages)
        self.running: dict[Rollout, int] = {}  # with its slot; paused ones too
        self.free_slots = list(reversed(range(shape.slots)))
        self.jobs: list[Prefill | Fork] = []
        self.prompt: Ids | None = None
        self.prompt_pages: list[int] = []

    def has_prompt(self, rollout: Rollout) -> bool:
        return self.prompt is not None and np.array_equal(self.prompt, rollout.prompt)

    def has_room(self, rollout: Rollout) -> bool:
        if not self.running:
            return True
        needed = self._pages_needed(rollout) + 1  # with the prompt's own last page
        if self.has_prompt(rollout):
            needed -= len(self.prompt_pages)
        return bool(self.free_slots) and needed + self.shape.headroom <= self.pool.free

    def admit(self, rollout: Rollout) -> None:
        """The prompt's last token is the input of the first tick, so it is never prefilled."""
        slot = self.running[rollout] = self.free_slots.pop()
        rollout.cached = len(rollout.prompt) - 1
        if not self.has_prompt(rollout):
            self.drop_prompt()
            self.prompt = rollout.prompt
            self.prompt_pages = self.pool.take(divide_up(rollout.cached, self.shape.page))
            self._prefill(PROMPT_SLOT, rollout.prompt[:-1], 0, self.prompt_pages)

        shared = rollout.cached // self.shape.page
        rollout.pages = self.pool.share(self.prompt_pages[:shared])
        rollout.pages += self.pool.take(self._pages_needed(rollout) - shared)
        if self.prompt_pages:
            self._fork(slot, rollout.pages[shared])
        self._catch_up(rollout)

    def grow(self) -> list[Rollout]:
        """Finds pages for the next ticks. Returns the rollouts, youngest first, that had to give theirs up."""
        evicted = []
        queue = sorted(self.running, key=lambda rollout: rollout.index)
        while queue:
            rollout = queue[0]
            missing = 0 if rollout.stopped else self._pages_needed(rollout) - len(rollout.pages)
            if missing <= self.pool.free:
                rollout.pages += self.pool.take(missing)
                self._catch_up(queue.pop(0))
            elif self.prompt_pages:
                self.drop_prompt()
            else:
                evicted.append(queue.pop())
                self.remove(evicted[-1])
        return evicted

    def remove(self, rollout: Rollout) -> None:
        self.free_slots.append(self.running.pop(rollout))
        self.pool.release(rollout.pages)
        rollout.pages, rollout.cached = [], 0

    def drop_prompt(self) -> None:
        self.pool.release(self.prompt_pages)
        self.prompt, self.prompt_pages = None, []

    def _pages_needed(self, rollout: Rollout) -> int:
        return divide_up(rollout.length - 1 + min(rollout.room, self.shape.ticks), self.shape.page)

    def _catch_up(self, rollout: Rollout) -> None:
        """Prefills the tokens that it was given, or that it had drawn before it lost its pages."""
        if not rollout.stopped and rollout.cached < rollout.length - 1:
            self._prefill(self.running[rollout], rollout.tokens()[:-1], rollout.cached, rollout.pages)
            rollout.cached = rollout.length - 1

    def _fork(self, slot: int, page: int) -> None:
        """Joins the last job if it is a fork. That has the same prompt, as a new one would have added a prefill."""
        if self.jobs and isinstance(self.jobs[-1], Fork):
            self.jobs[-1].targets[slot] = page
        else:
            self.jobs.append(Fork(self.prompt_pages[-1], {slot: page}))

    def _prefill(self, slot: int, tokens: Ids, first: int, pages: list[int]) -> None:
        for start in range(first, len(tokens), self.shape.chunk):
            self.jobs.append(Prefill(slot, tokens[start : start + self.shape.chunk], start, pages))


class Scheduler:
    """One queue for all copies. The oldest rollout of a copy never loses its pages, so the work always ends."""

    def __init__(self, rollouts: Sequence[Rollout], shape: SamplerShape, on_finish: OnFinish | None = None):
        self.rollouts, self._on_finish = rollouts, on_finish
        self.copies = [Copy(shape) for _ in range(shape.copies)]
        self.waiting = [rollout.index for rollout in rollouts]  # a heap
        self.unfinished = len(rollouts)
        self.evictions = 0
        self._homes: dict[Rollout, Copy] = {}

    def prepare(self) -> None:
        """Gives every running rollout the pages for its next ticks, then admits as many more as fit."""
        for copy in self.copies:
            for rollout in copy.grow():
                del self._homes[rollout]
                self.evictions += 1
                if not rollout.stopped:
                    heapq.heappush(self.waiting, rollout.index)
        while self.waiting:
            rollout = self.rollouts[self.waiting[0]]
            home = self._best_copy(rollout)
            if home is None:
                break
            heapq.heappop(self.waiting)
            home.admit(rollout)
            self._homes[rollout] = home

    def finish(self, rollout: Rollout) -> None:
        self.unfinished -= 1
        if rollout in self._homes:
            self._homes.pop(rollout).remove(rollout)
        if self._on_finish:
            self._on_finish(rollout.index, rollout.episode())

    def resume(self, rollout: Rollout, tokens: Sequence[int]) -> None:
        """Lets a rollout that is paused at a stop token go on after `tokens`."""
        rollout.add_given(tokens)
        if not rollout.room:
            self.finish(rollout)
        elif rollout not in self._homes:
            heapq.heappush(self.waiting, rollout.index)

    def _best_copy(self, rollout: Rollout) -> Copy | None:
        """A copy that already holds its prompt and has less than its share of the rollouts; or else the emptiest."""
        share = divide_up(self.unfinished, len(self.copies))

        def rank(copy: Copy) -> tuple[bool, int]:
            preferred = len(copy.running) < share and copy.has_prompt(rollout)
            return not preferred, len(copy.running)

        return min((copy for copy in self.copies if copy.has_room(rollout)), key=rank, default=None)
