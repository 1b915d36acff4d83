"""Runs that differ only in their seed, on the same data, models and code, are repeats of one experiment."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opd_jax.checkpoints.record import flat_settings
from opd_jax.checkpoints.run import Run, find_runs
from opd_jax.console import say

_LONGEST_LABEL = 80
_NO_DIFFERENCE = ("checkpoint.", "logging.")


class RunGroup(NamedTuple):
    label: str
    settings: dict[str, str]  # only those that differ between groups
    runs: list[Run]


def find_groups(folders: Sequence[str | Path]) -> list[RunGroup]:
    """In the order given. A run that is named twice counts once, and so does a seed that was run twice."""
    runs = {run.path.resolve(): run for folder in folders for run in find_runs(folder)}
    alike: dict[str, list[Run]] = defaultdict(list)
    for run in runs.values():
        alike[json.dumps(_settings(run), sort_keys=True)].append(run)
    repeats: dict[str, list[Run]] = defaultdict(list)
    for text, same_settings in alike.items():
        for run, contents in zip(same_settings, _differing_contents(same_settings), strict=True):
            repeats[json.dumps(json.loads(text) | contents, sort_keys=True)].append(run)
    members = [_one_for_each_seed(runs) for runs in repeats.values()]
    settings = _differences([json.loads(text) for text in repeats])
    return [RunGroup(*parts) for parts in zip(_labels(settings, members), settings, members, strict=True)]


def _one_for_each_seed(runs: list[Run]) -> list[Run]:
    """The one that got furthest. A second would narrow the band without being a repeat."""

    def progress(run: Run) -> tuple[int, int]:
        steps = run.metrics_file.read_bytes().count(b"\n") if run.metrics_file.exists() else 0
        return steps, len(run.evaluation_files())

    by_seed: dict[int, Run] = {}
    for run in sorted(runs, key=progress, reverse=True):
        kept = by_seed.setdefault(flat_settings(run.record)["seed"], run)
        if kept is not run:
            say(f"Leaving out {run.path}, which has the settings and seed of {kept.path}.")
    return [run for run in runs if run in by_seed.values()]


def _settings(run: Run) -> dict[str, Any]:
    return {
        key: value
        for key, value in flat_settings(run.record).items()
        if key != "seed" and not key.startswith(_NO_DIFFERENCE)
    }


def _differing_contents(runs: list[Run]) -> list[dict[str, str]]:
    """A path may have held other data, weights or code for one run than for another."""
    inputs = [run.record.get("inputs", {}) for run in runs]
    keys = set.intersection(*map(set, inputs))
    if _settings(runs[0])["student.random_init"]:  # the seed decides its weights
        keys = {key for key in keys if "student.model" not in key}
    differing = sorted(key for key in keys if len({each[key] for each in inputs}) > 1)
    return [{f"content of {key}": each[key] for key in differing} for each in inputs]


def _differences(settings: list[dict[str, Any]]) -> list[dict[str, str]]:
    keys = sorted({key for one in settings for key in one if any(one[key] != other.get(key) for other in settings)})
    return [{key: str(one.get(key, "")) for key in keys} for one in settings]


def _labels(settings: list[dict[str, str]], members: list[list[Run]]) -> list[str]:
    """The settings that differ, if they fit in a legend; otherwise each group's folder, or its first run's."""
    paths = [[Path(str(run.path.resolve())).absolute() for run in runs] for runs in members]
    folders = [Path(os.path.commonpath(group)) for group in paths]
    root = os.path.commonpath([folder.parent for folder in folders])
    by_setting = [", ".join(f"{key}={value}" for key, value in one.items()) for one in settings]
    by_folder = [str(folder.relative_to(root)) for folder in folders]
    for labels in (by_setting, by_folder):
        if len(set(labels)) == len(labels) and all(0 < len(label) <= _LONGEST_LABEL for label in labels):
            return labels
    return [str(group[0].relative_to(root)) for group in paths]
