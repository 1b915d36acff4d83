"""A pretrained student on real prompts: SmolLM2-135M-Instruct learns from the 360M model to answer IFEval's."""

import random
from pathlib import Path
from typing import Any

import opd_jax
from opd_jax.config import Source
from opd_jax.data.conversations import source_rows
from opd_jax.files import json_line, replacing

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
LIMIT, VALIDATION, TEST = 256, 16, 40


def scale_in(folder: Path) -> dict[str, Any]:
    prompts = folder / "ifeval"
    distil = {"student.model": STUDENT, "teacher.model": TEACHER, "dtype": "float32", "remat": False}
    distil |= {"data.path": prompts / "train.jsonl", "batch.prompts": 8, "batch.samples_per_prompt": 1}
    distil |= {"sampling.max_new_tokens": LIMIT, "lora.rank": 16, "optimizer.learning_rate": 1e-3}
    distil |= {"steps": 12, "checkpoint.every": 6, "logging.samples": 0}
    exam = {"data": prompts / "test.jsonl", "validation": prompts / "validation.jsonl"}
    exam |= {"dtype": "float32", "max_new_tokens": LIMIT, "temperature": 1}
    return {
        "seeds": 2,
        "tune": True,
        "rates": [1e-3, 3e-3],
        "runs": {"distil": opd_jax.load_config("distill", distil).model_dump(exclude_unset=True)},
        "exams": {
            "instructions": exam | {"task": "ifeval", "answers_of": "kl"},
            "kl": exam | {"task": "kl", "teacher": TEACHER},
            "ended": exam | {"task": "experiments.long_tail.walks:ended", "answers_of": "kl"},
        },
    }


def split_prompts(data: str, folder: Path) -> None:
    rows = [row.values for row in source_rows(Source(path=data))]
    random.Random("smollm").shuffle(rows)
    splits = {"test": rows[:TEST], "validation": rows[TEST : TEST + VALIDATION], "train": rows[TEST + VALIDATION :]}
    for name, chosen in splits.items():
        with replacing(folder / f"{name}.jsonl") as file:
            file.writelines(map(json_line, chosen))
