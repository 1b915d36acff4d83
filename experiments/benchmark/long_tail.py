"""What carrying over and random cuts save in sampling Qwen3-8B up to 16,384 tokens on one H100.

The real scheduler runs a tiny model, with every length and pool a sixteenth of its size. Its counters are scaled back
up, and priced at the costs that were measured on the device.

python experiments/benchmark/long_tail.py OUT.json
"""

import sys
from pathlib import Path

import numpy as np

from experiments.benchmark.random_models import QWEN3_0_6B, random_model
from opd_jax.config import Sampling
from opd_jax.files import write_json
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.parts import Part
from opd_jax.rollouts.engine import Counters
from opd_jax.rollouts.forecast import Demand, predict_counts
from opd_jax.rollouts.rollout import Rollout
from opd_jax.rollouts.sampler import Sampler
from opd_jax.rollouts.shape import SamplerShape
from opd_jax.training.carry_over import CarryOver
from opd_jax.training.examples import BatchReader, Example, RollOut, SamplingState

SCALE = 16
LIMIT, MEDIAN, SIGMA, PROMPT, SAMPLES = 16384 // SCALE, 5000 / SCALE, 0.8, 200 // SCALE, 4
PAGE, CHUNK = 64 // SCALE * 2, 512 // SCALE
TICK_SECONDS, READ_SECONDS, PREFILL_SECONDS = 7.7e-3, 50e-9, 1 / 16_000  # a tick; a cached token in it; a prefilled one
OLD_POOL, POOL = 140_000, 330_000  # tokens: at commit 5761949, and now
ARMS = {
    "5761949": (OLD_POOL, 0, False),
    "plain": (POOL, 0, False),
    "carry_over=1": (POOL, 1, False),
    "carry_over=4": (POOL, 4, False),
    "random_cut": (POOL, 0, True),
    "carry_over=1, random_cut": (POOL, 1, True),
    "carry_over=4, random_cut": (POOL, 4, True),
}
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8, "vocab_size": 16}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}


def natural_lengths(step: int, count: int) -> np.ndarray:
    return np.clip(np.random.default_rng(step).lognormal(np.log(MEDIAN), SIGMA, count), 1, LIMIT).astype(int)


class StopsNaturally(RollOut):
    """The model has no stop token, so each rollout's limit stands for its stopping."""

    def new_rollouts(self, prompts: list[Example], step: int) -> list[Rollout]:
        rollouts = super().new_rollouts(prompts, step)
        for rollout, length in zip(rollouts, natural_lengths(step, len(prompts)), strict=True):
            rollout.limit = min(max(1, rollout.limit // SCALE), int(length))
        return rollouts


class CarriesOver(StopsNaturally, CarryOver):
    pass


class Prompts:
    def __len__(self) -> int:
        return 10_000

    def prompts(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        return (np.random.default_rng(row).integers(0, 15, PROMPT, np.int32),) * 2


def seconds(ticks: float, cache_read: float, prefilled: float) -> float:
    return SCALE * (ticks * TICK_SECONDS + SCALE * cache_read * READ_SECONDS + prefilled * PREFILL_SECONDS)


def measure(rollouts: int, pool: int, lag: int, cut: bool) -> dict[str, float]:
    """A step's mean, once the pipeline is full."""
    model, steps, counters = random_model(QWEN3_0_6B | TINY), 1280 // rollouts, list[Counters]()
    pages, table = pool // SCALE // PAGE, -(-(PROMPT + LIMIT) // PAGE)
    shape = SamplerShape(1, 1, min(256, rollouts * (1 + lag)), pages, PAGE, table, CHUNK, "float32", pages // 16)
    sampler = Sampler(
        Vocabulary(15, 16, (15,)), Sampling(max_new_tokens=LIMIT), 0, 0, PROMPT, shape, report=counters.append
    )
    reader = BatchReader([Prompts()], [1], rollouts // SAMPLES, SAMPLES, 1, 1, 0, Part(0, 1, 1, (0,)), lag)
    common = sampler, lambda step: LIMIT * SCALE, cut
    roll_out = CarriesOver(*common, reader, lag) if lag else StopsNaturally(*common)

    state, lags, lengths = SamplingState(), [], []
    for step in range(1, lag + steps + 1):
        if step == lag + 1:
            counters.clear()
        examples, state = roll_out(model, reader(step)[0], step, state, None)
        lags += [(example.lag, len(example.episode.completion)) for example in examples if step > lag]
        lengths += [rollout.limit for rollout in roll_out.new_rollouts(reader(step)[0], step)]
    counts = np.sum([(each.ticks, each.cache_read, each.chunks * CHUNK) for each in counters], axis=0) / steps
    planned = predict_counts(shape, Demand(rollouts, PROMPT, LIMIT, SAMPLES, tuple(lengths), lag))
    return {
        "seconds": round(seconds(*counts), 1),
        "prefill_seconds": round(seconds(0, 0, counts[2]), 1),
        "planned_seconds": round(seconds(planned.ticks, planned.cache_read, planned.chunks * CHUNK), 1),
        "lag": round(np.average([each for each, _ in lags], weights=[tokens for _, tokens in lags]), 2),
    }


def main(out: Path) -> None:
    results: dict[int, dict[str, dict[str, float]]] = {32: {}, 256: {}}
    for rollouts, found in results.items():
        for name, arm in ARMS.items():
            found[name] = measure(rollouts, *arm)
            print(
                rollouts, name, found[name], f"{found['5761949']['seconds'] / found[name]['seconds']:.2f}x", flush=True
            )
    write_json(out, results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
