"""opd_jax's side of compare.py, and the machine's ceilings."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
from timing import best_seconds

from opd_jax import load_config
from opd_jax.files import write_json
from opd_jax.parallel.devices import on_cpu
from opd_jax.parallel.products import product
from opd_jax.runs.setup import assemble, set_up


def peak_gb() -> float:
    """Of the device, or on CPU of this process. Unlike getrusage's, this peak is not inherited from the parent."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e9
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def ceilings() -> dict[str, float]:
    size = 2048 if on_cpu() else 8192
    matrix, vector = jnp.ones((size, size), jnp.bfloat16), jnp.ones(1 << 28)
    return {
        "matrix_flops": 2 * size**3 / best_seconds(lambda x: product("ij,jk->ik", x, x, "bfloat16"), matrix),
        "bandwidth": vector.nbytes / best_seconds(lambda x: x.reshape(1024, -1).sum(1), vector),
    }


def run_steps(settings: dict, numbers: Iterable[int]) -> Iterator[tuple[dict, int]]:
    """Each step's metrics, and the least that its decoding must read: the weights each tick, and each cache."""
    setup = set_up(load_config("distill", settings))
    step, state = assemble(setup)
    spec = state.student.architecture
    weights = 2 * sum(weight.size for weight in state.student.weights.values())
    token = 2 * 2 * spec.attention_layers * spec.kv_heads * spec.head_dim
    for number in numbers:
        state, outcome = step(state, number)
        metrics = step.metrics(state, outcome, list(setup.config.sources))
        lengths = [(len(each.episode.prompt), len(each.episode.completion)) for each in outcome.examples]
        read = weights * max(new for _, new in lengths) + token * sum(new * (old + new // 2) for old, new in lengths)
        yield metrics, read


def main(work: dict, out: Path) -> None:
    compiling = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds) if event.endswith("backend_compile_duration") else None
    )
    settings = {"student.model": work["student"], "teacher.model": work["teacher"], "data.path": work["data"]}
    settings |= {
        "batch.prompts": work["prompts"],
        "batch.samples_per_prompt": work["samples"],
        "loss.name": "reverse_kl",
    }
    settings |= {"sampling.max_new_tokens": work["new_tokens"], "optimizer.learning_rate": 1e-5}
    steps = []
    for metrics, read in run_steps(settings, range(1, work["steps"] + 1)):
        steps.append({key: metrics[key] for key in metrics if key.endswith("_seconds") or key.startswith("flops_")})
        steps[-1] |= {"tokens": metrics["tokens"], "decode_bytes": read}
    write_json(out, {"steps": steps, "peak_gb": peak_gb(), "compile_seconds": sum(compiling)} | ceilings())


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
