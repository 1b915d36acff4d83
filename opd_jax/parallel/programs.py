"""Compiled programs stay loaded, and each of their kernels holds memory mappings. XLA crashes when those run out."""

from pathlib import Path

import jax

from opd_jax.parallel import hosts

_MAPPINGS, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def make_room_for_programs() -> None:
    """Unloads them all, on every host, once any has used a third of what Linux allows a process."""
    crowded = _LIMIT.exists() and _MAPPINGS.read_bytes().count(b"\n") > int(_LIMIT.read_text()) / 3
    if any(hosts.gather(crowded)):
        jax.clear_caches()
