"""The kind of device, its memory, and the tile sizes that suit it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import jax


class Tiles(NamedTuple):
    """Tokens handled at once. Each is a power of two."""

    attention: int
    cache: int
    prefill: int
    head: int
    micro_batch: int
    slots: int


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


def tiles() -> Tiles:
    if on_cpu():
        return Tiles(attention=128, cache=64, prefill=64, head=128, micro_batch=768, slots=64)
    return Tiles(attention=512, cache=512, prefill=256, head=1024, micro_batch=4096, slots=256)


def device_bytes() -> int:
    """A CPU reports no limit, and is taken to have 32 GiB."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 32 << 30)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
