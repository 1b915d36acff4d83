"""Runs that differ only in their seed, on the same data, models and code, are repeats of one experiment."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opd_jax.checkpoints.record import flat_settings
from opd_jax.checkpoints.run import Run, find_runs
from opd_jax.console import say
from opd_jax.reports.labels import Settings, by_importance, short_labels, value_order

_LONGEST_LABEL = 60
_NO_DIFFERENCE = ("checkpoint.", "logging.", "eval.")


class RunGroup(NamedTuple):
    label: str
    settings: Settings  # only those that differ between groups
    runs: list[Run]


def find_groups(folders: Sequence[str | Path]) -> list[RunGroup]:
    """In the order given, and within a sweep by their settings. A run or a seed that is there twice counts once."""
    runs: dict[Path, Run] = {}
    place: dict[Run, int] = {}
    for number, folder in enumerate(folders):
        for run in find_runs(folder):
            place.setdefault(runs.setdefault(run.path.resolve(), run), number)
    repeats = _split({"{}": list(runs.values())}, lambda runs: list(map(_settings, runs)))
    repeats = _split(_split(repeats, _differing_contents), _varied_evaluations)
    members = [_one_for_each_seed(runs) for runs in repeats.values()]
    settings = _differences([json.loads(text) for text in repeats])
    groups = [RunGroup(*parts) for parts in zip(_labels(settings, members), settings, members, strict=True)]
    return sorted(groups, key=lambda group: (place[group.runs[0]], *map(value_order, group.settings.values())))


def _split(groups: dict[str, list[Run]], describe: Callable[[list[Run]], list[Settings]]) -> dict[str, list[Run]]:
    """Groups go by their settings as JSON. `describe` gives more settings for each run of one group."""
    finer = defaultdict(list)
    for text, runs in groups.items():
        for run, more in zip(runs, describe(runs), strict=True):
            finer[json.dumps(json.loads(text) | more, sort_keys=True)].append(run)
    return finer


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


def _varied_evaluations(runs: list[Run]) -> list[Settings]:
    """Settings under `eval.` may change on resuming, so they part runs only where one seed was run with several."""
    settings = [flat_settings(run.record) for run in runs]
    varied = len({one["seed"] for one in settings}) < len(runs)
    return _differences([{key: one[key] for key in one if varied and key.startswith("eval.")} for one in settings])


def _differences(settings: list[Settings]) -> list[Settings]:
    keys = {key for one in settings for key in one}
    differing = [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]
    return [{key: one.get(key) for key in sorted(differing, key=by_importance)} for one in settings]


def _labels(settings: list[Settings], members: list[list[Run]]) -> list[str]:
    """The settings that differ, if they fit in a legend; otherwise each group's folder, or its first run's."""
    paths = [[Path(str(run.path.resolve())).absolute() for run in runs] for runs in members]
    folders = [Path(os.path.commonpath(group)) for group in paths]
    root = os.path.commonpath([folder.parent for folder in folders])
    by_setting = short_labels(settings, list(settings[0]))
    by_folder = [str(folder.relative_to(root)) for folder in folders]
    for labels in (by_setting, by_folder):
        if len(set(labels)) == len(labels) and all(0 < len(label) <= _LONGEST_LABEL for label in labels):
            return labels
    return [str(group[0].relative_to(root)) for group in paths]
