"""Several hosts running one program: starting them, and agreeing on things.

With one host, each function here does the obvious thing without communicating.
"""

import json
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from opd_jax.console import console
from opd_jax.errors import Interrupted, SharedError, SharedTemporaryError, UserError, is_temporary

Value = TypeVar("Value")


def connect(coordinator: str = "", processes: int | None = None, process_id: int | None = None) -> None:
    """Joins the other hosts: as the arguments say, or as JAX finds them on Cloud TPU and under Slurm's srun."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    if any((coordinator, processes is not None, process_id is not None)):
        if not coordinator or processes is None or process_id is None or not 0 <= process_id < processes:
            raise UserError("Give all of --coordinator HOST:PORT, --processes N and a --process-id from 0 to N - 1.")
        loopback = coordinator.startswith(("127.", "localhost:"))
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if loopback else None,
        )
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        jax.distributed.initialize(**_slurm_devices())
    elif find_spec("libtpu") and "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu"):
        with suppress(ValueError):  # the library is installed, but this is no Cloud TPU
            jax.distributed.initialize()
    else:
        return
    console.quiet = not is_leader()


def _slurm_devices() -> dict[str, Any]:
    """JAX takes one GPU for each task, however many there are. This shares out all of a node's."""
    visible = len([name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name])
    on_node = int(os.environ.get("SLURM_GPUS_ON_NODE", visible))
    if not (visible or on_node) or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return {}
    tasks = math.ceil(int(os.environ["SLURM_STEP_NUM_TASKS"]) / int(os.environ.get("SLURM_STEP_NUM_NODES", "1")))
    if 0 < visible < max(on_node, tasks):  # Slurm has given this task its own
        return {"local_device_ids": list(range(visible))}
    if on_node % tasks:
        raise UserError(f"{tasks} tasks cannot share a node's {on_node} GPUs evenly. Change --ntasks-per-node.")
    first = int(os.environ["SLURM_LOCALID"]) * on_node // tasks
    return {"local_device_ids": list(range(first, first + on_node // tasks))}


def is_leader() -> bool:
    """The host that writes logs and results."""
    return jax.process_index() == 0


def gather(value: Value) -> list[Value]:
    """Every host's `value`, which must be plain JSON. All hosts must call this together."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(json.dumps(value, default=str).encode(), np.uint8)
    size = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    # Few sizes, so few compilations. JSON ignores the spaces.
    padded = np.pad(data, (0, max(4096, 1 << size.bit_length()) - len(data)), constant_values=ord(" "))
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def on_leader(action: Callable[[], Value]) -> Value:
    """Runs `action` on the leader. Every host gets its result, or its error."""
    if jax.process_count() == 1:
        return action()
    try:
        outcome: dict[str, Any] = {"result": action() if is_leader() else None}
    except (UserError, OSError) as error:
        outcome = _described(error)
    outcome = gather(outcome)[0]
    if "error" in outcome:
        raise _shared(outcome)
    return outcome["result"]


def together(action: Callable[[], Value]) -> Value:
    """Runs `action` on every host. If it fails or is interrupted on one, it does on all."""
    if jax.process_count() == 1:
        return action()
    failure: dict[str, Any] = {}
    try:
        result = action()
    except Interrupted as stop:
        failure = {"signal": stop.signal_number}
    except (UserError, OSError) as error:
        failure = _described(error)
    first = next(filter(None, gather(failure)), None)
    if first:
        raise Interrupted(first["signal"]) if "signal" in first else _shared(first)
    return result


def _described(error: Exception) -> dict[str, Any]:
    return {"error": str(error), "temporary": is_temporary(error)}


def _shared(failure: dict[str, Any]) -> SharedError:
    return (SharedTemporaryError if failure["temporary"] else SharedError)(failure["error"])


def check_agreement(facts: Mapping[str, Any]) -> None:
    """Hosts that differ would each do their part of another job, and no error would show it."""
    first, *others = gather(dict(facts))
    for host, other in enumerate(others, 1):
        for key in sorted(first.keys() | other.keys()):
            if first.get(key) != other.get(key):
                raise SharedError(
                    f"The hosts differ: {key} is {first.get(key)!r:.200} on host 0 and {other.get(key)!r:.200} on "
                    f"host {host}. Give every host the same command, files and version."
                )
