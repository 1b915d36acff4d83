"""Orbax's writer, made to take any path, to open what it wrote before committing it, and to fail quietly."""

import functools
import glob
import json
import logging
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import orbax.checkpoint as ocp
from etils.epath.gpath import PosixGPath

_WRITE_SECONDS = 6 * 3600  # Orbax's deadline covers a whole background write


class LiteralPath(PosixGPath):
    """Orbax finds each host's files with `glob`, which in etils takes the folder's own name for a pattern too."""

    def glob(self, pattern: str) -> Iterator[Any]:
        return map(LiteralPath, PosixGPath(glob.escape(str(self))).glob(pattern))


class _ReadingBack(ocp.CompositeCheckpointHandler):
    def finalize(self, directory: Any) -> None:
        """Orbax calls this on the leader once all hosts have written, and commits only if it returns."""
        super().finalize(directory)
        described = json.loads((directory / "metadata" / "metadata").read_text())
        for item, names in described["checksums"].items():
            if names and ocp.PyTreeCheckpointHandler().metadata(directory / item).tree.keys() != names.keys():
                raise OSError(f"its {item} cannot be read back")


@ocp.args.register_with_handler(_ReadingBack, for_save=True, for_restore=True)
class Items(ocp.args.Composite):
    """What to save, by name."""


def background_writer() -> ocp.AsyncCheckpointer:
    _silence_echoes()
    return ocp.AsyncCheckpointer(_ReadingBack(), async_options=ocp.options.AsyncOptions(timeout_secs=_WRITE_SECONDS))


@functools.cache
def _silence_echoes() -> None:
    """After the one error that the saver reports, each of Orbax's threads and unfinished writes prints a traceback."""
    for logger in ("absl", "asyncio"):
        logging.getLogger(logger).addFilter(lambda record: not _has_orbax_traceback(record))
    report = sys.unraisablehook

    def report_others(event: Any) -> None:
        if event.object is not None or str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = report_others


def _has_orbax_traceback(record: logging.LogRecord) -> bool:
    frames = traceback.walk_tb(record.exc_info[2] if record.exc_info else None)
    return any(frame.f_globals.get("__name__", "").startswith("orbax.") for frame, _ in frames)
