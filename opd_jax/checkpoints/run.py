"""A run directory: config.json, metrics.jsonl, samples/, evaluations/ and checkpoints/."""

import json
import re
import time
from pathlib import Path
from typing import Any

from opd_jax.checkpoints import retention, store
from opd_jax.console import say
from opd_jax.errors import UserError
from opd_jax.files import append, copy_file, json_line, location, make_folder, read_json, replacing


class Run:
    def __init__(self, path: str | Path):
        self.path = location(path)
        self.config_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"

    @property
    def exists(self) -> bool:
        return self.config_file.is_file() and "format_version" in read_json(self.config_file)

    @property
    def record(self) -> dict[str, Any]:
        """The settings, and what record.py adds to them. Empty before the run has started."""
        return read_json(self.config_file) if self.exists else {}

    @property
    def last_step(self) -> int:
        """Of the latest checkpoint, or 0."""
        return max(store.saved_steps(self.path), default=0)

    def metrics(self) -> list[dict[str, Any]]:
        """A last line that a crash cut short is left out."""
        lines = self.metrics_file.read_bytes().split(b"\n")[:-1] if self.metrics_file.exists() else []
        return [json.loads(line) for line in lines if line.strip()]

    def log(self, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        if samples:
            with replacing(self.path / "samples" / f"{metrics['step']}.jsonl") as file:
                file.writelines(map(json_line, samples))
        append(self.metrics_file, json_line(metrics))

    def evaluation_file(self, label: str, step: int) -> Path:
        return self.path / "evaluations" / label / f"{step}.json"

    def evaluation_files(self) -> list[Path]:
        """Those that `evaluation_file` could have named. The user may keep other files there."""
        files = sorted(self.path.glob("evaluations/*/*.json"), key=str)
        return [file for file in files if file.stem.isdecimal() and re.fullmatch(r".+-[0-9a-f]{4,}", file.parent.name)]

    def check_room(self, steps: int) -> None:
        """Refuses a folder in which training up to `steps` would cost the user anything."""
        store.check_path(self.path)
        if not self.exists:
            ours = (self.config_file, self.metrics_file, *(self.path / name for name in ("samples", "checkpoints")))
            if self.path.is_file() or any(path.exists() for path in ours):
                raise UserError(f"{self.path} holds other files than a run's. Choose another --workdir.")
            return
        for folder in store.in_the_way(self.path, range(self.last_step + 1, steps + 1)):
            raise UserError(f"{folder} is not a whole checkpoint of this run, and is where one may go. Move it away.")
        ended = retention.marked(self.path, "finished") or retention.marked(self.path, "needed")
        if self.record["format_version"] == 1:  # it has no marks
            ended = [line["step"] for line in self.metrics() if line["step"] == self.record["steps"]]
        if ended and not self.last_step and not store.unfinished(self.path):
            raise UserError(
                f"{self.path} holds the results of a run whose checkpoints have been removed. "
                "To train again, choose another --workdir."
            )

    def rewind(self) -> None:
        """What was logged after the latest checkpoint will happen again, so it is set aside."""
        store.clear_unfinished(self.path)
        step, lines = self.last_step, self.metrics()
        retention.forget(self.path, step)
        files = [self.path / "samples" / f"{line['step']}.jsonl" for line in lines if line["step"] > step]
        files += [file for file in self.evaluation_files() if int(file.stem) > step or not step]
        kept = [line for line in lines if line["step"] <= step]
        aside = self.path / "superseded" / f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**9:09}"
        for file in [self.metrics_file] * (len(kept) < len(lines)) + [file for file in files if file.exists()]:
            target = aside / str(file.relative_to(self.path))
            make_folder(target.parent)
            copy_file(file, target)
            if file != self.metrics_file:
                file.unlink()
        if aside.exists():
            say(f"What was logged after step {step} is now in {aside}.")
        with replacing(self.metrics_file) as metrics:
            metrics.writelines(map(json_line, kept))


def sweep_runs(folder: Path) -> list[Run]:
    """The runs directly inside `folder`."""
    return [run for path in sorted(folder.glob("*"), key=str) if (run := Run(path)).exists]


def find_runs(folder: str | Path) -> list[Run]:
    """The run in `folder`, or those of the sweep there."""
    top = Run(folder)
    runs = [top] if top.exists else sweep_runs(top.path)
    if not runs:
        raise UserError(f"{folder} is neither a run nor a folder of runs.")
    return runs
