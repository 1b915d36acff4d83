"""Graders give task rewards in training and verdicts in evaluation. To add one, name it in GRADERS."""

import functools
import importlib
import math
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opd_jax.data.conversations import text_of
from opd_jax.data.rows import Row
from opd_jax.errors import UserError
from opd_jax.evaluation import ifeval
from opd_jax.evaluation.answers import contains_answer, exact_match
from opd_jax.evaluation.maths import grade_maths

ANSWER_COLUMNS = ("final_answer", "answer", "answers", "ground_truth")
Verdict = dict[str, Any]  # has at least "correct": a bool, or a score


class Grader(NamedTuple):
    name: str
    reference: Callable[[Row, str], Any]  # what to grade against, from a row and the name of its answer column
    grade: Callable[[Sequence[str], Sequence[Any]], list[Verdict]]


def _answers(row: Row, column: str) -> list[str]:
    value = row.require(*([column] if column else ANSWER_COLUMNS), setting="answer_column (or --answer-column)")
    values = value if isinstance(value, list) else [value]
    answers = [str(item) if isinstance(item, bool) else text_of(item, row) for item in values]
    answers = [answer.rpartition("#### ")[2] for answer in answers]  # GSM8K's answer ends its solution
    if not answers or not all(answer.strip() for answer in answers):
        raise UserError(f"{row.where} has an empty answer.")
    return answers


def _maths(responses: Sequence[str], references: Sequence[list[str]]) -> list[Verdict]:
    repeated = [response for response, answers in zip(responses, references, strict=True) for _ in answers]
    verdicts = iter(grade_maths(repeated, [answer for answers in references for answer in answers]))
    return [{"correct": sum(next(verdicts) for _ in answers) > 0} for answers in references]


def _each(check: Callable[[str, Any], Any], responses: Sequence[str], references: Sequence[Any]) -> list[Verdict]:
    return [{"correct": check(*pair)} for pair in zip(responses, references, strict=True)]


def _instructions(row: Row, column: str) -> tuple[Any, Any]:
    ids, arguments = row.values.get("instruction_id_list"), row.values.get("kwargs")
    if not ids or not isinstance(ids, list) or not isinstance(arguments, list):
        raise UserError(f"{row.where} lacks the lists instruction_id_list and kwargs, which IFEval needs.")
    try:
        ifeval.check_instructions(ids, arguments)
    except UserError as error:
        raise UserError(f"{row.where}: {error}") from error
    return ids, arguments


def _ifeval(responses: Sequence[str], references: Sequence[tuple[Any, Any]]) -> list[Verdict]:
    verdicts = (ifeval.follows(response, *reference) for response, reference in zip(responses, references, strict=True))
    return [{"correct": all(strict), "strict": strict, "loose": loose} for strict, loose in verdicts]


GRADERS = {
    "math": Grader("math", _answers, _maths),
    "exact_match": Grader("exact_match", _answers, functools.partial(_each, exact_match)),
    "contains": Grader("contains", _answers, functools.partial(_each, contains_answer)),
    "ifeval": Grader("ifeval", _instructions, _ifeval),
}


def find_grader(name: str) -> Grader:
    """A built-in grader, or the user's `function(response, row)` as module:function or FILE.py:function."""
    if name in GRADERS:
        return GRADERS[name]
    if ":" not in name:
        raise UserError(f"There is no reward {name}. Choose {', '.join(GRADERS)}, or your own as module:function.")
    function = _import_function(name)

    def check(response: str, row: Row) -> bool | float:
        try:
            score = function(response, row.values)
            if not math.isfinite(score):
                raise ValueError(f"it returned {score}")
        except Exception as error:
            raise UserError(f"{name} should return a finite number, but on {row.where}: {error!r}") from error
        return score if isinstance(score, bool) else float(score)

    return Grader(name, lambda row, column: row, functools.partial(_each, check))


def _import_function(name: str) -> Callable[[str, dict[str, Any]], Any]:
    module, _, function = name.rpartition(":")
    if str(Path.cwd()) not in sys.path:  # as under `python -m`
        sys.path.append(str(Path.cwd()))
    try:
        return (runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module)))[function]
    except Exception as error:
        raise UserError(f"Cannot load {name}: {error!r}") from error
