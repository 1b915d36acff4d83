"""Distils one student with each way of sampling less, and plots what it learns against steps and against cost.

python -m experiments.long_tail walks|smollm [--workdir DIR] [--out DIR]
"""

import statistics
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import jax

import opd_jax
from experiments.benchmark.random_models import QWEN3_8B
from experiments.long_tail import smollm, walks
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


def hours_a_step(folder: Path, changes: dict[str, Any]) -> float:
    """What `opd plan` predicts for Qwen3-8B up to 16,384 tokens, with a long tail and 32 rollouts on each GPU."""
    write_json(folder / "config.json", QWEN3_8B | {"max_position_embeddings": 32768})
    settings = {
        "student.model": folder,
        "teacher.model": folder,
        "batch.prompts": 64,
        "data.max_prompt_tokens": 200,
    }
    plan = opd_jax.plan(opd_jax.load_config("reasoning", settings | changes), "h100:8", lengths="5000,0.8")
    return 8 * sum(plan.seconds.values()) / 3600


def compare(study: Study, tune_on: str) -> Result:
    arms, exams = [], list(study.scale.exams)
    for label, changes in ARMS.items():
        name = "-".join(f"{key.removeprefix('sampling.')}={value}" for key, value in changes.items()) or "plain"
        stage = study.train(name, study.config("distil"), changes, tune_on=[tune_on])
        arm, hours = study.curve(label, stage, exams), hours_a_step(study.folder / "priced", changes)
        arm.costs["hours"] = [round(steps * hours, 2) for steps in arm.costs["steps"]]
        arm.measures["Lag"] = [round(statistics.mean(line["lag"] for line in run.metrics()), 2) for run in stage.runs]
        arm.measures["H100 hours"] = arm.costs["hours"][-1:]
        arms.append(arm)
    teacher = study.reference("Teacher", [study.config("distil").teacher.model], exams)
    return Result([*arms, teacher], [(exam, cost) for cost in ("steps", "hours") for exam in exams])


def run(arguments: Namespace) -> None:
    folder = location(arguments.workdir or f"runs/long_tail/{arguments.task}").resolve()
    out = location(arguments.out) if arguments.out else folder / "results"
    if arguments.task == "walks":
        walks.write_walks(folder / "walks")
        scale, tune_on = walks.scale_in(folder), "walks"
    else:
        smollm.split_prompts(arguments.data, folder / "ifeval")
        scale, tune_on = smollm.scale_in(folder), "kl"  # its few test prompts cannot tell rates apart by their score
    study = Study(Scale.read(override(scale, arguments.overrides)), folder)
    for name, config in study.scale.pretraining.items():
        opd_jax.train(config, folder / name)
    result = compare(study, tune_on)
    result.hardware = f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}"
    result.write(out / f"{arguments.task}.jsonl")
    figure = out / f"{arguments.task}.png"
    figure.write_bytes(png(result.figure()))
    print(f"\n{result.table()}\n\nThe figure is {figure}")


def main(argv: list[str] | None = None) -> int:
    parser = ArgumentParser(prog="python -m experiments.long_tail", description=__doc__, allow_abbrev=False)
    parser.add_argument("task", choices=["walks", "smollm"])
    parser.add_argument("--data", default="google/IFEval", help="for smollm: IFEval's prompts, or a local copy of them")
    parser.add_argument("--workdir", metavar="DIR", help="default: runs/long_tail/TASK")
    parser.add_argument("--out", metavar="DIR", help="for the results and the figure; default: results/ in the workdir")
    parser.epilog = "--config.KEY=VALUE overrides a setting of the task's `scale_in`, such as --config.seeds=2."
    parser.set_defaults(run=run, config="")
    return cli.execute(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
