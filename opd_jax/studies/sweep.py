"""`opd sweep`: one run for each cell of a grid of settings."""

import itertools
import os
import queue
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from rich.table import Table

from opd_jax.checkpoints.run import Run
from opd_jax.checkpoints.scores import best_step, measure_of, read_results
from opd_jax.config import Config, load_config
from opd_jax.console import printable, say
from opd_jax.errors import MeaninglessError, SharedError, UserError
from opd_jax.files import location
from opd_jax.fingerprints import checksum
from opd_jax.parallel import hosts
from opd_jax.runs.checks import check_config
from opd_jax.runs.loop import train

MAX_CELLS = 10_000


@dataclass
class Cell:
    values: dict[str, str]
    config: Config
    run: Run
    meaningless: str = ""  # why it was not run
    failure: str = ""


class Value(NamedTuple):
    number: float
    lower_bound: bool = False


def sweep(
    config: str | Path,
    workdir: str | Path,
    grid: Mapping[str, Sequence[Any]],
    overrides: Mapping[str, Any] | None = None,
    gpus: Sequence[str] = (),
) -> list[Cell]:
    """Runs or resumes every cell. Each entry of `gpus`, such as "0" or "2,3", runs one cell at a time."""
    overrides = dict(overrides or {})
    cells = _plan(config, location(workdir), grid, overrides)
    for cell in cells:
        if cell.meaningless:
            say(f"Not running {cell.run.path.name}: {cell.meaningless}")
    runnable = [cell for cell in cells if not cell.meaningless]
    if not runnable:
        raise UserError("No cell of the grid means anything.")

    hosts.check_agreement({"the grid": [cell.run.path.name for cell in runnable]})
    if gpus and jax.process_count() > 1:
        raise UserError("--gpus is for one host. On several, each cell uses all of them.")
    for cell, failure in zip(runnable, hosts.on_leader(lambda: list(map(_other_length, runnable))), strict=True):
        if failure:
            cell.failure = failure
            say(f"{cell.run.path.name} failed: {cell.failure}")
    runnable = [cell for cell in runnable if not cell.failure]

    if gpus:
        _run_side_by_side(runnable, config, overrides, gpus)
        return cells
    for number, cell in enumerate(runnable, 1):  # in this process, so that cells share compiled programs
        say(f"Cell {number} of {len(runnable)}: {cell.run.path.name}")
        try:
            train(cell.config, cell.run.path)
        except Exception as error:
            if jax.process_count() > 1 and not isinstance(error, SharedError):
                raise  # the other hosts may not know of it
            cell.failure = str(error) if isinstance(error, UserError) else repr(error)
            say(f"{cell.run.path.name} failed: {cell.failure}")
    return cells


def _other_length(cell: Cell) -> str:
    """`train` would leave a longer run as it is, and its values are not those asked for."""
    steps = cell.run.record.get("steps")
    if cell.run.last_step < cell.config.steps or steps == cell.config.steps:
        return ""
    return f"it holds a run of {steps} steps, not {cell.config.steps}. Choose another --workdir."


def _plan(config: str | Path, folder: Path, grid: Mapping[str, Sequence[Any]], overrides: dict[str, Any]) -> list[Cell]:
    if both := sorted(grid.keys() & overrides.keys()):
        raise UserError(f"{both[0]} is both in the grid and set on its own. Keep one.")
    if not 0 < np.prod([float(len(values)) for values in grid.values()]) <= MAX_CELLS:
        raise UserError(f"A grid must have between 1 and {MAX_CELLS:,} cells.")
    if Run(folder).config_file.exists():
        raise UserError(f"{folder} holds a run or a model. Choose another --workdir for the sweep.")
    cells = {}
    for chosen in itertools.product(*grid.values()):
        values = dict(zip(grid, map(str, chosen), strict=True))
        name = ",".join(f"{key}={value}" for key, value in sorted(values.items()))
        if len(name) > 200 or not re.fullmatch(r"[\w.,=+-]+", name):
            name = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[-190:] + "-" + checksum([name])
        cells[name] = cell = Cell(values, load_config(config, overrides | values), Run(folder / name))
        try:
            check_config(cell.config)
        except MeaninglessError as error:
            cell.meaningless = str(error)
    return list(cells.values())


def _run_side_by_side(cells: list[Cell], config: str | Path, overrides: dict[str, Any], gpus: Sequence[str]) -> None:
    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for devices in gpus:
        free.put(devices)

    def run(cell: Cell) -> None:
        devices = free.get()
        say(f"Starting {cell.run.path.name} on GPU {devices}")
        command = [sys.executable, "-m", "opd_jax", "train", f"--config={config}", f"--workdir={cell.run.path}"]
        command += [f"--config.{key}={value}" for key, value in (overrides | cell.values).items()]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": devices}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if result.returncode:
            cell.failure = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
            say(f"{cell.run.path.name} failed:\n{result.stderr[-2000:]}")
        free.put(devices)

    pool = ThreadPoolExecutor(len(gpus))
    try:
        list(pool.map(run, cells))
    finally:
        pool.shutdown(cancel_futures=True)


def results_table(cells: list[Cell]) -> Table:
    """Final values of the finished cells, and each task's best, as mean and standard deviation over seeds."""
    groups: dict[tuple[str, ...], list[dict[str, Value]]] = defaultdict(list)
    keys = [key for key in cells[0].values if key != "seed"]
    for cell in cells:
        if not cell.meaningless and not cell.failure:
            groups[tuple(cell.values[key] for key in keys)].append(_final_values(cell.run))
    names = list(dict.fromkeys(name for runs in groups.values() for run in runs for name in run))
    table = Table(*map(printable, (*keys, "runs", *names)))
    for values, runs in groups.items():
        spreads = [_spread([run[name] for run in runs if name in run]) for name in names]
        table.add_row(*map(printable, values), str(len(runs)), *spreads)
    return table


def _final_values(run: Run) -> dict[str, Value]:
    last, record = run.metrics()[-1], run.record
    names = ("reverse_kl", "reward", "loss", "completion_length", *record.get("loss_metrics", ()))
    values = {name: Value(last[name]) for name in names if last.get(name) is not None}
    for label in record.get("evaluations", ()):  # not those of an earlier grader or setting
        results, task = read_results(run, label), label.rpartition("-")[0]
        best = best_step(results, range(1, last["step"] + 1))
        for name, step in {f"eval {task}": last["step"], f"best {task}": best}.items():
            if step in results:
                values[name] = Value(results[step][measure_of(results[step])], results[step].get("lower_bound", False))
    return values


def _spread(values: list[Value]) -> str:
    if not values:
        return ""
    numbers, bound = [value.number for value in values], "≥" * any(value.lower_bound for value in values)
    return f"{bound}{np.mean(numbers):.4g}" + (f" ± {np.std(numbers, ddof=1):.2g}" if len(values) > 1 else "")
