"""The scheduler against a stand-in for the devices, whose pages hold the tokens themselves."""

from collections import Counter

import numpy as np
import pytest

from opd_jax.rollouts.rollout import Rollout
from opd_jax.rollouts.scheduler import Fork, Scheduler
from opd_jax.rollouts.shape import SamplerShape


def write(cache, pages, start, tokens):
    for position, token in enumerate(tokens, start):
        cache[pages[position // cache.shape[1]], position % cache.shape[1]] = token


def check_pages(copy):
    holders = Counter(page for pages in (copy.prompt_pages, *(r.pages for r in copy.running)) for page in pages)
    assert [holders[page] for page in range(copy.shape.pages)] == copy.pool.holders
    assert copy.pool.free == copy.shape.pages - len(holders)
    assert sorted([*copy.running.values(), *copy.free_slots]) == list(range(copy.shape.slots))
    for rollout in copy.running:
        full_of_prompt = (len(rollout.prompt) - 1) // copy.shape.page
        assert all(holders[page] == 1 for page in rollout.pages[full_of_prompt:])
        assert (len(rollout.pages) - 2) * copy.shape.page < rollout.length


def simulate(seed):
    random = np.random.default_rng(seed)
    page, limit, width = (int(random.integers(*bounds)) for bounds in ((2, 9), (1, 60), (1, 30)))
    longest = -(-(width - 1 + limit) // page)
    pages = longest + 1 + int(random.integers(0, 3 * longest))
    copies, slots, chunk, headroom = (int(x) for x in random.integers((1, 1, 1, 0), (4, 9, 20, 3)))
    shape = SamplerShape(copies, 1, slots, pages, page, longest, chunk, "float32", headroom)
    groups = [random.integers(0, 10**6, random.integers(1, width + 1), np.int32) for _ in range(6)]
    prompts = [prompt for prompt in groups for _ in range(random.integers(1, 7))]
    rollouts = [Rollout(index, index, prompt, limit) for index, prompt in enumerate(prompts)]
    scheduler, paused = Scheduler(rollouts, shape), []
    caches = np.full((copies, pages, page), -1)

    for _ in range(20_000):
        scheduler.prepare()
        ticks = int(random.integers(1, shape.ticks + 1))
        for copy, cache in zip(scheduler.copies, caches, strict=True):
            check_pages(copy)
            for job in copy.jobs:
                if isinstance(job, Fork):
                    cache[list(job.targets.values())] = cache[job.page]
                else:
                    write(cache, job.pages, job.start, job.tokens)
            copy.jobs.clear()
            for rollout in [rollout for rollout in copy.running if not rollout.stopped]:
                assert cache[rollout.pages].ravel()[: rollout.cached].tolist() == rollout.tokens()[:-1].tolist()
                drawn = random.integers(0, 10**6, min(ticks, rollout.room), np.int32)
                write(cache, rollout.pages, rollout.cached, [rollout.last_token, *drawn[:-1]])
                rollout.add_drawn(drawn, np.zeros(len(drawn)), stopped=random.random() < 0.15)
                if rollout.stopped:
                    paused.append(rollout)
                elif not rollout.room:
                    scheduler.finish(rollout)
        for rollout in [rollout for rollout in paused if random.random() < 0.3]:
            paused.remove(rollout)
            if random.random() < 0.3:
                scheduler.finish(rollout)
            else:
                scheduler.resume(rollout, random.integers(0, 10**6, random.integers(0, 12)).tolist())
        if not scheduler.unfinished:
            return scheduler
    pytest.fail("it never ends")


def test_no_page_is_leaked_or_owned_twice_and_every_rollout_reads_its_own_tokens():
    evictions = 0
    for seed in range(300):
        scheduler = simulate(seed)
        evictions += scheduler.evictions
        assert all(rollout.stopped or not rollout.room for rollout in scheduler.rollouts)
        for copy in scheduler.copies:
            copy.drop_prompt()
            assert copy.pool.free == copy.shape.pages
    assert evictions > 300


@pytest.mark.parametrize(("groups", "samples"), [(1, 256), (8, 4), (3, 5)])
def test_rollouts_are_dealt_evenly_and_groups_stay_together_where_they_can(groups, samples):
    prompts = [np.full(41, group, np.int32) for group in range(groups) for _ in range(samples)]
    shape = SamplerShape(4, 1, 256, 10_000, 8, 16, 64, "float32", 0)
    scheduler = Scheduler([Rollout(index, index, prompt, 20) for index, prompt in enumerate(prompts)], shape)
    scheduler.prepare()
    assert not scheduler.waiting
    assert max(len(copy.running) for copy in scheduler.copies) == -(-len(prompts) // 4)
    prefills = sum(not isinstance(job, Fork) for copy in scheduler.copies for job in copy.jobs)
    assert prefills <= groups + 3
    assert sum(shape.pages - copy.pool.free for copy in scheduler.copies) == 5 * prefills + len(prompts)
