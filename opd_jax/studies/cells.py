"""From a grid to its cells. A cell is its settings: equal ones are one cell, with one run wherever that is."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opd_jax.checkpoints.record import experiment_settings, flat_settings, is_location, settings_of
from opd_jax.checkpoints.run import Run
from opd_jax.config import Config, flatten, load_config
from opd_jax.console import say
from opd_jax.errors import MeaninglessError, UserError
from opd_jax.fingerprints import checksum
from opd_jax.parallel import hosts
from opd_jax.runs.checks import check_config

UNUSED = "-"  # the value of a varied key in a cell that does not set it, or has no use for it
_DEFAULTS = flatten(Config().model_dump())


@dataclass
class Cell:
    values: dict[str, str]  # by the keys that the sweep varies
    overrides: dict[str, Any]  # all that is set over the config
    config: Config
    run: Run
    unused: dict[str, str] = field(default_factory=dict)  # the settings that were left out, and why
    meaningless: str = ""  # why it was not run
    failure: str = ""
    temporary: bool = False  # whether the failure may pass


def plan_cells(
    config: str | Path, folder: Path, points: list[dict[str, str]], overrides: Mapping[str, Any]
) -> list[Cell]:
    """`points` holds what each cell sets."""
    if Run(folder).config_file.exists():
        raise UserError(f"{folder} holds a run or a model. Choose another --workdir for the sweep.")
    keys = list(dict.fromkeys(key for values in points for key in values))
    cells = [_cell(config, folder, values, overrides) for values in points]
    for cell in cells:
        cell.values = dict.fromkeys(keys, UNUSED) | cell.values

    runnable = [cell for cell in cells if not cell.meaningless]
    never_used = set.intersection(*(set(cell.unused) for cell in runnable)) if runnable else set()
    distinct: dict[str, Cell] = {}
    for values, cell in zip(points, cells, strict=True):
        for key, reason in cell.unused.items():
            if key in never_used:  # a mistake, and not a difference between cells
                cell.meaningless = reason
            elif not cell.meaningless:
                say(f"In {_name(values)}, {reason.partition('. ')[0]}, and is left out.")
        settings = _text(settings_of(cell.config) if not cell.meaningless else values)
        if settings not in distinct or len(cell.unused) < len(distinct[settings].unused):
            distinct[settings] = cell

    cells = list(distinct.values())
    for cell, name in zip(cells, hosts.on_leader(lambda: _folder_names(cells, folder, keys)), strict=True):
        cell.run = Run(folder / name)
    return cells


def _cell(config: str | Path, folder: Path, values: dict[str, str], overrides: Mapping[str, Any]) -> Cell:
    """Without the settings that mean nothing beside the others, as loss.beta does beside loss.name=reverse_kl."""
    settings, unused = {**overrides, **values}, {}
    while True:
        loaded = load_config(config, settings)
        try:
            check_config(loaded)
            break
        except MeaninglessError as error:
            key = str(error).partition(" means nothing ")[0].partition("=")[0]  # such a message opens with it
            if key in unused or not (key in _DEFAULTS or key in settings):
                return Cell(values, settings, loaded, Run(folder / _name(values)), meaningless=str(error))
            unused[key] = str(error)
        if key in _DEFAULTS:
            settings[key] = _DEFAULTS[key]
        else:
            del settings[key]
    used = {key: value for key, value in values.items() if key not in unused}
    return Cell(used, settings, loaded, Run(folder / _name(used or values)), unused)


def _name(values: Mapping[str, str]) -> str:
    name = ",".join(f"{key}={value}" for key, value in sorted(values.items())) or "default"
    if len(name) > 200 or not re.fullmatch(r"[\w.,=+-]+", name):
        name = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[-190:] + "-" + checksum([name])
    return name


def _folder_names(cells: list[Cell], folder: Path, grid_keys: list[str]) -> list[str]:
    """An earlier grid may have run a cell under another name. Of several such runs, the furthest is taken."""
    earlier: dict[str, list[tuple[Run, dict[str, Any]]]] = {}
    for run in map(Run, sorted(folder.glob("*"), key=str)):
        if record := run.record:
            earlier.setdefault(_text(experiment_settings(record)), []).append((run, flat_settings(record)))

    def name(cell: Cell) -> str:
        settings = json.loads(_text(settings_of(cell.config)))
        ours = flat_settings(settings)
        runs = []
        for run, theirs in earlier.get(_text(experiment_settings(settings)), ()):
            # A run may resume with more steps or another mesh, but not where a grid tells its cells apart by them.
            varied = [*grid_keys, *(key for key in theirs if f",{key}=" in f",{run.path.name}")]
            compared = [*varied, *filter(is_location, ours)]
            if all(ours.get(key) == theirs.get(key) for key in compared) and run.last_step <= cell.config.steps:
                runs.append(run)
        return max(runs, key=lambda run: (run.last_step, run.path == cell.run.path), default=cell.run).path.name

    return [name(cell) for cell in cells]


def _text(settings: Mapping[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True, default=str)
