"""A safetensors file in a bucket or on the hub, read by byte ranges. The safetensors library opens only local files."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

_DTYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16, "F8_E4M3": jnp.float8_e4m3fn}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class RemoteFile:
    """Has as much of `safetensors.safe_open`'s interface as reading a model needs."""

    def __init__(self, file: Any):
        size = int.from_bytes(_read(file, 0, 8), "little")
        if size > _MAX_HEADER_BYTES:
            raise ValueError("it has no safetensors header")
        self.file, self.start = file, 8 + size
        self.header = json.loads(_read(file, 8, size))

    def keys(self) -> list[str]:
        return [name for name in self.header if name != "__metadata__"]

    def get_slice(self, name: str) -> "RemoteTensor":
        entry = self.header[name]
        return RemoteTensor(self.file, self.start + entry["data_offsets"][0], entry["dtype"], entry["shape"])


@dataclass(frozen=True)
class RemoteTensor:
    file: Path
    start: int
    dtype: str
    shape: list[int]

    def get_shape(self) -> list[int]:
        return self.shape

    def get_dtype(self) -> str:
        return self.dtype

    def __getitem__(self, index: slice) -> np.ndarray:
        rows, dtype = range(self.shape[0])[index], np.dtype(_DTYPES[self.dtype])
        row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        data = _read(self.file, self.start + rows.start * row_bytes, len(rows) * row_bytes)
        return np.frombuffer(data, dtype).reshape(len(rows), *self.shape[1:])


def _read(file: Any, start: int, count: int) -> bytes:
    data = file.fs.cat_file(file.path, start=start, end=start + count)
    if len(data) != count:
        raise OSError(f"{file} ends too soon")
    return data
