"""Tensors that files hold in another form than the decoder's: FP8 with a scale for each block, and fused experts."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from opd_jax.checkpoints.weight_files import FLOATS, FP8, StoredTensor

SCALES = "_scale_inv"


class Tensor(Protocol):
    """One tensor as the decoder has it."""

    @property
    def shape(self) -> list[int]: ...

    @property
    def dtype(self) -> str: ...

    @property
    def source(self) -> StoredTensor: ...

    def rows_within(self, stored: range) -> range:
        """Its rows that come from those of its `source`."""

    def __getitem__(self, rows: slice) -> np.ndarray: ...


def as_the_decoder_has_them(stored: dict[str, StoredTensor], block: tuple[int, ...]) -> dict[str, Tensor]:
    """`block` is the rows and columns that share a scale, if the config says that there is FP8."""
    views: dict[str, Tensor] = dict(stored)
    for name, tensor in stored.items():
        if block and tensor.dtype == FP8 and len(tensor.shape) == 2 and name + SCALES in stored:
            views[name] = _Widened(tensor, views.pop(name + SCALES), block)
        elif name.endswith((".experts.gate_up_proj", ".experts.down_proj")) and len(tensor.shape) == 3:
            stem, _, fused = name.rpartition(".")
            parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
            experts, rows, _ = views.pop(name).shape
            size = rows // len(parts)
            for expert, place in np.ndindex(experts, len(parts)):
                views[f"{stem}.{expert}.{parts[place]}.weight"] = _OneExpert(tensor, expert, place * size, size)
    return views


@dataclass(frozen=True)
class _Widened:
    source: StoredTensor
    scales: Tensor
    block: tuple[int, ...]

    @property
    def shape(self) -> list[int]:
        return self.source.shape

    @property
    def dtype(self) -> str:
        if self.scales.dtype not in FLOATS:
            return f"{FP8} with scales in {self.scales.dtype}"
        blocks = [-(-size // side) for size, side in zip(self.shape, self.block, strict=True)]
        return "F32" if self.scales.shape == blocks else f"{FP8} with scales of the wrong shape"

    def rows_within(self, stored: range) -> range:
        return stored

    def __getitem__(self, index: slice) -> np.ndarray:
        rows, columns = map(np.arange, self.shape)
        scales = self.scales[:].astype(np.float32)
        return self.source[index].astype(np.float32) * scales[rows[index] // self.block[0]][:, columns // self.block[1]]


@dataclass(frozen=True)
class _OneExpert:
    source: StoredTensor
    expert: int
    first: int  # of its rows
    rows: int

    @property
    def shape(self) -> list[int]:
        return [self.rows, self.source.shape[2]]

    @property
    def dtype(self) -> str:
        return self.source.dtype

    def rows_within(self, stored: range) -> range:
        return range(self.rows if self.expert in stored else 0)

    def __getitem__(self, index: slice) -> np.ndarray:
        return self.source[self.expert : self.expert + 1][0, self.first : self.first + self.rows][index]
