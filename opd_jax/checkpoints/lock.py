"""Keeps a second launch out of a live run or output file, without letting a dead one block its own restart."""

import itertools
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock

from opd_jax.console import say
from opd_jax.errors import TemporaryError
from opd_jax.files import is_remote, make_folder

BEAT_SECONDS = 5.0
_BEATS_MISSED = 4


def locked(run: Path) -> AbstractContextManager[None]:
    return _holding(run / ".lock", f"Another process is training in {run}. Stop it, or choose another --workdir.")


@contextmanager
def locked_output(file: Path) -> Iterator[None]:
    lock = file.resolve().with_name(f".{file.resolve().name}.lock")
    with _holding(lock, f"Another process is writing {file}. Wait for it, or choose another --out."):
        try:
            yield
        finally:
            if not is_remote(lock):  # a lease removes itself
                lock.unlink(missing_ok=True)


@contextmanager
def _holding(lock: Path, refusal: str) -> Iterator[None]:
    make_folder(lock.parent)
    try:
        with _lease(lock) if is_remote(lock) else filelock.FileLock(lock, blocking=False):
            yield
    except filelock.Timeout as error:
        raise TemporaryError(refusal) from error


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
        say(f"Waiting {_BEATS_MISSED * BEAT_SECONDS:.0f} seconds to see whether the holder of {path} is still live.")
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
