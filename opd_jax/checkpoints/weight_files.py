"""Safetensors files on a disk, in a bucket or on the hub, read by byte ranges. The library opens only local ones."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from upath import UPath

from opd_jax.errors import UserError
from opd_jax.files import is_remote
from opd_jax.parallel import hosts
from opd_jax.parallel.devices import divide_up

FLOATS = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}
FP8 = "F8_E4M3"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_REQUEST_BYTES = 512 << 20
_REQUESTS_AT_ONCE = 8

Header = dict[str, tuple[int, str, list[int]]]  # each tensor's first byte in the file, dtype and shape


class WeightFile:
    def __init__(self, path: Path):
        self.path, self.is_remote = path, is_remote(path)
        self.fetched: dict[range, np.ndarray] = {}  # bytes that were read ahead

    def header(self) -> Header:
        try:
            if not self.is_remote:
                safe_open(self.path, framework="numpy")  # checks the header against the file
            size = int.from_bytes(self.request(range(8)), "little")
            if size > _MAX_HEADER_BYTES:
                raise ValueError("it has no safetensors header")
            entries = json.loads(self.request(range(8, 8 + size)))
            entries.pop("__metadata__", None)
            return {name: (8 + size + x["data_offsets"][0], x["dtype"], x["shape"]) for name, x in entries.items()}
        except UserError:
            raise
        except (SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._damaged(error) from error

    def read(self, span: range) -> bytes | np.ndarray:
        for held, data in self.fetched.items():
            if held.start <= span.start and span.stop <= held.stop:
                return data[span.start - held.start : span.stop - held.start]
        return self.request(span)

    def request(self, span: range) -> bytes:
        if self.is_remote:  # with its default cache, fsspec would read 5 MiB more
            remote = cast(UPath, self.path)
            data = remote.fs.cat_file(remote.path, start=span.start, end=span.stop, cache_type="none")
        else:
            with self.path.open("rb") as file:
                file.seek(span.start)
                data = file.read(len(span))
        if len(data) != len(span):
            raise self._damaged("it ends too soon")
        return data

    def _damaged(self, reason: object) -> UserError:
        return UserError(f"cannot read {self.path.name} ({reason}). Download or copy it again.")


@dataclass(frozen=True, eq=False)
class StoredTensor:
    file: WeightFile
    start: int
    dtype: str
    shape: list[int]

    def __getitem__(self, rows: slice) -> np.ndarray:
        wanted = range(self.shape[0])[rows]
        return np.frombuffer(self.file.read(self.bytes_of(wanted)), self._numpy).reshape(len(wanted), *self.shape[1:])

    def bytes_of(self, rows: range) -> range:
        return range(self.start + rows.start * self.row_bytes, self.start + rows.stop * self.row_bytes)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self._numpy.itemsize

    @property
    def _numpy(self) -> np.dtype:
        return np.dtype(jnp.float8_e4m3fn if self.dtype == FP8 else FLOATS[self.dtype])

    # With these, it is a `Tensor` of stored_forms.py as it stands.

    @property
    def source(self) -> "StoredTensor":
        return self

    def rows_within(self, stored: range) -> range:
        return stored


Rows = dict[StoredTensor, range]


def open_tensors(paths: Sequence[Path], together: bool) -> dict[str, StoredTensor]:
    """In the files' order. It reads only headers, and if all hosts call it `together`, they share those out."""
    files = list(map(WeightFile, paths))

    def read_headers(own: list[WeightFile]) -> list[Header]:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            return list(threads.map(WeightFile.header, own))

    if together:
        by_host = hosts.gather(hosts.together(lambda: read_headers(files[jax.process_index() :: jax.process_count()])))
    else:
        by_host = [read_headers(files)]
    return {
        name: StoredTensor(file, *entry)
        for number, file in enumerate(files)
        for name, entry in sorted(by_host[number % len(by_host)][number // len(by_host)].items(), key=lambda x: x[1][0])
    }


def share_of(tensors: Sequence[StoredTensor], part: int, parts: int) -> Rows:
    """Lays the tensors end to end, and cuts them between rows into parts of nearly equal bytes."""
    total, before, share = sum(x.shape[0] * x.row_bytes for x in tensors), 0, {}
    for tensor in tensors:
        first, last = (divide_up(total * cut // parts - before, tensor.row_bytes) for cut in (part, part + 1))
        if rows := range(max(first, 0), min(last, tensor.shape[0])):
            share[tensor] = rows
        before += tensor.shape[0] * tensor.row_bytes
    return share


@contextmanager
def reading_ahead(wanted: Rows) -> Iterator[None]:
    """Holds those rows of remote files in memory, from a few large requests. The hub limits requests, not bytes."""
    spans: dict[WeightFile, list[range]] = {}
    for tensor, rows in wanted.items():
        if tensor.file.is_remote:
            spans.setdefault(tensor.file, []).append(tensor.bytes_of(rows))
    pieces = []
    for file, own in spans.items():
        file.fetched = {span: np.empty(len(span), np.uint8) for span in _joined(own)}
        for span, data in file.fetched.items():
            cuts = (slice(first, first + _REQUEST_BYTES) for first in range(0, len(span), _REQUEST_BYTES))
            pieces += [(file, span[cut], data[cut]) for cut in cuts]

    def fill(file: WeightFile, span: range, data: np.ndarray) -> None:
        data[:] = np.frombuffer(file.request(span), np.uint8)

    try:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            list(threads.map(lambda piece: fill(*piece), pieces))
        yield
    finally:
        for file in spans:
            file.fetched = {}


def _joined(spans: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        start = joined.pop().start if joined and joined[-1].stop == span.start else span.start
        joined.append(range(start, span.stop))
    return joined
