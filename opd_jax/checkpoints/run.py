"""A run directory: config.json, metrics.jsonl, samples/, evaluations/ and checkpoints/."""

import itertools
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from opd_jax.checkpoints.store import FORMAT_VERSION, clear_unfinished, saved_steps
from opd_jax.config import Config, flatten
from opd_jax.errors import UserError
from opd_jax.files import append, json_line, location, read_json, replacing, write_json

_PACKAGES = ("opd_jax", "jax", "flax", "optax", "orbax-checkpoint", "transformers")
# Settings that may change on resuming. Models and data are compared by content, so they may move.
_FREE = (
    "steps",
    "remat",
    "attention",
    "mesh.",
    "checkpoint.",
    "logging.",
    "eval.",
    "batch.micro_tokens",
    "sampling.slots",
    "sampling.cache_tokens",
    "sampling.tensor",
)
_LOCATIONS = (".model", ".path", ".teacher", ".template")


def experiment_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The flat settings that decide what is learnt, from a config.json."""
    flat = flatten({key: value for key, value in config.items() if key in Config.model_fields})
    return {key: value for key, value in flat.items() if not key.startswith(_FREE) and not key.endswith(_LOCATIONS)}


class Run:
    def __init__(self, path: str | Path):
        self.path = location(path)
        self.config_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"

    @property
    def exists(self) -> bool:
        return self.config_file.is_file() and "format_version" in read_json(self.config_file)

    @property
    def last_step(self) -> int:
        """Of the latest checkpoint, or 0."""
        return max(saved_steps(self.path), default=0)

    def metrics(self) -> list[dict[str, Any]]:
        """A last line that a crash cut short is left out."""
        lines = self.metrics_file.read_bytes().split(b"\n")[:-1] if self.metrics_file.exists() else []
        return [json.loads(line) for line in lines if line.strip()]

    def check(self, config: Config, inputs: dict[str, str]) -> None:
        """Refuses a folder that holds anything but this same experiment. `inputs` are fingerprints by setting."""
        if not self.exists:
            ours = (self.config_file, self.metrics_file, *(self.path / name for name in ("samples", "checkpoints")))
            if self.path.is_file() or any(path.exists() for path in ours):
                raise UserError(f"{self.path} holds other files than a run's. Choose another --workdir.")
            return
        if not self.last_step and not self.metrics():
            return
        saved = read_json(self.config_file)
        before = flatten(Config().model_dump()) | experiment_settings(saved)  # a newer setting had its default
        now = experiment_settings(_record(config))
        changes = [
            f"{key} was {before.get(key)!r}, and is now {value!r}"
            for key, value in now.items()
            if before.get(key) != value
        ]
        changes = changes or [
            f"the content of {key} has changed"
            for key in sorted(inputs.keys() | saved["inputs"].keys())
            if inputs.get(key) != saved["inputs"].get(key)
        ]
        if changes:
            raise UserError(
                f"{self.path} holds another experiment: {'; '.join(changes)}. Choose another --workdir; "
                f"to go on from its weights there, set student.model={self.path}."
            )

    def start(self, config: Config, inputs: dict[str, str]) -> None:
        """Records the config, and forgets what happened after the latest checkpoint, since it will happen again."""
        versions = {package: version(package) for package in _PACKAGES}
        write_json(
            self.config_file,
            {"format_version": FORMAT_VERSION, **_record(config), "inputs": inputs, "versions": versions},
        )
        clear_unfinished(self.path)
        step = self.last_step
        kept = [line for line in self.metrics() if line["step"] <= step]
        with replacing(self.metrics_file) as file:
            file.writelines(map(json_line, kept))
        for path in itertools.chain(self.path.glob("samples/*.jsonl"), self.path.glob("evaluations/*/*.json")):
            if path.stem.isdecimal() and (int(path.stem) > step or not step):
                path.unlink()

    def log(self, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        if samples:
            with replacing(self.path / "samples" / f"{metrics['step']}.jsonl") as file:
                file.writelines(map(json_line, samples))
        append(self.metrics_file, json_line(metrics))

    def evaluation_file(self, label: str, step: int) -> Path:
        return self.path / "evaluations" / label / f"{step}.json"


def find_runs(folder: str | Path) -> list[Run]:
    """The run in `folder`, or those of the sweep there."""
    top = Run(folder)
    runs = [top] if top.exists else [run for path in sorted(top.path.glob("*"), key=str) if (run := Run(path)).exists]
    if not runs:
        raise UserError(f"{folder} is neither a run nor a folder of runs.")
    return runs


def _record(config: Config) -> dict[str, Any]:
    """The config with each mixture entry's defaults filled in."""
    return config.model_dump() | {"mixture": {name: config.sources[name].model_dump() for name in config.mixture}}
