"""`opd plan`: whether a run fits some chips and what it costs there, from config files alone.

Every prompt and completion is taken to be as long as its limit.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import AbstractMesh

from opd_jax.checkpoints.resolve import resolve_architecture
from opd_jax.config import Config, MeshShape, load_config
from opd_jax.data.batch import Episode, row_length
from opd_jax.errors import UserError
from opd_jax.models.architecture import Architecture, Lora
from opd_jax.models.flops import Work, flops
from opd_jax.models.model import Model, is_adapter
from opd_jax.models.placement import choose_shape
from opd_jax.parallel.devices import assuming, round_up, tiles
from opd_jax.parallel.mesh import AXIS_NAMES, ROW_AXES, row_shards
from opd_jax.rollouts.cache import default_slots, slot_bytes
from opd_jax.rollouts.decode import sampling_targets
from opd_jax.studies.footprint import activation_bytes, device_bytes_of
from opd_jax.training.checks import check_config

GIB = 1 << 30


class Chip(NamedTuple):
    platform: str
    memory: float  # bytes that JAX can use; on a GPU it takes 75% unless told otherwise
    flops: float  # dense bfloat16, per second
    bandwidth: float  # bytes per second


CHIPS = {
    "v4": Chip("tpu", 32e9, 275e12, 1200e9),
    "v5e": Chip("tpu", 16e9, 197e12, 819e9),
    "v5p": Chip("tpu", 95e9, 459e12, 2765e9),
    "v6e": Chip("tpu", 32e9, 918e12, 1638e9),
    "a100": Chip("gpu", 0.75 * 80 * GIB, 312e12, 2039e9),
    "h100": Chip("gpu", 0.75 * 80 * GIB, 989e12, 3350e9),
    "h200": Chip("gpu", 0.75 * 141e9, 989e12, 4800e9),
}


@dataclass(frozen=True)
class Plan:
    kind: str
    chips: int
    mesh: MeshShape
    slots: int  # on each row shard
    row_length: int
    memory: dict[str, int]  # bytes on each device, by part
    flops: dict[str, int]  # per step, by phase
    seconds: dict[str, float]  # at the least, likewise
    advice: tuple[str, ...] = ()  # changes that, together, make it fit

    @property
    def peak(self) -> int:
        """Sampling and the update take turns."""
        sampling, updating = self.memory["sampler"] + self.memory["cache"], self.memory["activations"]
        return sum(self.memory.values()) - min(sampling, updating)

    @property
    def fits(self) -> bool:
        return self.peak <= CHIPS[self.kind].memory

    def __str__(self) -> str:
        mesh = " x ".join(f"{axis} {size}" for axis, size in self.mesh)
        lines = [f"{self.chips} {self.kind} chips as {mesh}"]
        lines += [f"Each row shard samples in {self.slots} slots, and trains on {self.row_length:,} tokens at a time."]
        lines += [
            "",
            "Memory per device",
            *(f"  {part:<12}{size / GIB:9.2f} GiB" for part, size in self.memory.items()),
        ]
        lines += [f"  {'peak':<12}{self.peak / GIB:9.2f} GiB of {CHIPS[self.kind].memory / GIB:.2f}"]
        lines += ["", "One step, with every sequence at its length limit"]
        phases = {phase: (self.flops[phase], self.seconds[phase]) for phase in self.flops}
        phases["total"] = (sum(self.flops.values()), sum(self.seconds.values()))
        lines += [f"  {phase:<12}{count:9.2e} FLOPs, at least {time:,.1f} s" for phase, (count, time) in phases.items()]
        verdict = f"It does not fit. It would with {' and '.join(self.advice)}." if self.advice else "It does not fit."
        return "\n".join([*lines, "", "It fits." if self.fits else verdict])


def plan(config: Config, devices: str) -> Plan:
    """`devices` is KIND:COUNT, counted in chips: Google's v5p-64 is v5p:32."""
    kind, _, count = devices.lower().partition(":")
    if kind not in CHIPS or not count.isdecimal() or not 0 < int(count) <= 1 << 16:
        raise UserError(f"--devices takes KIND:COUNT, such as v5p:32, with a kind from {', '.join(CHIPS)}.")
    check_config(config, needs_data=False)
    names = [config.student.model, *(source.teacher for source in config.sources.values() if source.teacher)]
    architectures = {name: resolve_architecture(name) for name in names}
    with assuming(CHIPS[kind].platform):
        result = estimate(config, architectures, kind, int(count))
        return result if result.fits else replace(result, advice=_advise(config, architectures, result))


def estimate(config: Config, architectures: dict[str, Architecture], kind: str, chips: int) -> Plan:
    chip = CHIPS[kind]
    shape = choose_shape(config.mesh, chips, chip.memory, list(architectures.values()))
    mesh: Any = AbstractMesh((shape.data, shape.fsdp, shape.tensor), AXIS_NAMES)

    def abstract(name: str, rank: int, storage: str) -> Model:
        spec = architectures[name]
        model = Model({}, spec, Lora(rank, 1, spec.matrices) if rank else None, config.dtype, mesh)
        adapter: Any = {key: value for key, value in model.shapes("float32").items() if is_adapter(key)}
        return model.with_weights(model.shapes(storage) | adapter)

    student = abstract(config.student.model, config.lora.rank, config.dtype if config.lora.rank else "float32")
    teachers = {
        source.teacher: abstract(source.teacher, 0, config.dtype)
        for source in config.sources.values()
        if source.teacher
    }
    separate = [model for name, model in teachers.items() if not (student.lora and name == config.student.model)]

    share, samples = config.batch.rollout_share, config.batch.samples_per_prompt
    prompt = max(source.max_prompt_tokens for source in config.sources.values())
    sampled, fixed = (
        prompt + config.sampling.max_new_tokens,
        max(source.max_tokens for source in config.sources.values()),
    )
    length = row_length(max(sampled - 1 if share else 0, fixed - 1 if share < 1 else 0), config.batch.micro_tokens)
    groups = round(share * config.batch.prompts)
    queued = math.ceil(groups * samples / row_shards(mesh))
    capacity = round_up(prompt, tiles().prefill) + config.sampling.max_new_tokens
    slots = min(config.sampling.slots or default_slots(student, capacity, chip.memory), queued)

    trainable = device_bytes_of(student.trainable.values())
    memory = {
        "weights": device_bytes_of(student.weights.values()),
        "gradients": trainable,
        "optimizer": 2 * trainable,
        "teacher": sum(device_bytes_of(model.weights.values()) for model in separate),
        "sampler": device_bytes_of(sampling_targets(student).values()) * bool(slots),
        "cache": slots * slot_bytes(student, capacity) + slot_bytes(student, prompt) * bool(slots),
        "activations": activation_bytes(student, list(teachers.values()), length, config.remat),
    }

    def work(count: int, prompt: int, total: int) -> Work:
        return Work.of([Episode(np.zeros(prompt), np.zeros(total - prompt), False)] * count)

    def cost(model: Model, backward: bool = False) -> int:
        rollouts = groups * flops(model, work(samples, prompt, sampled), backward)
        return rollouts + (config.batch.prompts - groups) * flops(model, work(1, 1, fixed), backward)

    counts = {
        "sample": groups * flops(student, work(samples, prompt, sampled)),
        "score": max(map(cost, teachers.values()), default=0),
        "update": cost(student, backward=True),
    }
    seconds = {phase: count / (mesh.size * chip.flops) for phase, count in counts.items()}
    if slots:  # each token reads the weights in use, and its sequence's cache
        experts = student.architecture.experts
        weights = device_bytes_of(student.shapes(config.dtype, ROW_AXES).values())
        weights = int(weights * (experts.active / experts.total if experts else 1))
        read = weights * math.ceil(queued / slots) + queued * slot_bytes(student, (prompt + sampled) // 2)
        seconds["sample"] = max(seconds["sample"], config.sampling.max_new_tokens * read / chip.bandwidth)
    return Plan(kind, chips, shape, slots, length, memory, counts, seconds)


def _advise(config: Config, architectures: dict[str, Architecture], given: Plan) -> tuple[str, ...]:
    """Tries the changes that leave the experiment as it is, keeping each that helps; then again with more chips."""
    free_mesh = {f"mesh.{axis}": 0 for axis, size in config.mesh if size}

    def attempt(changes: dict[str, Any], chips: int) -> Plan:
        return estimate(load_config(config, changes), architectures, given.kind, chips)

    for chips in (given.chips << doublings for doublings in range(8)):
        changes: dict[str, Any] = dict(free_mesh)
        best = attempt(changes, chips)
        options = [("remat", True), ("batch.micro_tokens", 1024)]
        options += [("mesh.tensor", size) for size in (2, 4, 8, 16) if chips % size == 0]
        options += [("sampling.slots", size) for size in (64, 16, 4, 1)]
        for key, value in options:
            if not best.fits and (tried := attempt(changes | {key: value}, chips)).peak < 0.99 * best.peak:
                best, changes = tried, changes | {key: value}
        if best.fits:
            more = [f"--devices {given.kind}:{chips}"] if chips > given.chips else []
            return (*more, *(f"--config.{key}={value}" for key, value in changes.items()))
    return ()
