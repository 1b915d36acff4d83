"""Distils one student with each way of sampling less, and plots what it learns against steps and against cost.

python -m experiments.long_tail [--workdir DIR] [--out DIR]
"""

import statistics
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import jax

import opd_jax
from experiments.benchmark.random_models import QWEN3_8B
from experiments.long_tail.walks import LIMIT, write_walks
from experiments.post.results import Result
from experiments.post.scales import Scale
from experiments.post.study import Study
from opd_jax import cli
from opd_jax.config import override
from opd_jax.files import location, write_json
from opd_jax.reports.plots import png

ARMS: dict[str, dict[str, Any]] = {
    "Plain": {},
    "Random cuts": {"sampling.random_cut": True},
    "Carrying over, lag 1": {"sampling.carry_over": 1},
    "Carrying over, lag 4": {"sampling.carry_over": 4},
    "int8 pages": {"sampling.cache_dtype": "int8"},
    "Cuts, lag 4 and int8": {"sampling.random_cut": True, "sampling.carry_over": 4, "sampling.cache_dtype": "int8"},
}
EXAMS = ["walks", "kl", "ended"]
PROMPTS = 8  # with 4 samples each, as one GPU of a pod has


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
    distil |= {"batch.prompts": PROMPTS, "sampling.max_new_tokens": LIMIT, "optimizer.learning_rate": 3e-4}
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
            "ended": exam | {"task": "experiments.long_tail.walks:ended"},
            "kl": exam | {"task": "kl", "teacher": teacher},
        },
    }


def hours_a_step(folder: Path, changes: dict[str, Any]) -> float:
    """What `opd plan` predicts for Qwen3-8B up to 16,384 tokens, with such lengths and as many rollouts on each GPU."""
    write_json(folder / "config.json", QWEN3_8B | {"max_position_embeddings": 32768})
    settings = {
        "student.model": folder,
        "teacher.model": folder,
        "batch.prompts": 8 * PROMPTS,
        "data.max_prompt_tokens": 200,
    }
    plan = opd_jax.plan(opd_jax.load_config("reasoning", settings | changes), "h100:8", lengths="5000,0.8")
    return 8 * sum(plan.seconds.values()) / 3600


def compare(study: Study) -> Result:
    arms = []
    for label, changes in ARMS.items():
        name = "-".join(f"{key.removeprefix('sampling.')}={value}" for key, value in changes.items()) or "plain"
        stage = study.train(name, study.config("distil"), changes, tune_on=["walks"])
        arm, hours = study.curve(label, stage, EXAMS), hours_a_step(study.folder / "priced", changes)
        arm.costs["hours"] = [round(steps * hours, 2) for steps in arm.costs["steps"]]
        arm.measures["Lag"] = [round(statistics.mean(line["lag"] for line in run.metrics()), 2) for run in stage.runs]
        arm.measures["H100 hours"] = arm.costs["hours"][-1:]
        arms.append(arm)
    teacher = study.reference("Teacher", [study.folder / "teacher"], EXAMS)
    return Result([*arms, teacher], [(exam, cost) for cost in ("steps", "hours") for exam in EXAMS])


def run(arguments: Namespace) -> None:
    folder = location(arguments.workdir).resolve()
    out = location(arguments.out) if arguments.out else folder / "results"
    study = Study(Scale.read(override(scale_in(folder), arguments.overrides)), folder)
    write_walks(folder / "walks")
    for name, config in study.scale.pretraining.items():
        opd_jax.train(config, folder / name)
    result = compare(study)
    result.hardware = f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}"
    result.write(out / "walks.jsonl")
    (out / "walks.png").write_bytes(png(result.figure()))
    print(f"\n{result.table()}\n\nThe figure is {out / 'walks.png'}")


def main(argv: list[str] | None = None) -> int:
    parser = ArgumentParser(prog="python -m experiments.long_tail", description=__doc__, allow_abbrev=False)
    parser.add_argument("--workdir", default="runs/long_tail", metavar="DIR")
    parser.add_argument("--out", metavar="DIR", help="for the results and the figure; default: results/ in the workdir")
    parser.epilog = "--config.KEY=VALUE overrides a setting of `scale_in`, such as --config.seeds=2."
    parser.set_defaults(run=run, config="")
    return cli.execute(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
