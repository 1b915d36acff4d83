"""The user's environment class: `reset(**row)`, perhaps `get_reward()`, and every other public method a tool."""

import copy
import inspect
import math
from collections.abc import Callable
from concurrent.futures import Future
from types import MethodType
from typing import Any, SupportsFloat

from transformers.utils import get_json_schema

from opd_jax import extensions
from opd_jax.config import EnvironmentChoice
from opd_jax.data.messages import Tool
from opd_jax.data.rows import Row
from opd_jax.errors import UserError
from opd_jax.rollouts.agents.threads import Worker, awaited


class Environment:
    def __init__(self, settings: EnvironmentChoice):
        self.settings, code = settings, extensions.load(settings.name)
        self.make, self.fingerprint = code.function, code.fingerprint
        methods = dict(inspect.getmembers(self.make, inspect.isfunction)) if inspect.isclass(self.make) else {}
        if not methods.pop("reset", None):
            raise UserError(f"The environment {settings.name} should be a class with a method reset(**row).")
        self.has_reward = bool(methods.pop("get_reward", None))
        self.tools = {name: self._schema(name, method) for name, method in methods.items() if not name.startswith("_")}

    def _schema(self, name: str, method: Callable[..., Any]) -> Tool:
        static = isinstance(inspect.getattr_static(self.make, name), staticmethod)
        with extensions.reporting(f"Cannot describe the tool {name}. Give it type hints and a docstring with Args:"):
            return get_json_schema(method if static else MethodType(method, self.make))


class Instance:
    """One rollout's environment. All its plain methods run on one thread, as a database connection may require."""

    def __init__(self, environment: Environment, row: Row):
        self.environment, self.row, self._worker = environment, row, Worker()
        self._object: Any = None

    def reset(self) -> Future[str]:
        """The text to add to the last message."""

        def reset() -> str:
            with extensions.reporting(f"Resetting {self.environment.settings.name} failed on {self.row.where}"):
                self._object = self.environment.make()
                method = extensions.Extension("reset", self._object.reset)
                columns = {key: value for key, value in self.row.values.items() if method.takes(key)}
                text = awaited(method.function(**copy.deepcopy(columns)))  # a row's rollouts must not share its lists
                if not isinstance(text, str | None):
                    raise UserError(f"reset should return text or None, not {text!r:.80}.")
                return text or ""

        return self._worker.submit(reset)

    def use(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The tool's result as text, and whether it failed. Whatever goes wrong is told to the model."""
        if name not in self.environment.tools:
            return error_text(f"There is no tool {name}. The tools are: {', '.join(self.environment.tools)}."), True
        limit = self.environment.settings.timeout
        result = self._worker.submit(
            lambda: str(awaited(getattr(self._object, name)(**copy.deepcopy(arguments)), limit))
        )
        try:
            failure = result.exception(limit)
        except TimeoutError:  # a thread cannot be stopped, so it is left behind
            self._worker.close()
            self._worker, failure = Worker(), TimeoutError()
        if failure is None:
            return result.result(), False
        if isinstance(failure, TimeoutError) and not failure.args:
            return error_text(f"{name} took over {limit:g} s."), True
        return error_text(f"{type(failure).__name__}: {failure}"), True

    def reward(self) -> Future[float | None]:
        def reward() -> float | None:
            if not self.environment.has_reward:
                return None
            with extensions.reporting(f"get_reward of {self.environment.settings.name} failed on {self.row.where}"):
                value = awaited(self._object.get_reward())
                if not isinstance(value, SupportsFloat) or not math.isfinite(value):
                    raise UserError(f"it should return a finite number, not {value!r:.80}.")
                return float(value)

        return self._worker.submit(reward)

    def close(self) -> None:
        self._worker.close()


def error_text(message: str) -> str:
    return str({"error": message})
