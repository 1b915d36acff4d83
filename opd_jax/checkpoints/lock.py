"""Keeps a second launch out of a live run, without letting a dead run block its own restart."""

import itertools
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from opd_jax.console import say
from opd_jax.errors import UserError
from opd_jax.files import is_remote, make_folder

BEAT_SECONDS = 5.0
_BEATS_MISSED = 4


@contextmanager
def locked(run: Path) -> Iterator[None]:
    make_folder(run)
    try:
        with _lease(run / ".lock") if is_remote(run) else filelock.FileLock(run / ".lock", blocking=False):
            yield
    except filelock.Timeout as error:
        raise UserError(f"Another process is training in {run}. Stop it, or choose another --workdir.") from error


@contextmanager
def _lease(path: Path) -> Iterator[None]:
    """Object stores have no locks. The holder keeps rewriting the object, so one that stays still is dead."""
    owner, stop = uuid.uuid4().hex, threading.Event()

    def holder() -> str:
        return path.read_text() if path.exists() else ""

    def beat() -> None:
        for count in itertools.count(1):
            if stop.wait(BEAT_SECONDS):
                return
            with suppress(Exception):  # gcsfs's errors are not all OSErrors, and one must not end the heartbeat
                path.write_text(f"{owner} {count}")

    if seen := holder():
        say(f"Waiting {_BEATS_MISSED * BEAT_SECONDS:.0f} seconds to see whether this run is still live.")
        time.sleep(_BEATS_MISSED * BEAT_SECONDS)
        if holder() not in (seen, ""):
            raise filelock.Timeout(str(path))
    path.write_text(owner)
    time.sleep(BEAT_SECONDS)  # of two launches at once, the later write wins
    if holder() != owner:
        raise filelock.Timeout(str(path))
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        stop.set()
        heart.join()
        path.unlink(missing_ok=True)
