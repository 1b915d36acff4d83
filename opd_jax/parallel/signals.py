"""Stopping on SIGTERM or Ctrl-C at a safe moment, on all hosts together."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from opd_jax.errors import Interrupted

_signals: list[list[int]] = []  # those received, inside each `deferring_signals`
_at_once = threading.Event()


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Holds SIGTERM and Ctrl-C until `stop_if_signalled`. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if _at_once.is_set():
            raise Interrupted(number)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    _signals.append(received)
    try:
        yield
    finally:
        _signals.pop()
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


class Poll:
    """Asks all hosts for their signals. The question queues on the devices, and the host goes on until it reads it."""

    def __init__(self) -> None:
        self._answer: jax.Array | None = None
        if _signals and jax.process_count() > 1:
            each_device = NamedSharding(Mesh(np.array(jax.devices()), "devices"), PartitionSpec("devices"))
            own = np.full(jax.local_device_count(), _received(), np.int32)
            self._answer = jnp.max(jax.make_array_from_process_local_data(each_device, own, (jax.device_count(),)))

    def stop_if_signalled(self) -> None:
        number = _received() if self._answer is None else int(self._answer)
        if number:
            raise Interrupted(number)


def stop_if_signalled() -> None:
    """Raises on all hosts together if any has been told to stop."""
    Poll().stop_if_signalled()


def _received() -> int:
    return max(_signals[-1], default=0) if _signals else 0


@contextmanager
def interruptible() -> Iterator[None]:
    """Around the user's code, which may never return: a signal raises at once, on this host alone."""
    _at_once.set()
    try:
        if _signals and _signals[-1]:
            raise Interrupted(_signals[-1][0])
        yield
    finally:
        _at_once.clear()
