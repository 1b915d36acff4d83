"""Tensors that files hold in another form than the decoder's: FP8 with a scale for each block, and fused experts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

FP8 = "F8_E4M3"
_SCALES = "_scale_inv"


def as_the_decoder_has_them(slices: dict[str, Any], block: tuple[int, ...]) -> dict[str, Any]:
    """`block` is the rows and columns that share a scale, if the config says that there is FP8."""
    views = dict(slices)
    for name, tensor in slices.items():
        if block and tensor.get_dtype() == FP8 and len(tensor.get_shape()) == 2 and name + _SCALES in slices:
            views[name] = _Widened(tensor, views.pop(name + _SCALES), block)
        elif name.endswith((".experts.gate_up_proj", ".experts.down_proj")) and len(tensor.get_shape()) == 3:
            stem, _, fused = name.rpartition(".")
            parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
            experts, rows, _ = views.pop(name).get_shape()
            size = rows // len(parts)
            for expert, place in np.ndindex(experts, len(parts)):
                views[f"{stem}.{expert}.{parts[place]}.weight"] = _OneExpert(tensor, expert, place * size, size)
    return views


@dataclass(frozen=True)
class _Widened:
    narrow: Any
    scales: Any
    block: tuple[int, ...]

    def get_shape(self) -> list[int]:
        return self.narrow.get_shape()

    def get_dtype(self) -> str:
        blocks = [-(-size // side) for size, side in zip(self.get_shape(), self.block, strict=True)]
        return "F32" if self.scales.get_shape() == blocks else f"{FP8} with scales of the wrong shape"

    def __getitem__(self, index: slice) -> np.ndarray:
        rows, columns = map(np.arange, self.get_shape())
        scales = self.scales[: self.scales.get_shape()[0]].astype(np.float32)
        return self.narrow[index].astype(np.float32) * scales[rows[index] // self.block[0]][:, columns // self.block[1]]


@dataclass(frozen=True)
class _OneExpert:
    fused: Any
    expert: int
    first: int  # of its rows
    rows: int

    def get_shape(self) -> list[int]:
        return [self.rows, self.fused.get_shape()[2]]

    def get_dtype(self) -> str:
        return self.fused.get_dtype()

    def __getitem__(self, index: slice) -> np.ndarray:
        return self.fused[self.expert : self.expert + 1][0, self.first : self.first + self.rows][index]
