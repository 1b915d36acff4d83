"""How a step scales: ten times the length or prompts, depth, and rows of data.

The models are random, so every rollout runs to its limit.
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from random_models import SMALL, write_random_model, write_random_prompts
from with_opd import peak_gb, run_steps

from opd_jax.files import write_json


def settings_for(model: Path, data: Path, prompts: int = 2, new_tokens: int = 128) -> dict:
    sizes = {"batch.prompts": prompts, "sampling.max_new_tokens": new_tokens, "sampling.slots": 8, "steps": 1}
    return sizes | {"student.model": model, "teacher.model": model, "data.path": data}


def step_cost(model: Path, data: Path, prompts: int, new_tokens: int) -> dict:
    (cold, _), (warm, _) = run_steps(settings_for(model, data, prompts, new_tokens), [1, 1])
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
        model, data = write_random_model(SMALL, folder / "model"), write_random_prompts(folder / "few.jsonl", 64, 32)
        deep = write_random_model(SMALL | {"num_hidden_layers": 40}, folder / "deep")
        studies = {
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
