"""Notes in RUN/retention/, by which `opd eval --watch` keeps the run from deleting weights that it still needs."""

import time
from collections.abc import Collection
from pathlib import Path

from opd_jax.files import read_json, write_json

# Long enough for a slow evaluation or a preempted watcher's restart, while a dead one cannot fill the disk for ever.
HOLD_SECONDS = 24 * 3600


def write_note(run: Path, watcher: str, evaluated: Collection[int], best: int | None, watching: bool = True) -> None:
    note = {"evaluated": sorted(evaluated), "best": best, "expires": time.time() + HOLD_SECONDS if watching else 0}
    write_json(run / "retention" / f"{watcher}.watcher", note)


def read_note(run: Path, watcher: str) -> dict:
    """Empty if that watcher has never been here."""
    file = run / "retention" / f"{watcher}.watcher"
    return read_json(file) if file.exists() else {}


def held(run: Path, steps: Collection[int]) -> set[int]:
    """The steps that a live watcher has yet to evaluate, and the best of every watcher, live or not."""
    found = set()
    for note in map(read_json, run.glob("retention/*.watcher")):
        if note["expires"] > time.time():
            found |= set(steps) - set(note["evaluated"])
        found |= {note["best"]} & set(steps)
    return found
