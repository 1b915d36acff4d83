"""A task is a set of problems and a way to score answers to them."""

import hashlib
import re
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from opd_jax.checkpoints.scores import measure_of, name_of
from opd_jax.checkpoints.usage import Usage, as_trained, check_environment
from opd_jax.config import Generation, Sampling, Source, TasksInTraining
from opd_jax.data.conversations import read_prompts
from opd_jax.data.hidden import hidden_columns
from opd_jax.errors import UserError
from opd_jax.evaluation.graders import Reply, find_grader
from opd_jax.evaluation.statistics import mean_interval, mean_per_token, pass_at_k
from opd_jax.fingerprints import checksum

MATHS_SUFFIX = "\n\nWork through it step by step, and give the final answer in \\boxed{}."
COUNTS = ("turns", "tool_calls", "tool_errors")  # of a rollout in an environment
THINKING_TOKENS = 32768
TRUNCATED_SHARE = 0.05  # above it, a score is only a lower bound


class Recipe(NamedTuple):
    grader: str
    hub_id: str = ""
    subset: str = ""
    split: str = ""
    prompt_suffix: str = ""
    new_tokens: int = 0  # the least limit, unless the user sets one


TASKS = {
    "aime24": Recipe("math", "HuggingFaceH4/aime_2024", prompt_suffix=MATHS_SUFFIX, new_tokens=THINKING_TOKENS),
    "aime25": Recipe("math", "math-ai/aime25", prompt_suffix=MATHS_SUFFIX, new_tokens=THINKING_TOKENS),
    "math500": Recipe("math", "HuggingFaceH4/MATH-500", prompt_suffix=MATHS_SUFFIX, new_tokens=THINKING_TOKENS),
    "gsm8k": Recipe("math", "openai/gsm8k", "main", "test", MATHS_SUFFIX),
    "ifeval": Recipe("ifeval", "google/IFEval"),
    "qa": Recipe("contains"),
    "math": Recipe("math"),
    "exact_match": Recipe("exact_match"),
    "environment": Recipe("environment"),
    "kl": Recipe(""),  # the teacher scores it
}


def check_task(name: str, data: str, data_key: str = "") -> None:
    """`data_key` is the setting that gives the data in training."""
    if name not in (*TASKS, "loss") and ":" not in name:
        raise UserError(f"There is no task {name}. Choose {', '.join(TASKS)}, loss, or your own as FILE.py:NAME.")
    if not data and not (name in TASKS and TASKS[name].hub_id):
        key = data_key or f"eval.data.{name.rpartition(':')[2]}"
        raise UserError(f"The task {name} has no data of its own. Give --data, or in training {key}.")


def check_named(settings: TasksInTraining) -> None:
    for label, evaluation in settings.named.items():
        key = f"eval.named.{label}"
        if not re.fullmatch(r"[\w-]{1,64}", label):
            raise UserError(f"{key}: a label may hold only letters, digits, - and _, and at most 64 of them.")
        if label in (task.rpartition(":")[2] for task in settings.task_names):
            raise UserError(f"{key} has the name of one of eval.tasks. Choose another label.")
        if not evaluation.task:
            raise UserError(f"{key} has no task. Name it with --config.{key}.task=TASK.")
        check_task(evaluation.task, evaluation.data, f"{key}.data")


class Task:
    def __init__(self, name: str, data: str, settings: Generation, usage: Usage | None = None):
        """What `settings` leave unset is taken from the model's `usage`, and then from the task's recipe."""
        check_task(name, data)
        recipe = TASKS.get(name, Recipe(name))
        self.name, self.data = name, data or recipe.hub_id
        check_environment(settings, usage or {})
        self.limit_was_given = "max_new_tokens" in settings.model_fields_set
        settings = as_trained(settings, usage or {}, name, recipe.new_tokens)
        defaults = {"subset": recipe.subset, "split": recipe.split} if not data else {}
        if "prompt_suffix" not in settings.model_fields_set:  # even as ""
            defaults["prompt_suffix"] = recipe.prompt_suffix
        chosen = {key: getattr(settings, key) or value for key, value in defaults.items()}
        self.settings = settings.model_copy(update=chosen)
        hidden = hidden_columns((usage or {}).get("teachers_column", ""), settings.environment)
        self.problems = read_prompts(self.settings.part(Source, path=self.data), hidden)
        self.grader = find_grader(recipe.grader) if recipe.grader else None
        self.references = (
            [self.grader.reference(row, settings.answer_column) for _, row in self.problems] if self.grader else []
        )

    def label(self, sampling: Sampling, *context: object) -> str:
        """Equal for evaluations that can be compared: same problems, grader, settings and `context`."""
        settings = sampling.model_dump(include={"temperature", "top_p", "max_new_tokens", "cache_dtype"})
        settings |= self.settings.model_dump(include={"samples", "seed", "answer_column"})
        problems = checksum((messages, row.values) for messages, row in self.problems)
        return label_of(self.name, problems, self.grader and self.grader.version, settings, context)

    def result(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Grades the responses, the same number for each problem in turn, and puts a summary in front."""
        samples = len(rows) // len(self.problems)
        if self.grader:
            replies = [
                Reply(row["response"], row.get("finished"), row.get("length"), row.get("reward")) for row in rows
            ]
            verdicts = self.grader.grade(replies, [reference for reference in self.references for _ in range(samples)])
            rows = [row | verdict for row, verdict in zip(rows, verdicts, strict=True)]

        def by_problem(key: str) -> np.ndarray:
            return np.array([row[key] for row in rows], float).reshape(-1, samples)

        result = {"task": self.name, "data": self.data, "problems": len(self.problems), "samples": samples}
        result["data_checksum"] = checksum(row.values for _, row in self.problems)
        if self.grader:
            result |= self._scores(by_problem("correct"), rows)
        else:
            scored = by_problem("length")
            if "aligned_share" in rows[0]:
                scored = scored * by_problem("aligned_share")
                result["aligned_share"] = float(scored.sum() / by_problem("length").sum())
            if not scored.any():
                raise UserError("No token of the student's answers is aligned with the teacher's, so there is no KL.")
            sums = np.where(scored > 0, by_problem("reverse_kl") * scored, 0).sum(1)
            result["reverse_kl"], result["interval"] = mean_per_token(sums, scored.sum(1))
        if all("length" in row for row in rows):
            result["mean_length"] = float(by_problem("length").mean())
        result |= {key: float(by_problem(key).mean()) for key in COUNTS if key in rows[0]}
        if all("finished" in row for row in rows):
            truncated = 1 - float(by_problem("finished").mean())
            result["truncated_share"] = truncated
            result["lower_bound"] = "accuracy" in result and truncated > TRUNCATED_SHARE
        asked = [
            {"problem": index, "prompt": problem.messages[-1]["content"]} for index, problem in enumerate(self.problems)
        ]
        return result | {"rows": [asked[index // samples] | row for index, row in enumerate(rows)]}

    def _scores(self, scores: Float[np.ndarray, "problems samples"], rows: list[dict[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {} if self.name in TASKS.keys() - {"environment"} else {"score": float(scores.mean())}
        if all(isinstance(row["correct"], bool) for row in rows):
            result["accuracy"] = float(scores.mean())
        result["interval"] = mean_interval(scores.mean(1), bounded=bool(((scores >= 0) & (scores <= 1)).all()))
        if np.isin(scores, (0, 1)).all():
            result["pass_at_k"] = pass_at_k(scores)
        if names := dict.fromkeys(name for row in rows for name in row.get("parts", ())):
            parts = [row.get("parts", {}) for row in rows]
            result["parts"] = {name: float(np.mean([each[name] for each in parts if name in each])) for name in names}
        for kind in {"strict", "loose"} & rows[0].keys():
            result[f"prompt_{kind}"] = float(np.mean([all(row[kind]) for row in rows]))
            result[f"instruction_{kind}"] = float(np.mean([verdict for row in rows for verdict in row[kind]]))
        return result


def label_of(name: str, *identity: object) -> str:
    return f"{name.rpartition(':')[2]}-{hashlib.sha256(repr((name, identity)).encode()).hexdigest()[:8]}"


def headline(result: dict[str, Any]) -> str:
    name = measure_of(result)
    shown = "{:.1%}".format if name == "accuracy" else "{:.3f}".format
    parts = [f"{name_of(result)}: {name} {'at least ' * result.get('lower_bound', False)}{shown(result[name])}"]
    if result["interval"]:
        parts[0] += " (95% interval {} to {})".format(*map(shown, result["interval"]))
    parts.append(f"{result['problems']} problems x {result['samples']}")
    if result["samples"] > 1 and "pass_at_k" in result:
        parts.append(f"pass@{result['samples']} {result['pass_at_k'][str(result['samples'])]:.1%}")
    parts += [f"{key} {value:.3f}" for key, value in result.get("parts", {}).items()]
    parts += [
        f"{key} {result[key]:.1%}"
        for key in ("prompt_loose", "instruction_strict", "instruction_loose", "aligned_share")
        if key in result
    ]
    parts += [f"{key} {result[key]:.2f}" for key in COUNTS if key in result]
    if "mean_length" in result:
        parts.append(f"mean length {result['mean_length']:.0f}")
    if "truncated_share" in result:
        parts.append(f"truncated {result['truncated_share']:.0%}")
    if result.get("lower_bound"):
        parts.append("so the score is a lower bound: raise max_new_tokens")
    return ", ".join(parts)
