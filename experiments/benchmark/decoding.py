"""Times decoding and prefill, against the bandwidth floor.

python experiments/benchmark/decoding.py [--model 0.6B] [--rollouts 32] [--prompt 4096] [--new-tokens 512]
"""

import argparse
import time

import jax.numpy as jnp
import numpy as np
from random_models import MODELS, random_model, with_layers

from opd_jax.config import Sampling
from opd_jax.models.architecture import SLIDING
from opd_jax.models.model import Model
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.chips import this_chip
from opd_jax.parallel.devices import device_kind
from opd_jax.rollouts.sampler import Sampler


def time_decoding(model: Model, dtype: str, rollouts: int, prompt: int, new_tokens: int) -> None:
    """Prefill and set-up are timed apart, and taken off."""
    spec = model.architecture
    never_stops = Vocabulary(spec.vocab_rows - 1, spec.vocab_rows, (spec.vocab_rows - 1,))
    sampler = Sampler(never_stops, Sampling.read({"max_new_tokens": new_tokens, "cache_dtype": dtype}))
    prompts = list(np.random.default_rng(0).integers(0, 1000, (rollouts, prompt), np.int32))  # no page is shared

    def run(limit: int) -> tuple[float, int]:
        start = time.perf_counter()
        counters = sampler.roll_out(model, prompts, limits=[limit] * rollouts).counters
        return time.perf_counter() - start, counters.ticks

    run(1)
    (before, first_ticks), (whole, all_ticks) = run(1), run(new_tokens)
    seconds, ticks = whole - before, all_ticks - first_ticks
    weights = sum(x.nbytes for name, x in model.weights.items() if name != "embed_tokens.weight" or spec.tied_head)
    lengths, sliding = np.arange(prompt + 1, prompt + new_tokens), spec.layers(SLIDING)
    seen = (spec.attention_layers - sliding) * lengths.sum() + sliding * np.minimum(lengths, spec.window).sum()
    cache = rollouts * seen * 2 * spec.kv_heads * spec.head_dim * jnp.dtype(dtype).itemsize
    floor = (ticks * weights + cache) / this_chip().bandwidth / model.mesh.size
    print(
        f"  {dtype} pages: {1e3 * seconds / ticks:.2f} ms a tick against a floor of {1e3 * floor / ticks:.2f}, "
        f"{rollouts * (new_tokens - 1) / seconds:,.0f} tokens/s, "
        f"{floor / seconds:.0%} of the bandwidth; prefill {rollouts * prompt / before:,.0f} tokens/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="8B")
    parser.add_argument("--layers", type=int, default=0, help="by default, all")
    parser.add_argument("--rollouts", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=4096)
    parser.add_argument("--new-tokens", type=int, default=512)
    arguments = parser.parse_args()
    model = random_model(with_layers(MODELS[arguments.model], arguments.layers))
    print(f"{arguments.model}, {model.kernels.paged} paged attention, on {model.mesh.size} x {device_kind()}:")
    for dtype in ("bfloat16", "int8"):
        time_decoding(model, dtype, arguments.rollouts, arguments.prompt, arguments.new_tokens)


if __name__ == "__main__":
    main()
