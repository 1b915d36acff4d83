"""Graders give task rewards in training and verdicts in evaluation. To add one, name it in GRADERS."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from opd_jax import extensions
from opd_jax.data.conversations import answers_of
from opd_jax.data.rows import Row
from opd_jax.errors import UserError
from opd_jax.evaluation import ifeval
from opd_jax.evaluation.answers import contains_answer, exact_match
from opd_jax.evaluation.maths import grade_maths
from opd_jax.fingerprints import checksum
from opd_jax.parallel.signals import interruptible

Verdict = dict[str, Any]  # has at least "correct": a bool, or a score


class Reply(NamedTuple):
    """None is not known, as for a response that was written elsewhere."""

    text: str
    finished: bool | None = None
    length: int | None = None  # in tokens
    reward: float | None = None  # its environment's own


class Grader(NamedTuple):
    name: str
    reference: Callable[[Row, str], Any]  # what to grade against, from a row and the name of its answer column
    grade: Callable[[Sequence[Reply], Sequence[Any]], list[Verdict]]
    code: str = ""  # a fingerprint, if it is the user's

    @property
    def version(self) -> str:
        """Changes with the code that grades, also if that is ours."""
        return self.code or _OUR_CODE


_OUR_MODULES = ("graders", "answers", "maths", "equality", "statements", "quantities", "units", "ifeval")
_OUR_FILES = [Path(__file__).with_name(f"{name}.py") for name in _OUR_MODULES]
_OUR_CODE = checksum([version("math-verify"), *(file.read_bytes() for file in _OUR_FILES)])


def _maths(replies: Sequence[Reply], references: Sequence[list[str]]) -> list[Verdict]:
    repeated = [reply.text for reply, answers in zip(replies, references, strict=True) for _ in answers]
    verdicts = iter(grade_maths(repeated, [answer for answers in references for answer in answers]))
    return [{"correct": sum(next(verdicts) for _ in answers) > 0} for answers in references]


def _each(check: Callable[[str, Any], Any], replies: Sequence[Reply], references: Sequence[Any]) -> list[Verdict]:
    return [{"correct": check(reply.text, reference)} for reply, reference in zip(replies, references, strict=True)]


def _instructions(row: Row, column: str) -> tuple[Any, Any]:
    ids, arguments = row.values.get("instruction_id_list"), row.values.get("kwargs")
    if not ids or not isinstance(ids, list) or not isinstance(arguments, list):
        raise UserError(f"{row.where} lacks the lists instruction_id_list and kwargs, which IFEval needs.")
    try:
        ifeval.check_instructions(ids, arguments)
    except UserError as error:
        raise UserError(f"{row.where}: {error}") from error
    return ids, arguments


def _ifeval(replies: Sequence[Reply], references: Sequence[tuple[Any, Any]]) -> list[Verdict]:
    verdicts = (ifeval.follows(reply.text, *reference) for reply, reference in zip(replies, references, strict=True))
    return [{"correct": all(strict), "strict": strict, "loose": loose} for strict, loose in verdicts]


def _environments(replies: Sequence[Reply], references: Sequence[None]) -> list[Verdict]:
    if any(reply.reward is None for reply in replies):
        raise UserError("The reward or task `environment` needs an environment that has get_reward().")
    return [{"correct": reply.reward} for reply in replies]


GRADERS = {
    "math": Grader("math", answers_of, _maths),
    "exact_match": Grader("exact_match", answers_of, functools.partial(_each, exact_match)),
    "contains": Grader("contains", answers_of, functools.partial(_each, contains_answer)),
    "ifeval": Grader("ifeval", _instructions, _ifeval),
    "environment": Grader("environment", lambda row, column: None, _environments),
}


def find_grader(name: str) -> Grader:
    """A built-in grader, or the user's `function(response, row)` as module:function or FILE.py:function."""
    if name in GRADERS:
        return GRADERS[name]
    if ":" not in name:
        raise UserError(f"There is no reward {name}. Choose {', '.join(GRADERS)}, or your own as FILE.py:NAME.")
    reward = extensions.load(name)

    def grade(replies: Sequence[Reply], rows: Sequence[Row]) -> list[Verdict]:
        return [_users_verdict(reward, reply, row) for reply, row in zip(replies, rows, strict=True)]

    return Grader(name, lambda row, column: row, grade, reward.fingerprint)


def _users_verdict(reward: extensions.Extension, reply: Reply, row: Row) -> Verdict:
    """The function may also name `finished` and `length` as parameters, and may return named parts to be summed."""
    asked = {key: getattr(reply, key) for key in ("finished", "length") if key in list(reward.parameters)[2:]}
    with extensions.reporting(f"{reward.name} failed on {row.where}"):
        if None in asked.values():
            raise UserError(f"it asks for {' and '.join(asked)}, which the response's row does not give.")
        with interruptible():
            result = reward.function(reply.text, row.values, **asked)
        parts = result if isinstance(result, Mapping) else {"": result}
        if not parts or not all(isinstance(part, SupportsFloat) and math.isfinite(part) for part in parts.values()):
            raise UserError(f"it should return a finite number or a dict of them, not {result!r:.100}.")
    if isinstance(result, Mapping):
        parts = {str(key): float(part) for key, part in result.items()}
        return {"correct": sum(parts.values()), "parts": parts}
    return {"correct": bool(result) if isinstance(result, bool | np.bool_) else float(result)}
