"""Checked data on local disk, so that no host holds it in memory and no restart checks it again."""

import base64
import datetime
import decimal
import hashlib
import json
import os
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow
import pyarrow.ipc
from filelock import FileLock

from opd_jax.data.rows import Row
from opd_jax.errors import UserError
from opd_jax.files import cache_folder, location

FORMAT = 2  # raise it whenever the same data and settings would be read, checked or stored differently
Summary = dict[str, Any]
_ARROW_VALUE = "\0arrow"
_ARROW_TYPES = (bytes, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)


class Records:
    """Strings of bytes by index, from any thread. They stay readable even if their files are deleted."""

    def __init__(self, folder: Path):
        self.offsets = np.memmap(folder / "offsets", "<i8", "r")
        self.file = os.open(folder / "records", os.O_RDONLY)
        weakref.finalize(self, os.close, self.file)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        start, end = self.offsets[index : index + 2].tolist()
        return os.pread(self.file, end - start, start)  # mapped pages would count as this process's memory


class Writer:
    def __init__(self, records: BinaryIO, offsets: BinaryIO):
        self.records, self.offsets = records, offsets
        self.add(b"")

    def add(self, record: bytes) -> None:
        self.records.write(record)
        self.offsets.write(self.records.tell().to_bytes(8, "little"))


def cached(name: str, version: Any, settings: Any, build: Callable[[Writer], Summary]) -> tuple[Records, Summary]:
    """What `build` writes and returns for this version of the data `name`. One process builds; others wait for it."""
    home = cache_folder() / "data" / _digest(str(location(name).absolute()))
    folder = home / _digest([FORMAT, settings])
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            summary = _finished_summary(folder, _digest(version))
            if summary is None:
                summary = _build(folder, _digest(version), build)
            return Records(folder), summary
    except OSError as error:
        raise UserError(f"Cannot copy {name} to {home}: {error}. XDG_CACHE_HOME says where the cache is.") from error


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _state(folder: Path, version: str) -> list[Any]:
    return [version, *((folder / name).stat().st_size for name in ("records", "offsets"))]


def _finished_summary(folder: Path, version: str) -> Summary | None:
    try:
        saved = json.loads((folder / "summary.json").read_bytes())
        return saved["summary"] if saved["state"] == _state(folder, version) else None
    except (FileNotFoundError, ValueError):
        return None


def _build(folder: Path, version: str, build: Callable[[Writer], Summary]) -> Summary:
    """The summary is written last, so a build that was killed is never taken for whole."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        with (folder / "records").open("xb") as records, (folder / "offsets").open("xb") as offsets:
            summary = build(Writer(records, offsets))
            for file in (records, offsets):
                file.flush()
                os.fsync(file.fileno())
    except BaseException:
        shutil.rmtree(folder)
        raise
    (folder / "summary.json").write_text(json.dumps({"state": _state(folder, version), "summary": summary}))
    return summary


def pack_row(row: Row) -> bytes:
    text = json.dumps(list(row), default=_from_arrow_value).encode()
    return len(text).to_bytes(8, "little") + pyarrow.compress(text, "zstd", asbytes=True)


def unpack_row(record: bytes) -> Row:
    text = pyarrow.decompress(record[8:], int.from_bytes(record[:8], "little"), "zstd", asbytes=True)
    return Row(*json.loads(text, object_hook=_to_arrow_value))


def _from_arrow_value(value: Any) -> Any:
    """Parquet has types that JSON lacks, and a user's reward is owed them as they were."""
    if not isinstance(value, _ARROW_TYPES):
        return str(value)
    table, sink = pyarrow.table({"value": [value]}), pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as stream:
        stream.write(table)
    return {_ARROW_VALUE: base64.b64encode(sink.getvalue()).decode()}


def _to_arrow_value(fields: dict[str, Any]) -> Any:
    if _ARROW_VALUE not in fields:
        return fields
    return pyarrow.ipc.open_stream(base64.b64decode(fields[_ARROW_VALUE])).read_all()["value"][0].as_py()
