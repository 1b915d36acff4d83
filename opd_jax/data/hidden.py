"""Columns that must stay out of the student's prompt: the teacher's context, and an environment's hidden state."""

import dis
import inspect
from collections.abc import Callable
from typing import Any

from opd_jax import extensions
from opd_jax.data.conversations import JOINED_COLUMNS, SYSTEM_COLUMNS


def hidden_columns(teachers_column: str, environment: str = "") -> list[str]:
    """An environment's are those that `reset` names, and if it reads its `**row`, all but the system prompt."""
    hidden = {teachers_column.lower()} - {""}
    reset = getattr(extensions.load(environment).function, "reset", None) if environment not in ("", "none") else None
    for name, parameter in inspect.signature(reset).parameters.items() if reset else ():
        if parameter.kind is not parameter.VAR_KEYWORD:
            hidden |= JOINED_COLUMNS & {name.lower()}
        elif reset and _reads(inspect.unwrap(reset), name):
            hidden |= JOINED_COLUMNS - set(SYSTEM_COLUMNS)
    return sorted(hidden)


def _reads(function: Callable[..., Any], variable: str) -> bool:
    """Many a `**row` is only there to accept the columns that `reset` has no use for."""
    operands = (instruction.argval for instruction in dis.get_instructions(function))
    return any(variable in (each if isinstance(each, tuple) else [each]) for each in operands)
