"""`opd plan`: whether a run fits some chips and what it costs there, from config files alone.

Every prompt is taken to be as long as its limit, and so is every completion, unless their lengths are given.
"""

import functools
import re
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opd_jax.checkpoints.resolve import resolve_architecture
from opd_jax.checkpoints.run import Run
from opd_jax.config import Config, load_config
from opd_jax.errors import MeaninglessError, UserError
from opd_jax.parallel.chips import CHIPS, GIB, MEMORY_MARGIN
from opd_jax.parallel.devices import assuming
from opd_jax.parallel.mesh import describe_mesh
from opd_jax.planning.abstract import Architectures, Named
from opd_jax.planning.costs import Costs, Lengths, best_costs, usable_bytes
from opd_jax.planning.lengths import LogNormal
from opd_jax.runs.checks import check_config
from opd_jax.runs.parts import optimizer_of
from opd_jax.studies.compiler import compiled_bytes

_ADVISED_RANK = 32
_RECENT_STEPS = 10  # of a run, whose lengths are taken
_SAVINGS: list[dict[str, Any]] = [
    {"sampling.carry_over": 1},
    {"sampling.carry_over": 4},
    {"sampling.random_cut": True},
    {"sampling.cache_dtype": "int8"},
    {"sampling.carry_over": 4, "sampling.random_cut": True},
]


@dataclass(frozen=True)
class Plan(Costs):
    kind: str
    chips: int
    compiled: dict[str, int] | None = None  # the real compiler's bytes on each device, by phase
    advice: tuple[str, ...] = ()  # changes that, together, make it fit and leave the experiment as it is
    lora_advice: tuple[str, ...] = ()  # changes that make it fit these chips, with an adapter
    lengths: LogNormal | None = None  # of the completions
    estimate_savings: Callable[[], dict[str, dict[str, float]]] = field(default=dict, compare=False)
    served_advice: tuple[str, ...] = ()  # those that do so with the teacher on other machines

    @functools.cached_property
    def savings(self) -> dict[str, dict[str, float]]:
        """For other ways of sampling, the seconds by phase. Each takes as long to estimate as the plan itself."""
        return self.estimate_savings()

    @property
    def slots(self) -> int:
        return self.sampler.shape.slots if self.sampler else 0

    @property
    def fits(self) -> bool:
        """With a margin for the estimate's own error."""
        chip = CHIPS[self.kind]
        return self.peak <= usable_bytes(chip) and max((self.compiled or {}).values(), default=0) <= chip.memory

    def as_dict(self) -> dict[str, Any]:
        """What `--out` writes."""
        values = {
            "devices": f"{self.kind}:{self.chips}",
            "fits": self.fits,
            "peak_bytes": self.peak,
            "device_bytes": int(CHIPS[self.kind].memory),
            "memory": self.memory,
            "mesh": self.mesh.model_dump(),
            "sampler": self.sampler and self.sampler.shape._asdict() | self.sampler.counts._asdict(),
            "row_length": self.row_length,
            "offload": self.offload,
            "flops": self.flops,
            "seconds": self.seconds,
            "lengths": self.lengths and self.lengths._asdict(),
            "savings": self.savings,
            "advice": self.advice,
            "lora_advice": self.lora_advice,
            "served_advice": self.served_advice,
        }
        if self.compiled:
            values |= {"compiled_peak_bytes": max(self.compiled.values()), "compiled_bytes": self.compiled}
        return values

    def __str__(self) -> str:
        parts = self._meshes(), self._memory(), self._step(), self._savings(), self._verdict()
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _meshes(self) -> list[str]:
        mesh = describe_mesh(self.mesh.model_dump())
        lines = [f"{self.chips} {self.kind} chips as {mesh}, training on {self.row_length:,} tokens a row"]
        if self.sampler:
            shape = self.sampler.shape
            cache = f"{shape.slots} slots and a {shape.dtype} cache of {shape.pages * shape.page:,} tokens"
            lines.append(f"They sample as data {shape.copies} x tensor {shape.tensor}, each copy with {cache}")
        return lines

    def _memory(self) -> list[str]:
        lines = [f"Memory per device, while {self.fullest}"]
        lines += [f"  {part:<13}{size / GIB:9.2f} GiB" for part, size in self.memory.items()]
        lines.append(f"  {'peak':<13}{self.peak / GIB:9.2f} GiB of {CHIPS[self.kind].memory / GIB:.2f}")
        for phase in self.by_phase.keys() - {self.fullest}:
            lines.append(f"While {phase}, it is {self.bytes_while(phase) / GIB:.2f} GiB.")
        if self.offload:
            lines.append("The optimizer's state and any teacher wait in host memory while sampling.")
        if self.compiled:
            found = " and ".join(f"{size / GIB:.2f} GiB while {phase}" for phase, size in self.compiled.items())
            lines.append(f"The compiler needs {found}.")
        return lines

    def _step(self) -> list[str]:
        phases = {phase: (self.flops[phase], self.seconds[phase]) for phase in self.flops}
        phases["total"] = (sum(self.flops.values()), sum(self.seconds.values()))
        lines = ["One step, with every sequence at its length limit. --lengths gives shorter ones"]
        if self.lengths:
            lines = ["One step, with completions of median length {:,.0f} and sigma {:.1f}".format(*self.lengths)]
        lines += [f"  {phase:<12}{count:9.2e} FLOPs, {time:,.1f} s" for phase, (count, time) in phases.items()]
        return [*lines, f"Times are at {CHIPS[self.kind].rates.source}. The links' rates are assumed."]

    def _savings(self) -> list[str]:
        lines = ["With other settings: seconds to sample, and in all. They also change what is learnt"]
        for settings, seconds in self.savings.items():
            total, now = sum(seconds.values()), sum(self.seconds.values())
            lines.append(f"  {seconds['sample']:9,.1f} {total:9,.1f}  {now / total:4.1f}x  {settings}")
        return lines if self.savings else []

    def _verdict(self) -> list[str]:
        if self.fits:
            return ["It fits."]
        lines = ["It does not fit."]
        if usable_bytes(CHIPS[self.kind]) < self.peak <= CHIPS[self.kind].memory:
            lines = [f"It does not fit with the {MEMORY_MARGIN:.0%} to spare that this estimate needs."]
        if self.advice:
            lines.append(f"It would with {' and '.join(self.advice)}.")
        if self.lora_advice:
            lines.append(f"With LoRA, it would on these chips: {' and '.join(self.lora_advice)}.")
        if self.served_advice:
            lines.append(f"With a served teacher, it would on these chips: {' and '.join(self.served_advice)}.")
        return lines


def plan(config: Config, devices: str, compile: bool = False, lengths: str | Path | float = "") -> Plan:
    """`devices` is KIND:COUNT, counted in chips: Google's v5p-64 is v5p:32. `compile` also asks the real compiler.

    `lengths` are the completions': MEDIAN, MEDIAN,SIGMA, or a run whose latest steps show them.
    """
    kind, _, count = devices.lower().partition(":")
    if kind not in CHIPS or not count.isdecimal() or not 0 < int(count) <= 1 << 16:
        raise UserError(f"--devices takes KIND:COUNT, such as v5p:32, with a kind from {', '.join(CHIPS)}.")
    check_config(config, needs_data=False)
    architectures = read_architectures(config)
    result = _estimate(config, architectures, kind, int(count), _read_lengths(str(lengths)) if lengths else None)
    if not result.fits:
        result = _with_advice(config, architectures, result)
    if compile:
        result = replace(result, compiled=compiled_bytes(config, architectures, result, kind, result.chips))
    if result.fits and config.batch.rollout_share:
        result = replace(result, estimate_savings=functools.partial(_savings, config, architectures, result))
    return result


def read_architectures(config: Config) -> Architectures:
    def named(model: str) -> Named:
        return Named(model, resolve_architecture(model))

    local = [source.teacher for source in config.sources.values() if source.teacher and not source.teacher_url]
    references = {name: named(model) for name, model in config.references.items()}
    return Architectures(named(config.student.model), list(map(named, dict.fromkeys(local))), references)


def _read_lengths(given: str) -> LogNormal:
    if re.fullmatch(r"[\d.]+(, *[\d.]+)?", given):
        with suppress(ValueError):
            spread = LogNormal(*map(float, given.split(",")))
            if spread.median >= 1 and spread.sigma <= 4:
                return spread
    run = Run(given)
    steps = [line for line in run.metrics() if line.get("rollout_share")][-_RECENT_STEPS:] if run.exists else []
    if not steps:
        raise UserError("--lengths takes MEDIAN or MEDIAN,SIGMA, such as 5000,0.8, or a run that has sampled.")
    mean, truncated = (
        statistics.mean(line[name] for line in steps) for name in ("completion_length", "truncated_share")
    )
    return LogNormal.fitted(mean, truncated, run.record["sampling"]["max_new_tokens"])


def _savings(config: Config, architectures: Architectures, given: Plan) -> dict[str, dict[str, float]]:
    """On the mesh that was chosen, for each change that this run allows."""
    mesh = {f"mesh.{axis}": size for axis, size in given.mesh}
    savings = {}
    for changes in _SAVINGS:
        with suppress(MeaninglessError):
            if (changed := load_config(config, changes)).sampling.model_dump() != config.sampling.model_dump():
                check_config(changed, needs_data=False)
                other = _estimate(load_config(changed, mesh), architectures, given.kind, given.chips, given.lengths)
                savings[" ".join(f"{key}={value}" for key, value in changes.items())] = other.seconds
    return savings


def _estimate(
    config: Config, architectures: Architectures, kind: str, chips: int, spread: LogNormal | None = None
) -> Plan:
    share, new_tokens = config.batch.rollout_share, config.sampling.max_new_tokens
    prompt = max(source.max_prompt_tokens for source in config.sources.values())
    text = max(source.max_tokens for source in config.sources.values()) if share < 1 else 1
    lengths = Lengths(prompt, text, text - 1, prompt)
    if share:
        completions = tuple(spread.sample(new_tokens).tolist()) if spread else ()
        lengths = Lengths(prompt, text, max(text, prompt + new_tokens) - 1, prompt, completions)
    with assuming(CHIPS[kind].platform, CHIPS[kind].capability, CHIPS[kind].names[0]):
        costs = best_costs(config, optimizer_of(config), architectures, lengths, CHIPS[kind], chips)
        return Plan(**vars(costs), kind=kind, chips=chips, lengths=spread)


def _with_advice(config: Config, architectures: Architectures, given: Plan) -> Plan:
    def remedy(
        chips: int, changes: dict[str, Any], architectures: Architectures = architectures
    ) -> tuple[str, ...] | None:
        """Tries the settings that leave the experiment as it is, and keeps each that helps."""
        chosen = {f"mesh.{axis}": size for axis, size in config.mesh}
        chosen |= {"sampling.tensor": config.sampling.tensor, "sampling.slots": config.sampling.slots}
        changes = changes | {key: 0 for key, value in chosen.items() if value}
        best = _estimate(load_config(config, changes), architectures, given.kind, chips)
        for key, value in (("remat", True), ("batch.micro_tokens", 1024)):
            if not best.fits:
                tried = _estimate(load_config(config, changes | {key: value}), architectures, given.kind, chips)
                if tried.peak < best.peak:
                    best, changes = tried, changes | {key: value}
        more = [f"--devices {given.kind}:{chips}"] if chips > given.chips else []
        return (*more, *(f"--config.{key}={value}" for key, value in changes.items())) if best.fits else None

    remedies = (remedy(given.chips << doublings, {}) for doublings in range(8))
    advice = next(filter(None, remedies), ())
    lora_advice = None if config.lora.rank else remedy(given.chips, {"lora.rank": _ADVISED_RANK})
    served = _serving(config)
    served_advice = served and remedy(given.chips, served, read_architectures(load_config(config, served)))
    return replace(given, advice=advice, lora_advice=lora_advice or (), served_advice=served_advice or ())


def _serving(config: Config) -> dict[str, Any]:
    """The changes that move the teacher behind a server, if the run can do with one. They keep its loss if it can."""
    if config.teacher.model and not config.teacher.url:
        for loss in ({}, {"loss.name": "sampled_reverse_kl"}):
            changes = {"teacher.url": "http://HOST:8000"} | loss
            with suppress(UserError):
                check_config(load_config(config, changes), needs_data=False)
                return changes
    return {}
