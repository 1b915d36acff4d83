"""TensorBoard's event file."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from opd_jax.checkpoints.scores import measure_of, name_of
from opd_jax.files import writing


def evaluation_scalars(result: Mapping[str, Any]) -> dict[str, float]:
    keys = [key for key in (measure_of(result), "mean_length", "truncated_share") if key in result]
    return {f"eval/{name_of(result)}/{key}": result[key] for key in keys}


class Board:
    """Writes on the caller's thread. SummaryWriter's own thread dies on a full disk, and its queue then blocks."""

    def __init__(self, folder: Path, start: int):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        # tensorboardX would take a relative path that begins with "s3" or "gs" for a bucket.
        self.events = EventsWriter(str(folder.resolve() / "events"))
        # TensorBoard then hides what an earlier launch logged from this step on.
        self._write(start + 1 if start else 0, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._write(step, summary=scalar(name, value))

    def _write(self, step: int, **content: Any) -> None:
        with writing(self.folder):
            self.events.write_event(Event(wall_time=time.time(), step=step, **content))
            self.events.flush()

    def close(self) -> None:
        with suppress(OSError):  # `_write` has raised it
            self.events.close()
