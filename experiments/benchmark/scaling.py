"""How sampling and training scale: long-tailed lengths, ten times the length or prompts, depth, and rows of data.

The models are random, and lengths are imposed. The whole study takes about a quarter of an hour on a CPU.
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from random_models import write_random_model, write_random_prompts
from with_opd import peak_gb

from opd_jax import load_config
from opd_jax.config import Sampling
from opd_jax.files import write_json
from opd_jax.rollouts.sampler import Sampler
from opd_jax.training.experiment import Experiment
from opd_jax.training.trainer import Trainer

MODEL = {
    "model_type": "llama",
    "vocab_size": 8192,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
}
MODEL |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
SMOLLM2_135M = MODEL | {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2_135M |= {"num_attention_heads": 9, "num_key_value_heads": 3}


def settings_for(model: Path, data: Path, prompts: int = 2, new_tokens: int = 128) -> dict:
    sizes = {"batch.prompts": prompts, "sampling.max_new_tokens": new_tokens, "sampling.slots": 8, "steps": 1}
    return sizes | {"student.model": model, "teacher.model": model, "data.path": data}


def long_tail(model: Path, data: Path, seeds: int = 4, slots: int = 16, limit: int = 512) -> dict:
    """Log-normal lengths with the median at an eighth of the limit, and four rollouts for each slot."""
    trainer = Trainer(Experiment(load_config("distill", settings_for(model, data))))
    prompts = [trainer.experiment.sources[0].prompts(index // 4)[0] for index in range(4 * slots)]
    sampler = Sampler(trainer.experiment.chat.vocabulary, Sampling(max_new_tokens=limit, slots=slots), 0, 4 * slots)
    sampler.roll_out(trainer.student, prompts, limits=[1] * len(prompts))
    refilled = fixed = useful = offered = ticks = fixed_ticks = 0.0
    for seed in range(seeds):
        limits = (
            np.clip(np.random.default_rng(seed).lognormal(np.log(limit / 8), 1, len(prompts)), 1, limit)
            .astype(int)
            .tolist()
        )
        start = time.perf_counter()
        out = sampler.roll_out(trainer.student, prompts, limits=limits)
        middle = time.perf_counter()
        for first in range(0, len(prompts), slots):
            sampler.roll_out(trainer.student, prompts[first : first + slots], limits=limits[first : first + slots])
        refilled, fixed = refilled + middle - start, fixed + time.perf_counter() - middle
        useful += np.minimum(out.lengths, out.started.max() - out.started).sum()
        offered += slots * out.started.max()
        ticks += (out.started + out.lengths).max()
        fixed_ticks += out.lengths.reshape(-1, slots).max(1).sum()
    return {
        "busy_share_while_prompts_wait": float(useful / offered),
        "times_fewer_ticks": float(fixed_ticks / ticks),
        "speed_up_over_fixed_batches": fixed / refilled,
    }


def step_cost(model: Path, data: Path, prompts: int, new_tokens: int) -> dict:
    trainer = Trainer(Experiment(load_config("distill", settings_for(model, data, prompts, new_tokens))))
    cold, warm = trainer.step(1)[0], trainer.step(1)[0]
    return {
        "seconds": warm["step_seconds"],
        "first_step_extra_seconds": cold["step_seconds"] - warm["step_seconds"],
        "gflop": sum(value for key, value in warm.items() if key.startswith("flops_")) / 1e9,
        "peak_gb": peak_gb(),
    }


def first_step_seconds(model: Path, data: Path) -> float:
    flags = [f"--config.{key}={value}" for key, value in settings_for(model, data, new_tokens=8).items()]
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "opd_jax", "train", "--config=distill", f"--workdir={data}.run", *flags], check=True
    )
    return time.perf_counter() - start


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        folder = Path(scratch)
        model, data = write_random_model(MODEL, folder / "model"), write_random_prompts(folder / "few.jsonl", 64, 32)
        deep = write_random_model(MODEL | {"num_hidden_layers": 40}, folder / "deep")
        studies = {
            "long tail": (long_tail, model, data),
            "long tail, 135M": (long_tail, write_random_model(SMOLLM2_135M, folder / "135M"), data, 2),
            "2 prompts, 128 tokens": (step_cost, model, data, 2, 128),
            "10x the length": (step_cost, model, data, 2, 1280),
            "10x the prompts": (step_cost, model, data, 20, 128),
            "10x the layers": (step_cost, deep, data, 2, 128),
            "seconds to finish one step of a million rows": (
                first_step_seconds,
                model,
                write_random_prompts(folder / "many.jsonl", 10**6, 48),
            ),
        }
        results = {}
        for name, study in studies.items():
            results[name] = pool.submit(*study).result()
            print(name, results[name])
    if sys.argv[1:]:
        write_json(Path(sys.argv[1]), results)


if __name__ == "__main__":
    main()
