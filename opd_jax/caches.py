"""The caches on this machine's disk, and what keeps them from growing for ever."""

import re
import shutil
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from opd_jax.files import cache_folder

_DAY = 24 * 3600
KEPT_DAYS = 14
DISK_SHARE = 0.1  # for each cache


def pruned_cache(name: str) -> Path:
    """The cache's folder, less what has gone unused for too long, and the least recently used if it is too large.

    What was used in the last day stays in any case, since a live run may need it again.
    """
    folder = cache_folder() / name
    with suppress(OSError):  # it may not exist yet, or another process may be pruning it
        room = DISK_SHARE * shutil.disk_usage(folder).total
        for idle, size, entry in sorted((*_idle_time_and_size(entry), entry) for entry in folder.iterdir()):
            room -= size
            if idle > KEPT_DAYS * _DAY or (room < 0 and idle > _DAY):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    return folder


def replace_damaged_programs() -> None:
    """A full disk or a kill leaves half a compiled program, which JAX warns of at every start and never overwrites."""
    import jax
    from etils import epath

    warnings.filterwarnings("ignore", "Error writing persistent compilation cache")  # it would bury the real error
    show = warnings.showwarning

    def remove_or_show(message: Warning | str, *where: Any) -> None:
        if damaged := re.match(r"Error reading persistent compilation cache entry for '(\w+)'", str(message)):
            folder = epath.Path(jax.config.values["jax_compilation_cache_dir"])
            with suppress(OSError):
                for entry in folder.glob(f"{damaged[1]}-*"):
                    entry.unlink()
        else:
            show(message, *where)

    warnings.showwarning = remove_or_show  # type: ignore[assignment]


def _idle_time_and_size(entry: Path) -> tuple[float, int]:
    files = [file.stat() for file in (entry, *entry.rglob("*")) if file.is_file()]
    used = max((max(file.st_atime, file.st_mtime) for file in files), default=entry.stat().st_mtime)
    return time.time() - used, sum(file.st_size for file in files)
