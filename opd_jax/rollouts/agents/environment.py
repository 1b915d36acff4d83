"""The user's environment class: `reset(**row)`, perhaps `get_reward()`, and every other public method a tool."""

import copy
import inspect
import math
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from types import MethodType
from typing import Any, SupportsFloat, TypeVar

from opd_jax import extensions
from opd_jax.config import EnvironmentChoice
from opd_jax.data.rows import Row
from opd_jax.errors import UserError
from opd_jax.rollouts.agents.signature import Signature
from opd_jax.rollouts.agents.threads import Worker

Result = TypeVar("Result")

PATIENCE = 5  # timeouts: for reset, for get_reward, and for a method that has timed out to give its thread back
_WRONG_LOOP = re.compile(r"RuntimeError: .*(different (event )?loop|loop is closed|should be used inside a task)")


class Environment:
    def __init__(self, settings: EnvironmentChoice):
        self.settings, code = settings, extensions.load(settings.name)
        self.make, self.fingerprint = code.function, code.fingerprint
        methods = dict(inspect.getmembers(self.make, inspect.isfunction)) if inspect.isclass(self.make) else {}
        if not methods.pop("reset", None):
            raise UserError(f"The environment {settings.name} should be a class with a method reset(**row).")
        self.has_reward = bool(methods.pop("get_reward", None))
        self.tools = {name: self._tool(name, method) for name, method in methods.items() if not name.startswith("_")}

    def _tool(self, name: str, method: Callable[..., Any]) -> Signature:
        static = isinstance(inspect.getattr_static(self.make, name), staticmethod)
        with extensions.reporting(f"Cannot describe the tool {name}. Give it type hints and a docstring with Args:"):
            return Signature(method if static else MethodType(method, self.make))


class TimedOut(Exception):
    pass


class Instance:
    """One rollout's environment. Its methods run one at a time, on one thread and event loop that are its alone."""

    def __init__(self, environment: Environment, row: Row):
        self.environment, self.row, self.worker = environment, row, Worker()
        self.timeout = environment.settings.timeout
        self.timed_out: list[bool] = []  # for each call that reached a tool
        self._object: Any = None
        self._late: list[Future[Any]] = []  # the last job that timed out
        self._given_up_at = 0.0
        self.wrong_loop = ""  # the error of a tool that used another event loop's lock or client

    def reset(self) -> str:
        """The text to add to the last message."""
        failed = f"Resetting {self.environment.settings.name} failed on {self.row.where}"

        def reset() -> str:
            with extensions.reporting(failed):
                self._object = self.environment.make()
                method = extensions.Extension("reset", self._object.reset)
                columns = {key: value for key, value in self.row.values.items() if method.takes(key)}
                text = self.worker.awaited(method.function(**copy.deepcopy(columns)))  # a row's rollouts share nothing
                if not isinstance(text, str | None):
                    raise UserError(f"reset should return text or None, not {text!r:.80}.")
                return text or ""

        try:
            return self._within(PATIENCE * self.timeout, reset)
        except TimedOut:
            raise UserError(
                f"{failed}: reset took over {PATIENCE * self.timeout:g} s. Fix it, or raise environment.timeout."
            ) from None

    def use(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The tool's result as text, and whether it failed. Whatever goes wrong is told to the model."""
        if name not in self.environment.tools:
            return error_text(f"There is no tool {name}. The tools are: {', '.join(self.environment.tools)}."), True
        if not self._wait_for_thread():
            return error_text(f"{name} was not called, because an earlier call is still running."), True

        def use() -> tuple[str, bool]:
            try:
                checked = self.environment.tools[name].checked(arguments)
                return str(self.worker.awaited(getattr(self._object, name)(**checked))), False
            except BaseException as error:  # even sys.exit
                failure = f"{type(error).__name__}: {error}"
            if _WRONG_LOOP.match(failure):
                self.wrong_loop = f"{name} failed on {self.row.where} with {failure}"
            return error_text(failure), True

        try:
            result, late = self._within(self.timeout, use), False
        except TimedOut:
            result, late = (error_text(f"{name} took over {self.timeout:g} s."), True), True
        self.timed_out.append(late)
        return result

    def reward(self) -> float | None:
        """None if the environment has none, or if it does not come in time."""

        def reward() -> float:
            with extensions.reporting(f"get_reward of {self.environment.settings.name} failed on {self.row.where}"):
                value = self.worker.awaited(self._object.get_reward())
                if not isinstance(value, SupportsFloat) or not math.isfinite(value):
                    raise UserError(f"it should return a finite number, not {value!r:.80}.")
                return float(value)

        if not self.environment.has_reward or not self._wait_for_thread():
            return None
        try:
            return self._within(PATIENCE * self.timeout, reward)
        except TimedOut:
            return None

    @property
    def is_busy(self) -> bool:
        """Whether a method that timed out still has the thread."""
        return not all(job.done() for job in self._late)

    def _within(self, seconds: float, job: Callable[[], Result]) -> Result:
        future = self.worker.submit(job)
        if wait([future], seconds).done:
            return future.result()
        self.worker.stop(future)
        self._late, self._given_up_at = [future], time.monotonic() + PATIENCE * self.timeout
        raise TimedOut

    def _wait_for_thread(self) -> bool:
        wait(self._late, max(0, self._given_up_at - time.monotonic()))
        return not self.is_busy


def check_loops(instances: Iterable[Instance]) -> None:
    """Such a tool fails whatever the model does, so its error is nothing to learn from."""
    for failure in filter(None, (instance.wrong_loop for instance in instances)):
        raise UserError(f"{failure}. Each rollout has its own event loop: make async clients and locks in reset.")


def error_text(message: str) -> str:
    return str({"error": message})
