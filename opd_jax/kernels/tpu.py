"""What differs between TPUs: the compiler's flags, and the fast memory that a kernel may use."""

import functools
import os
import re

import jax

from opd_jax.console import say
from opd_jax.parallel.chips import kind_of
from opd_jax.parallel.devices import device_kind, is_assumed

LANES = 128  # the last axis of a kernel's blocks is a multiple of this

_SCOPED_MEMORY = "xla_tpu_scoped_vmem_limit_kib"
_ASYNC_GATHERS = {"xla_enable_async_all_gather": "true"}
_OVERLAPPED_GATHERS = _ASYNC_GATHERS | {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
}
# As in MaxText's recipes. A core has 16 MiB of fast memory on v4, 64 on v5p and TPU7x, and 128 on v5e and v6e.
_FLAGS = {
    "v4": _ASYNC_GATHERS,
    "v5e": _OVERLAPPED_GATHERS | {_SCOPED_MEMORY: "98304"},
    "v5p": _OVERLAPPED_GATHERS | {_SCOPED_MEMORY: "61440"},
    "v6e": _OVERLAPPED_GATHERS | {_SCOPED_MEMORY: "98304"},
    "tpu7x": {_SCOPED_MEMORY: "61440"},  # its SparseCores gather by default
}
_LARGE_BLOCKS_NEED = 48 << 10  # KiB


def compiler_options() -> dict[str, str]:
    """This chip's flags, except those that the user has set."""
    users = _users_flags()
    flags = {name: value for name, value in _FLAGS.get(kind_of(device_kind()), {}).items() if name not in users}
    return {name: value for name, value in flags.items() if is_assumed() or _is_accepted(name, value)}


def takes_large_blocks() -> bool:
    """Otherwise, a kernel keeps within the 16 MiB that every TPU allows it."""
    return int((_users_flags() | compiler_options()).get(_SCOPED_MEMORY) or 0) >= _LARGE_BLOCKS_NEED


def _users_flags() -> dict[str, str]:
    given = " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    return dict(re.findall(r"--(\w+)=?(\S*)", given))


@functools.cache
def _is_accepted(name: str, value: str) -> bool:
    """Flags come and go with libtpu's releases, and an unknown one would fail every program."""
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError as error:
        say(f"The TPU's compiler refused {name}={value}, so this run goes without it. {error!s:.200}")
        return False
    return True
