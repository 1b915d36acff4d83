"""Checked data on local disk, so that no host holds it in memory and no restart checks it again."""

import base64
import datetime
import decimal
import hashlib
import json
import os
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow
import pyarrow.ipc
from filelock import FileLock

from opd_jax.caches import pruned_cache
from opd_jax.data.rows import Row
from opd_jax.errors import UserError
from opd_jax.files import cache_folder, location

FORMAT = 3  # raise it whenever the same data and settings would be read, checked or stored differently
Summary = dict[str, Any]
_ARROW_VALUE = "\0arrow"
_ARROW_TYPES = (bytes, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)


class Records:
    """Strings of bytes by index, from any thread. They stay readable even if their files are deleted."""

    def __init__(self, folder: Path):
        self.folder, self.offsets = folder, np.memmap(folder / "offsets", "<i8", "r")
        self.file = os.open(folder / "records", os.O_RDONLY)
        weakref.finalize(self, os.close, self.file)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        start, end = self.offsets[index : index + 2].tolist()
        is_inside = 0 <= start <= end <= os.fstat(self.file).st_size
        stored = os.pread(self.file, end - start, start) if is_inside else b""  # a mapping would count as our memory
        if stored[-4:] != _seal(stored[:-4], start):
            raise UserError(f"The copy of the data in {self.folder} has been damaged. The same command makes it anew.")
        return stored[:-4]


class Writer:
    def __init__(self, records: BinaryIO, offsets: BinaryIO):
        self.records, self.offsets = records, offsets
        self.offsets.write(bytes(8))

    def add(self, record: bytes) -> None:
        self.records.write(record + _seal(record, self.records.tell()))
        self.offsets.write(self.records.tell().to_bytes(8, "little"))


def _seal(record: bytes, start: int) -> bytes:
    """A checksum of the record and of its place."""
    return zlib.crc32(record, (start + 1) % 2**32).to_bytes(4, "little")


def cached(name: str, version: Any, settings: Any, build: Callable[[Writer], Summary]) -> tuple[Records, Summary]:
    """What `build` writes and returns for this version of the data `name`. One process builds; others wait for it."""
    path = location(name)
    folder = cache_folder() / "data" / _digest([FORMAT, str(path.resolve()) if path.exists() else name, settings])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            summary = _intact_summary(folder, version)
            if summary is None:
                summary = _build(folder, version, build)
            (folder / "summary.json").touch()  # marks it as used
            return Records(folder), summary
    except OSError as error:
        raise UserError(f"Cannot copy {name} to {folder}: {error}. XDG_CACHE_HOME says where the cache is.") from error


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _checksum(folder: Path, summary: Summary) -> int:
    total = zlib.crc32(json.dumps(summary).encode())
    for name in ("records", "offsets"):
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 20):
                total = zlib.crc32(block, total)
    return total


def _intact_summary(folder: Path, version: Any) -> Summary | None:
    try:
        saved = json.loads((folder / "summary.json").read_bytes())
        intact = saved["version"] == _digest(version) and saved["checksum"] == _checksum(folder, saved["summary"])
        return saved["summary"] if intact else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _build(folder: Path, version: Any, build: Callable[[Writer], Summary]) -> Summary:
    """The summary is written last, so a build that was killed is never taken for whole."""
    _clear(folder)
    try:
        with (folder / "records").open("xb") as records, (folder / "offsets").open("xb") as offsets:
            pruned_cache("data")
            summary = build(Writer(records, offsets))
    except BaseException:
        _clear(folder)
        raise
    saved = {"version": _digest(version), "checksum": _checksum(folder, summary), "summary": summary}
    (folder / "summary.json").write_text(json.dumps(saved))
    return summary


def _clear(folder: Path) -> None:
    for name in ("summary.json", "records", "offsets"):
        (folder / name).unlink(missing_ok=True)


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
