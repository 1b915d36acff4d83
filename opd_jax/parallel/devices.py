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
_assumed: ContextVar[tuple[str, float, str] | None] = ContextVar("platform", default=None)


def platform() -> str:
    assumed = _assumed.get()
    return assumed[0] if assumed else jax.default_backend()


@contextmanager
def assuming(name: str, capability: float = 9, device_kind: str = "") -> Iterator[None]:
    """For planning or lowering on behalf of devices that are not here. Programs traced before are not redone."""
    token = _assumed.set((name, capability, device_kind))
    try:
        yield
    finally:
        _assumed.reset(token)


def is_assumed() -> bool:
    return _assumed.get() is not None


def device_kind() -> str:
    """JAX's name for the devices, such as "TPU v6 lite"."""
    assumed = _assumed.get()
    return assumed[2] if assumed else jax.local_devices()[0].device_kind


def on_cpu() -> bool:
    return platform() == "cpu"


def gpu_capability() -> float:
    """An NVIDIA GPU's compute capability, and 0 for any other device."""
    if platform() != "gpu":
        return 0
    if assumed := _assumed.get():
        return assumed[1]
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "NVIDIA" in device.device_kind else 0


def tiles() -> Tiles:
    return _TILES[platform()]


def divide_up(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, multiple: int) -> int:
    return divide_up(size, multiple) * multiple
