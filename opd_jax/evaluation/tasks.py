"""A task is a set of problems and a way to score answers to them."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opd_jax.config import Generation, Inference, Source
from opd_jax.data.conversations import read_prompts
from opd_jax.errors import UserError
from opd_jax.evaluation.graders import Verdict, find_grader
from opd_jax.evaluation.statistics import mean_interval, pass_at_k
from opd_jax.fingerprints import checksum

MATHS_SUFFIX = "\n\nWork through it step by step, and give the final answer in \\boxed{}."


class Recipe(NamedTuple):
    grader: str
    hub_id: str = ""
    subset: str = ""
    split: str = ""
    prompt_suffix: str = ""


TASKS = {
    "aime24": Recipe("math", "HuggingFaceH4/aime_2024", prompt_suffix=MATHS_SUFFIX),
    "aime25": Recipe("math", "math-ai/aime25", prompt_suffix=MATHS_SUFFIX),
    "math500": Recipe("math", "HuggingFaceH4/MATH-500", prompt_suffix=MATHS_SUFFIX),
    "gsm8k": Recipe("math", "openai/gsm8k", "main", "test", MATHS_SUFFIX),
    "ifeval": Recipe("ifeval", "google/IFEval"),
    "qa": Recipe("contains"),
    "kl": Recipe(""),  # the teacher scores it
}


class Task:
    def __init__(self, name: str, data: str, settings: Generation):
        if name not in TASKS and ":" not in name:
            raise UserError(f"There is no task {name}. Choose {', '.join(TASKS)}, or your own as module:function.")
        recipe = TASKS.get(name, Recipe(name))
        if not data and not recipe.hub_id:
            key = f"eval.data.{name.rpartition(':')[2]}"
            raise UserError(f"The task {name} has no data of its own. Give --data, or in training {key}.")
        defaults = {"subset": recipe.subset, "split": recipe.split} if not data else {}
        if not (isinstance(settings, Inference) and "prompt_suffix" in settings.model_fields_set):  # even as ""
            defaults["prompt_suffix"] = recipe.prompt_suffix
        chosen = {key: getattr(settings, key) or value for key, value in defaults.items()}
        self.name, self.data = name, data or recipe.hub_id
        self.settings = settings.model_copy(update=chosen)
        self.problems = read_prompts(self.settings.part(Source, path=self.data))
        self.grader = find_grader(recipe.grader) if recipe.grader else None
        self.references = (
            [self.grader.reference(row, settings.answer_column) for _, row in self.problems] if self.grader else []
        )

    def label(self, *context: object) -> str:
        """Equal for evaluations that can be compared: same problems, settings and `context`."""
        settings = self.settings.model_dump(include={"samples", "seed", "temperature", "top_p", "max_new_tokens"})
        problems = checksum((messages, row.values) for messages, row in self.problems)
        digest = hashlib.sha256(repr((self.name, problems, self.settings.answer_column, settings, context)).encode())
        return f"{self.name.rpartition(':')[2]}-{digest.hexdigest()[:8]}"

    def grade(self, responses: Sequence[str]) -> list[Verdict]:
        """`responses` holds the same number for each problem, one problem after another."""
        assert self.grader
        samples = len(responses) // len(self.problems)
        return self.grader.grade(responses, [reference for reference in self.references for _ in range(samples)])

    def result(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Adds the problems to the graded responses, and the summary in front."""
        samples = len(rows) // len(self.problems)

        def by_problem(key: str) -> np.ndarray:
            return np.array([row[key] for row in rows], float).reshape(-1, samples)

        result: dict[str, Any] = {
            "task": self.name,
            "data": self.data,
            "problems": len(self.problems),
            "samples": samples,
        }
        if self.grader:
            scores = by_problem("correct")
            bounded = bool(((scores >= 0) & (scores <= 1)).all())
            result |= {"accuracy": float(scores.mean()), "interval": mean_interval(scores.mean(1), bounded)}
            if np.isin(scores, (0, 1)).all():
                result["pass_at_k"] = pass_at_k(scores)
        else:
            lengths = by_problem("length").sum(1)
            sums = (by_problem("reverse_kl") * by_problem("length")).sum(1)
            mean = float(sums.sum() / lengths.sum())
            # A mean per token is a ratio of sums; this is its linearisation, problem by problem.
            linearised = mean + (sums - mean * lengths) / lengths.mean()
            interval = mean_interval(linearised, bounded=False)
            result |= {"reverse_kl": mean, "interval": interval and [max(0.0, interval[0]), interval[1]]}
        for kind in {"strict", "loose"} & rows[0].keys():
            result[f"prompt_{kind}"] = float(np.mean([all(row[kind]) for row in rows]))
            result[f"instruction_{kind}"] = float(np.mean([verdict for row in rows for verdict in row[kind]]))
        if "length" in rows[0]:
            result["mean_length"] = float(by_problem("length").mean())
            result["truncated_share"] = 1 - float(by_problem("finished").mean())
        asked = [
            {"problem": index, "prompt": problem.messages[-1]["content"]} for index, problem in enumerate(self.problems)
        ]
        return result | {"rows": [asked[index // samples] | row for index, row in enumerate(rows)]}


def headline(result: dict[str, Any]) -> str:
    name, shown = ("accuracy", "{:.1%}".format) if "accuracy" in result else ("reverse_kl", "{:.3f}".format)
    parts = [f"{result['task']}: {name} {shown(result[name])}"]
    if result["interval"]:
        parts[0] += " (95% interval {} to {})".format(*map(shown, result["interval"]))
    parts.append(f"{result['problems']} problems x {result['samples']}")
    if result["samples"] > 1 and "pass_at_k" in result:
        parts.append(f"pass@{result['samples']} {result['pass_at_k'][str(result['samples'])]:.1%}")
    parts += [
        f"{key} {result[key]:.1%}"
        for key in ("prompt_loose", "instruction_strict", "instruction_loose")
        if key in result
    ]
    if "mean_length" in result:
        parts.append(f"mean length {result['mean_length']:.0f}, truncated {result['truncated_share']:.0%}")
    return ", ".join(parts)
