"""A tool's arguments, checked against its type hints."""

import inspect
import json
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError
from transformers.utils import get_json_schema

from opd_jax.data.messages import Tool
from opd_jax.rollouts.agents.parsing import strict_json

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as templates write them in XML
_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)


class Signature:
    def __init__(self, method: Callable[..., Any]):
        self.schema: Tool = get_json_schema(method)
        hints = typing.get_type_hints(method, include_extras=True)
        self._types: dict[str, TypeAdapter[Any]] = {
            name: TypeAdapter(hints[name] | None if parameter.default is None else hints[name])
            for name, parameter in inspect.signature(method).parameters.items()
            if name in hints
        }

    def decoded(self, arguments: dict[str, Any], all_text: bool) -> dict[str, Any]:
        """Text becomes the number, list or object that it spells, where the hint asks for that.

        With `all_text`, as in XML, the model had no other way to write one, so a hint need only allow it.
        """

        def decode(name: str, value: Any) -> Any:
            if isinstance(value, str) and (all_text or not self._fits(name, value)):
                with suppress(ValueError, RecursionError):
                    spelled = strict_json(_PYTHON_CONSTANTS.get(value.strip(), value))
                    if not isinstance(spelled, str) and (self._fits(name, spelled) or not self._fits(name, value)):
                        return spelled
            return value

        return {name: decode(name, value) for name, value in arguments.items()}

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """New objects of the hinted types. A missing or unknown argument is left for the call itself to refuse."""
        return {name: self._checked(name, value) for name, value in arguments.items()}

    def _checked(self, name: str, value: Any) -> Any:
        text = json.dumps(value, allow_nan=False)
        try:
            return self._types.get(name, _ANYTHING).validate_json(text, strict=True)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, (name, *each['loc'])))}: {each['msg']}" for each in error.errors()[:3])
            raise ValueError("; ".join(problems)) from None

    def _fits(self, name: str, value: Any) -> bool:
        try:
            self._checked(name, value)
        except Exception:  # a validator of the user's can raise anything
            return False
        return True
