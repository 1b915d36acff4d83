"""Stopping on SIGTERM or Ctrl-C at a safe moment, on all hosts together."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from opd_jax.errors import Interrupted
from opd_jax.parallel.hosts import gather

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


def stop_if_signalled() -> None:
    """Raises on all hosts together if any has been told to stop."""
    if _signals and (number := max(gather(max(_signals[-1], default=0)))):
        raise Interrupted(number)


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
