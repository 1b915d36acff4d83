"""A generated task with long, uneven answers: walk round a clock of 101 hours.

    Walk from =90 by +7 to =10        =97 =3 =10

One slip spoils the answer. Lengths are log-normal, with the same ratio of median to limit as 5,000 has to 16,384.
"""

import math
import random
from pathlib import Path
from typing import Any

import opd_jax
from experiments.post.world import SIZES, Row, write_untrained
from opd_jax.files import json_line, replacing

HOURS, STRIDES = 101, (3, 7, 12, 17)
LIMIT, MEDIAN, SIGMA = 96, 29, 0.8


def scale_in(folder: Path) -> dict[str, Any]:
    task, teacher = folder / "walks", folder / "teacher"
    common = {"dtype": "float32", "data.path": task / "train.jsonl", "logging.samples": 0, "batch.micro_tokens": 768}

    def from_scratch(size: str, steps: int) -> dict[str, Any]:
        settings = {
            "student.model": task / size,
            "student.random_init": True,
            "steps": steps,
            "checkpoint.every": steps,
        }
        settings |= {"batch.prompts": 32, "optimizer.learning_rate": 4e-3, "optimizer.warmup_steps": 20}
        return opd_jax.load_config("sft", common | settings).model_dump(exclude_unset=True)

    distil = {"student.model": folder / "student", "teacher.model": teacher, "steps": 160, "checkpoint.every": 40}
    distil |= {"batch.prompts": 8, "sampling.max_new_tokens": LIMIT, "optimizer.learning_rate": 3e-4}
    exam = {
        "dtype": "float32",
        "max_new_tokens": LIMIT,
        "data": task / "test.jsonl",
        "validation": task / "validation.jsonl",
    }
    return {
        "seeds": 3,
        "tune": True,
        "pretraining": {"student": from_scratch("student", 800), "teacher": from_scratch("teacher", 1000)},
        "runs": {"distil": opd_jax.load_config("distill", common | distil).model_dump(exclude_unset=True)},
        "exams": {
            "walks": exam | {"task": "experiments.long_tail.walks:solved", "samples": 2},
            "kl": exam | {"task": "kl", "teacher": teacher},
            "ended": exam | {"task": "experiments.long_tail.walks:ended", "answers_of": "kl"},
        },
    }


def solved(response: str, row: Row, finished: bool) -> bool:
    return finished and response.split() == row["completion"].split()


def ended(response: str, row: Row, finished: bool) -> bool:
    return finished


def write_walks(folder: Path) -> None:
    """The same files every time. No held-out walk is in training."""
    rng = random.Random("walks")

    def draw() -> tuple[int, int, int]:
        length = round(rng.lognormvariate(math.log(MEDIAN), SIGMA))
        return rng.randrange(HOURS), rng.choice(STRIDES), min(max(1, length), LIMIT - 1)

    held_out = list(dict.fromkeys(draw() for _ in range(600)))[:384]
    excluded = set(held_out)
    train = [walk for walk in (draw() for _ in range(30_000)) if walk not in excluded]
    for name, walks in {"validation": held_out[:128], "test": held_out[128:], "train": train}.items():
        with replacing(folder / f"{name}.jsonl") as file:
            file.writelines(json_line(_row(*walk)) for walk in walks)
    words = ["Walk", "from", "by", "to", *(f"+{stride}" for stride in STRIDES), *(f"={hour}" for hour in range(HOURS))]
    for name, (width, layers) in SIZES.items():
        write_untrained(folder / name, words, width, layers)


def _row(start: int, stride: int, length: int) -> Row:
    hours = [f"={(start + stride * count) % HOURS}" for count in range(1, length + 1)]
    return {"prompt": f"Walk from ={start} by +{stride} to {hours[-1]}", "completion": " ".join(hours)}
