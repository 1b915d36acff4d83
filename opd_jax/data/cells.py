"""What a cell holds: text, or a list or object that was saved as text."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from opd_jax.data.rows import Row
from opd_jax.errors import UserError

# A whole string or a closing bracket, and then the gap that NumPy prints between items in place of a comma.
_ITEM_END = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[\]}])(\s+(?=["'\[{]))?""")
_ARRAY = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|\barray(?=\()|,\s*dtype=object""")


def text_of(value: Any, row: Row, name: str = "") -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:  # NaN is a blank cell
        raise UserError(f"{row.where}: expected text{name and f' in {name}'}, but found {value!r:.80}.")
    try:
        return str(value).encode().decode()
    except UnicodeError as error:
        raise UserError(f"{row.where} holds half of a surrogate pair, which is not text.") from error


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {}) or value != value


def parsed(value: Any) -> Any:
    """The list or object that text spells as JSON, or as pandas writes one. Anything else is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    literal = _ARRAY.sub(lambda match: match[1] or "", value.strip())
    literal = _ITEM_END.sub(lambda match: match[1] + ("," if match[2] else ""), literal)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("error")  # Python only warns of a backslash that it does not know
        return json.loads(json.dumps(ast.literal_eval(literal)))
    return value


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
