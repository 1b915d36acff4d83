"""SFT, RL and distillation on the lookups of directory.py: python -m experiments.agents [WORKDIR].

A teacher is trained on solved conversations. Each seed's student is trained on them too, but only until it solves 20%
of the validation problems. Each method then has the same steps, sequences and search for a rate. The measure is the
share of test problems solved at temperature 1. The same command again carries on.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

import opd_jax
from experiments.agents.directory import write_world
from experiments.post.results import Arm, Result
from opd_jax.checkpoints.run import Run
from opd_jax.evaluation.evaluate import TaskRunner
from opd_jax.reports.plots import png

ENVIRONMENT, GRADER = "experiments.agents.directory:Directory", "experiments.agents.directory:correct"
SEEDS, STEPS, EVERY, START = range(3), 30, 10, 0.2
OPTIONS: dict[str, Any] = {"environment": ENVIRONMENT, "max_turns": 6, "max_new_tokens": 56, "dtype": "float32"}
COMMON = {"dtype": "float32", "batch.micro_tokens": 1024, "logging.samples": 1, "optimizer.schedule": "constant"}


class Comparison:
    def __init__(self, folder: Path):
        self.folder, self.world = folder, folder / "world"
        write_world(self.world)
        self.exams = {
            name: TaskRunner(GRADER, self.world / f"{name}.jsonl", "", OPTIONS) for name in ("validation", "test")
        }
        self.teacher = self.from_scratch("teacher", "teacher", {"steps": 400, "optimizer.schedule": "linear"}).path
        self.students = [self.weak_student(seed) for seed in SEEDS]

    def train(self, config: str, name: str, settings: dict[str, Any]) -> Run:
        data = {"data.path": self.world / "train.jsonl"}
        return opd_jax.train(opd_jax.load_config(config, COMMON | data | settings), self.folder / name)

    def from_scratch(self, size: str, name: str, settings: dict[str, Any]) -> Run:
        model = {"student.model": self.world / size, "student.random_init": True}
        return self.train("sft", name, model | {"batch.prompts": 32, "optimizer.learning_rate": 3e-3} | settings)

    def weak_student(self, seed: int) -> str:
        for steps in range(40, 2001, 20):
            model = f"{self.from_scratch('student', f'student-{seed}', {'seed': seed, 'steps': steps}).path}@{steps}"
            if self.score(model, "validation") >= START:
                return model
        raise RuntimeError("The student did not begin to solve the task.")

    def score(self, model: str | Path, exam: str) -> float:
        return round(self.exams[exam].kept(model, self.folder / "evaluations")["score"], 4)

    def arm(self, label: str, name: str, config: str, settings: dict[str, Any]) -> Arm:
        def run(seed: int, rate: float) -> Run:
            own = {"student.model": self.students[seed], "seed": 100 + seed, "optimizer.learning_rate": rate}
            lasting = {"steps": STEPS, "checkpoint.every": EVERY}
            return self.train(config, f"{name}/rate={rate:g},seed={seed}", settings | own | lasting)

        search = opd_jax.tune(lambda rate: self.score(run(0, rate).path, "validation"), 3e-3)
        arm = Arm(label, next(iter(search)), search, scores={"lookups": []})
        runs = [run(seed, arm.learning_rate) for seed in SEEDS]
        for step in range(0, STEPS + 1, EVERY):
            lines = [each.metrics()[step - 1] for each in runs]
            own = np.mean([line["total_flops_sample"] + line["total_flops_update"] for line in lines]) if step else 0
            teachers = np.mean([line["total_flops_score"] + line["total_flops_data"] for line in lines]) if step else 0
            costs = step, step * settings["batch.prompts"], own, own + teachers
            for values, cost in zip(arm.costs.values(), costs, strict=True):
                values.append(round(cost))
            models = [f"{each.path}@{step}" for each in runs] if step else self.students
            arm.scores["lookups"].append([self.score(model, "test") for model in models])
        return arm

    def result(self) -> Result:
        written = self.folder / "written.jsonl"
        opd_jax.sample_to_file(self.teacher, self.world / "train.jsonl", written, max_rows=64 * STEPS, **OPTIONS)
        acting = {"environment.name": ENVIRONMENT, "environment.max_turns": OPTIONS["max_turns"]}
        acting |= {
            "sampling.max_new_tokens": OPTIONS["max_new_tokens"],
            "batch.prompts": 16,
            "batch.samples_per_prompt": 4,
        }
        taught = acting | {"teacher.model": self.teacher}
        arms = [
            self.arm("SFT on the teacher's rollouts", "sft", "sft", {"data.path": written, "batch.prompts": 64}),
            self.arm("RL", "rl", "rl", acting | {"reward.name": GRADER}),
            self.arm("Distillation, exact", "exact", "distill", taught),
            self.arm("Distillation, sampled", "sampled", "distill", taught | {"loss.name": "sampled_reverse_kl"}),
            Arm("Teacher", scores={"lookups": [[self.score(self.teacher, "test")]]}),
        ]
        arms[-1].costs = {name: [0] for name in arms[-1].costs}
        return Result(arms, [("lookups", "steps"), ("lookups", "flops"), ("lookups", "all_flops")])


def main(workdir: str = "runs/agents") -> None:
    result = Comparison(Path(workdir).resolve()).result()
    result.write(Path(workdir, "lookups.jsonl"))
    Path(workdir, "lookups.png").write_bytes(png(result.figure()))
    print(result.table())


if __name__ == "__main__":
    main(*sys.argv[1:])
