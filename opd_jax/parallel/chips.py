"""What each kind of chip can do, for predicting memory and time."""

import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from opd_jax.console import say

GIB = 1 << 30
# Estimates of memory can be this far out, so this share of a device is left unplanned.
MEMORY_MARGIN = 0.05
# Of a GPU's memory. Importing opd_jax sets one of these, unless the user has.
GPU_SHARE = float(os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or 0.75)
HOST_LINK = 8e9  # assumed bytes per second between a chip and its host


class Rates(NamedTuple):
    """The shares of a chip's peak rates that a step reaches. By default, all."""

    source: str = "the chip's peak rates, which no run reaches"
    weights: float = 1  # of the bandwidth, in a tick's products
    cache: float = 1  # of the bandwidth, in paged attention
    int8_cache: float = 1
    launch: float = 0  # seconds for each kernel of a tick
    prefill: float = 1  # this and the next two are of the arithmetic
    score: float = 1
    update: float = 1


# docs/performance.md has the measurements.
_ON_H100 = Rates("rates measured on one H100", 0.79, 0.88, 0.76, 2.7e-6, 0.27, 0.58, 0.38)
_AS_H100 = _ON_H100._replace(source="the shares of the peak rates measured on one H100, assumed for this GPU")


class Chip(NamedTuple):
    platform: str
    names: tuple[str, ...]  # found in JAX's `device_kind`
    memory: float  # bytes that JAX can use
    flops: float  # dense bfloat16, per second
    bandwidth: float  # of memory, in bytes per second
    link: float  # bytes per second that it can send to other chips
    latency: float  # assumed seconds for an empty collective
    node: int = 1 << 16  # chips that the links join
    network: float = 0  # bytes per second beyond those
    capability: int = 0  # an NVIDIA GPU's
    rates: Rates = Rates()
    host_memory: float = math.inf  # bytes that it may keep on its host

    def exchange_seconds(self, size: float, chips: int, spread: int = 1) -> float:
        """To gather or scatter `size` bytes among `chips` that lie `spread` apart. An all-reduce does both."""
        if chips == 1:
            return 0.0
        rate = self.link
        if chips * spread > self.node:  # those on one node share what crosses the network
            rate = min(rate, self.network * max(1, self.node // spread))
        return self.latency / 2 + size * (chips - 1) / chips / rate

    def all_to_all_seconds(self, size: float, chips: int, spread: int = 1) -> float:
        """For each of `chips` that lie `spread` apart to deal `size` bytes out among them."""
        hops = max(1, math.sqrt(chips) / 4) if self.platform == "tpu" else 1  # a torus's links carry others' parts
        seconds = self.latency / 2 + hops * size * (chips - 1) / chips / self.link
        if chips * spread > self.node:
            seconds = max(seconds, size * (1 - max(1, self.node // spread) / chips) / self.network)
        return seconds


# A TPU's link is both directions of one axis of its torus. A GPU node has NVLink, and a network card for each GPU.
CHIPS = {
    "v4": Chip("tpu", ("TPU v4",), 32 * GIB, 275e12, 1200e9, 90e9, 8e-6),
    "v5e": Chip("tpu", ("TPU v5 lite", "TPU v5e"), 16 * GIB, 197e12, 819e9, 90e9, 8e-6),
    "v5p": Chip("tpu", ("TPU v5",), 95 * GIB, 459e12, 2765e9, 180e9, 8e-6),
    "v6e": Chip("tpu", ("TPU v6",), 32 * GIB, 918e12, 1638e9, 180e9, 8e-6),
    "tpu7x": Chip("tpu", ("TPU7x",), 95 * GIB, 1155e12, 3700e9, 90e9, 8e-6),  # half a chip, which is a device to JAX
    "a100": Chip("gpu", ("A100",), GPU_SHARE * 79.2 * GIB, 312e12, 2039e9, 300e9, 10e-6, 8, 25e9, 8, _AS_H100),
    "h100": Chip("gpu", ("H100",), GPU_SHARE * 79.2 * GIB, 989e12, 3350e9, 450e9, 10e-6, 8, 50e9, 9, _ON_H100),
    "h200": Chip("gpu", ("H200",), GPU_SHARE * 139.8 * GIB, 989e12, 4800e9, 450e9, 10e-6, 8, 50e9, 9, _AS_H100),
    "b200": Chip("gpu", ("B200",), GPU_SHARE * 178.3 * GIB, 2250e12, 7700e9, 900e9, 10e-6, 8, 50e9, 10, _AS_H100),
}
_HOST_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
_CPU_MEMORY = max(32 * GIB, _HOST_MEMORY)
# Simulated devices share their cores, so splitting a layer among them never pays.
_CPU = Chip("cpu", (), _CPU_MEMORY, 1e11, 2e10, 1e9, 1.0)
_LIKELIEST = {"gpu": "a100", "tpu": "v6e"}
_BETWEEN_SLICES = 3e9  # assumed bytes per second for each chip


def slices_of(devices: Sequence[Any]) -> list[list[Any]]:
    """The parts of a multislice TPU, which only the data centre's network joins. Other devices are one part."""
    slices: dict[int, list[Any]] = {}
    for device in devices:
        slices.setdefault(getattr(device, "slice_index", 0) if device.platform == "tpu" else 0, []).append(device)
    return [slices[index] for index in sorted(slices)]


def kind_of(device_kind: str) -> str:
    """The key in `CHIPS` of what JAX calls `device_kind`, or "" if it has none."""
    return next((kind for kind, chip in CHIPS.items() if any(name in device_kind for name in chip.names)), "")


@functools.cache
def _stand_in(platform: str, device_kind: str) -> str:
    say(
        f"{device_kind} is not in opd_jax/parallel/chips.py, so meshes and shapes are chosen for its own memory "
        f"and the {_LIKELIEST[platform]}'s speeds."
    )
    return _LIKELIEST[platform]


def this_chip() -> Chip:
    """The table's entry for this host's devices, with the memory that they report."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        chip = _CPU
    else:
        chip = CHIPS[kind_of(device.device_kind) or _stand_in(device.platform, device.device_kind)]
    first, *others = slices_of(jax.devices())
    if others:
        chip = chip._replace(node=len(first), network=_BETWEEN_SLICES)
    memory = (device.memory_stats() or {}).get("bytes_limit", chip.memory)
    return chip._replace(memory=memory, host_memory=_allowed_host_memory() / 2 / jax.local_device_count())


def _allowed_host_memory(root: Path = Path("/")) -> int:
    """Slurm and containers limit a job's memory by its control group, or by one above that."""
    listing, limits = root / "proc/self/cgroup", [_HOST_MEMORY]
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # versions 1 and 2
        for folder in (Path(group), *Path(group).parents):
            file = root / f"sys/fs/cgroup/{controllers}/{folder}/{name}"
            if file.exists() and (limit := file.read_text().strip()).isdecimal():
                limits.append(int(limit))
    return min(limits)


def bytes_in_use() -> int:
    """On the fullest of this host's devices. A CPU reports none."""
    return max((device.memory_stats() or {}).get("bytes_in_use", 0) for device in jax.local_devices())
