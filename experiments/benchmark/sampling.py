"""The sampler on long-tailed lengths, against fixed batches in the same memory. The model is random, lengths imposed.

taskset -c 0 python experiments/benchmark/sampling.py [OUT.json]
"""

import itertools
import sys
import time
from pathlib import Path

import numpy as np
from random_models import SMALL, random_model

from opd_jax.config import Sampling
from opd_jax.files import write_json
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.rollouts.sampler import Sampler

BATCH, LIMIT, PROMPT = 16, 512, 40


def long_tail(config: dict, rollouts: int, seeds: int) -> dict:
    """Log-normal lengths whose median is an eighth of the limit. The cache holds BATCH rollouts of full length."""
    model, rows = random_model(config), config["vocab_size"]
    never_stops = Vocabulary(rows - 1, rows, (rows - 1,))
    settings = Sampling(max_new_tokens=LIMIT, cache_tokens=BATCH * (64 + LIMIT))
    samplers = {
        "paged": Sampler(never_stops, settings, 0, rollouts),
        "refilled": Sampler(never_stops, Sampling(max_new_tokens=LIMIT, slots=BATCH), 0, rollouts),
    }
    prompts = [np.full(PROMPT, index // 4, np.int32) for index in range(rollouts)]
    for sampler, count in itertools.product(samplers.values(), (1, 64)):  # compiles the narrow program and the wide
        sampler.roll_out(model, prompts[:count], limits=[1] * count)

    seconds = dict.fromkeys(("paged", "refilled", "fixed"), 0.0)
    live = read = together = 0.0
    for seed in range(seeds):
        lengths = np.random.default_rng(seed).lognormal(np.log(LIMIT / 8), 1, rollouts)
        limits = np.clip(lengths, 1, LIMIT).astype(int).tolist()
        for name, sampler in samplers.items():
            start = time.process_time()
            out = sampler.roll_out(model, prompts, limits=limits)
            seconds[name] += time.process_time() - start
            if name == "paged":
                live += sum(PROMPT * count + count * (count - 1) // 2 for count in limits)
                read += out.counters.cache_read
                last_start = out.started.max()
                together += np.minimum(out.lengths, last_start - out.started).sum() / last_start / seeds
        start = time.process_time()
        for first in range(0, rollouts, BATCH):
            batch = slice(first, first + BATCH)
            samplers["refilled"].roll_out(model, prompts[batch], limits=limits[batch])
        seconds["fixed"] += time.process_time() - start
    return {"cpu_seconds": seconds, "read_over_live": read / live, "rollouts_at_once_while_some_wait": float(together)}


def main() -> None:
    results = long_tail(SMALL, rollouts=256, seeds=2)
    print(results)
    if sys.argv[1:]:
        write_json(Path(sys.argv[1]), results)


if __name__ == "__main__":
    main()
