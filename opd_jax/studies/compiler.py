"""`opd plan --compile`: XLA's own compiler for some chips, on a machine that need not have them.

It runs in a process of its own, which opens no accelerator and whose traces reach nothing else.
"""

import json
import math
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import jax
from jax.experimental import topologies

from opd_jax.config import Config
from opd_jax.errors import UserError
from opd_jax.parallel.chips import CHIPS, GPU_SHARE
from opd_jax.parallel.devices import assuming, divide_up
from opd_jax.parallel.mesh import device_bytes_of, make_mesh
from opd_jax.planning.abstract import Architectures, abstract_models
from opd_jax.planning.costs import Costs
from opd_jax.rollouts.weights import layer_part, lends_frozen, outer_part
from opd_jax.studies.programs import sampling_programs, updating_programs

ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",
    "JAX_ENABLE_COMPILATION_CACHE": "0",
}
# Multiprocessors, KiB of shared memory in each, MiB of L2, and GHz.
_GPUS = {
    "a100": (108, 164, 40, 1.41),
    "h100": (132, 228, 50, 1.98),
    "h200": (132, 228, 50, 1.98),
    "b200": (148, 228, 126, 1.96),
}
_TPU_AXES = {"v4": 3, "v5p": 3, "v5e": 2, "v6e": 2, "tpu7x": 3}


def compiled_bytes(config: Config, architectures: Architectures, costs: Costs, kind: str, chips: int) -> dict[str, int]:
    """The peak on each device while sampling, and while updating."""
    extra, modules = ("cuda", ("jax_cuda12_plugin", "jax_cuda13_plugin")) if kind in _GPUS else ("tpu", ("libtpu",))
    if not any(map(find_spec, modules)):
        raise UserError(
            f'--compile needs the compiler for {kind}, though no such chip: pip install "opd_jax[{extra}]".'
        )
    job = pickle.dumps((config, architectures, costs, kind, chips))
    result = subprocess.run(
        [sys.executable, "-m", __name__], input=job, capture_output=True, env=os.environ | ENVIRONMENT
    )
    if result.returncode:
        raise UserError(f"Compiling for {kind}:{chips} failed:\n{result.stderr.decode()[-2000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def measure(config: Config, architectures: Architectures, costs: Costs, kind: str, chips: int) -> dict[str, int]:
    """Each program's own arguments, results and temporaries, plus the resident arrays that it is not handed."""
    with absent_devices(kind, chips) as devices:
        mesh = make_mesh(**costs.mesh.model_dump(), devices=devices)
        models = abstract_models(config, architectures, mesh)
        phases = {"updating": updating_programs(config, models, costs.row_length)}
        if costs.sampler:
            phases["sampling"] = sampling_programs(config, models, costs.sampler.shape)
        teacher, updating = models.largest_teacher, costs.by_phase["updating"]
        student, masters = device_bytes_of(models.student), device_bytes_of(models.student.trainable)
        lent = device_bytes_of(models.student.frozen) if lends_frozen(models.student) else 0
        copied = costs.sampler.memory["sampler"] if costs.sampler else 0  # which waits beside the last part
        working = updating.get("working copy", 0)
        handed = {
            "copy": device_bytes_of(layer_part(models.student, 0)) - copied,
            "copy the rest": device_bytes_of(outer_part(models.student)) - copied,
            **dict.fromkeys(("empty", "prefill", "decode", "tail"), lent),
            "score": device_bytes_of(teacher) - updating["gradients"] - working,  # which wait beside it
            # This is the program with our own attention. Long rows take cuDNN's, and its workspace too.
            "update": student
            - masters * bool(working)
            + device_bytes_of([model.head for model in (teacher, *models.references.values()) if model])
            - updating.get("cuDNN", 0),
            "apply": masters * (2 if config.teacher.ema else 1) + costs.resident["optimizer"],
        }

        def peak(phase: str) -> int:
            resident = sum(costs.by_phase[phase].get(part, size) for part, size in costs.resident.items())
            programs = phases[phase].items()
            return max(resident - handed.get(name, 0) + program_bytes(x.lower().compile()) for name, x in programs)

        return {phase: peak(phase) for phase in phases}


def program_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes


@contextmanager
def absent_devices(kind: str, chips: int) -> Iterator[Sequence[Any]]:
    """Devices that programs can be compiled for, and not run on."""
    if kind not in _GPUS:
        torus = _torus(divide_up(chips, 2) if kind == "tpu7x" else chips, _TPU_AXES[kind])  # two devices to a chip
        with assuming("tpu", device_kind=CHIPS[kind].names[0]):
            yield topologies.get_topology_desc(f"{kind}:{torus}", "tpu").devices
        return
    node = CHIPS[kind].node
    nodes = f"{divide_up(chips, node)}x1x{min(chips, node)}"
    devices = topologies.get_topology_desc(platform="cuda", target_config=_describe_gpu(kind), topology=nodes).devices
    with assuming("gpu", CHIPS[kind].capability), jax.default_device(devices[0]):
        yield devices


def _torus(chips: int, axes: int) -> str:
    """The squarest slice, such as 2x4 or 4x4x4."""
    sides: list[int] = []
    for left in range(axes, 0, -1):
        rest = chips // math.prod(sides)
        sides.append(max(side for side in range(1, rest + 1) if rest % side == 0 and side**left <= rest))
    return "x".join(map(str, sides[::-1] if chips == 4 else sides))  # one host's chips are 2x2x1


def _describe_gpu(kind: str) -> str:
    """As XLA's GpuTargetConfigProto."""
    capability, (cores, shared, l2, clock) = CHIPS[kind].capability, _GPUS[kind]
    extension = "feature_extension: ACCELERATED_FEATURES" if capability >= 9 else ""
    device = {
        "core_count": cores,
        "fpus_per_core": 128 if capability >= 9 else 64,
        "clock_rate_ghz": clock,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 1 << 16,
        "registers_per_core_limit": 1 << 16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": (shared - 1) << 10,
        "shared_memory_per_core": shared << 10,
        "l2_cache_size": l2 << 20,
        "memory_bandwidth": int(CHIPS[kind].bandwidth),
        "device_memory_size": int(CHIPS[kind].memory / GPU_SHARE),
        "cuda_compute_capability": f"{{ major: {capability} {extension} }}",
    }
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    return (
        f'platform_name: "CUDA" device_description_str: "NVIDIA {kind.upper()}" gpu_device_info {{ {fields} }} '
        "runtime_version { major: 12 minor: 9 } dnn_version_info { major: 9 minor: 10 }"
    )


def main() -> None:
    config, architectures, costs, kind, chips = pickle.load(sys.stdin.buffer)
    print(json.dumps(measure(config, architectures, costs, kind, chips)))


if __name__ == "__main__":
    main()
