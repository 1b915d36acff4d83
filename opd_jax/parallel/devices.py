"""The kind of device, and the tile sizes that suit it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import jax


class Tiles(NamedTuple):
    """Tokens handled at once. Each is a power of two."""

    attention: int
    head: int
    micro_batch: int
    page: int  # of the sampler's cache
    prefill: int
    cached: int  # read at a time by prefill
    slots: int


_TILES = {
    "cpu": Tiles(attention=128, head=128, micro_batch=768, page=32, prefill=64, cached=256, slots=64),
    "gpu": Tiles(attention=512, head=1024, micro_batch=4096, page=64, prefill=512, cached=2048, slots=256),
    "tpu": Tiles(attention=512, head=1024, micro_batch=4096, page=128, prefill=512, cached=2048, slots=256),
}
_assumed: ContextVar[str] = ContextVar("platform", default="")


def platform() -> str:
    return _assumed.get() or jax.default_backend()


@contextmanager
def assuming(name: str) -> Iterator[None]:
    """For planning or lowering on behalf of devices that are not here. Programs traced before are not redone."""
    token = _assumed.set(name)
    try:
        yield
    finally:
        _assumed.reset(token)


def on_cpu() -> bool:
    return platform() == "cpu"


def has_kernels() -> bool:
    """TPUs have them, and NVIDIA's GPUs from Ampere on."""
    if _assumed.get() or platform() != "gpu":
        return not on_cpu()
    device = jax.local_devices()[0]
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8


def tiles() -> Tiles:
    return _TILES[platform()]


def divide_up(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, multiple: int) -> int:
    return divide_up(size, multiple) * multiple
