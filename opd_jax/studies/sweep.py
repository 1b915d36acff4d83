"""`opd sweep`: one run for each cell of a grid or a list of settings."""

import os
import queue
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from rich.table import Table

from opd_jax.checkpoints.run import Run
from opd_jax.console import printable, say
from opd_jax.errors import USER_ERROR, SharedError, UserError, is_temporary
from opd_jax.files import location
from opd_jax.parallel import hosts
from opd_jax.reports.curves import Point, make_charts
from opd_jax.reports.groups import RunGroup
from opd_jax.runs.loop import train
from opd_jax.studies.cells import Cell, plan_cells
from opd_jax.studies.grid import Cells, Grid, grid_points


def sweep(
    config: str | Path,
    workdir: str | Path,
    grid: Grid | None = None,
    overrides: Mapping[str, Any] | None = None,
    gpus: Sequence[str] = (),
    cells: Cells | None = None,
) -> list[Cell]:
    """Runs or resumes each of `cells` at each point of `grid`.

    Each entry of `gpus`, such as "0" or "2,3", runs one cell at a time.
    """
    points = grid_points(grid or {}, cells, overrides or {})
    planned = plan_cells(config, location(workdir), points, overrides or {})
    for cell in planned:
        if cell.meaningless:
            say(f"Not running {cell.run.path.name}: {cell.meaningless}")
    runnable = [cell for cell in planned if not cell.meaningless]
    if not runnable:
        raise UserError("No cell of the sweep means anything.")

    hosts.check_agreement({"the grid": [cell.run.path.name for cell in runnable]})
    if gpus and jax.process_count() > 1:
        raise UserError("--gpus is for one host. On several, each cell uses all of them.")
    for cell, failure in zip(runnable, hosts.on_leader(lambda: list(map(_other_length, runnable))), strict=True):
        if failure:
            cell.failure = failure
            say(f"{cell.run.path.name} failed: {cell.failure}")
    runnable = [cell for cell in runnable if not cell.failure]

    if gpus:
        _run_side_by_side(runnable, config, gpus)
        return planned
    for number, cell in enumerate(runnable, 1):  # in this process, so that cells share compiled programs
        say(f"Cell {number} of {len(runnable)}: {cell.run.path.name}")
        try:
            train(cell.config, cell.run.path)
        except Exception as error:
            if jax.process_count() > 1 and not isinstance(error, SharedError):
                raise  # the other hosts may not know of it
            cell.failure = str(error) if isinstance(error, UserError) else repr(error)
            cell.temporary = is_temporary(error)
            say(f"{cell.run.path.name} failed: {cell.failure}")
    return planned


def _other_length(cell: Cell) -> str:
    """`train` would leave a longer run as it is, and its values are not those asked for."""
    steps = cell.run.record.get("steps")
    if cell.run.last_step < cell.config.steps or steps == cell.config.steps:
        return ""
    return f"it holds a run of {steps} steps, not {cell.config.steps}. Choose another --workdir."


def _run_side_by_side(cells: list[Cell], config: str | Path, gpus: Sequence[str]) -> None:
    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for devices in gpus:
        free.put(devices)

    def run(cell: Cell) -> None:
        devices = free.get()
        say(f"Starting {cell.run.path.name} on GPU {devices}")
        command = [sys.executable, "-m", "opd_jax", "train", f"--config={config}", f"--workdir={cell.run.path}"]
        command += [f"--config.{key}={value}" for key, value in cell.overrides.items()]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": devices}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if result.returncode:
            cell.failure = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
            cell.temporary = result.returncode != USER_ERROR
            say(f"{cell.run.path.name} failed:\n{result.stderr[-2000:]}")
        free.put(devices)

    pool = ThreadPoolExecutor(len(gpus))
    try:
        list(pool.map(run, cells))
    finally:
        pool.shutdown(cancel_futures=True)


def results_table(cells: list[Cell]) -> Table:
    """Final values of the finished cells, and each task's best, as mean and standard deviation over seeds."""
    groups: dict[tuple[str, ...], list[Run]] = defaultdict(list)
    keys = [key for key in cells[0].values if key != "seed"]
    for cell in cells:
        if not cell.meaningless and not cell.failure:
            groups[tuple(cell.values[key] for key in keys)].append(cell.run)
    rows = {values: _row(runs) for values, runs in groups.items()}
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    table = Table(*map(printable, (*keys, "runs", *names)))
    for values, row in rows.items():
        spreads = [_spread(row[name]) if name in row else "" for name in names]
        table.add_row(*map(printable, values), str(len(groups[values])), *spreads)
    return table


def _row(runs: list[Run]) -> dict[str, Point]:
    """From the report's own curves, so that the two agree."""
    charts = {chart.measure.name: chart for chart in make_charts([RunGroup("", {}, runs)])}
    record, row = runs[0].record, {}
    names = ("reverse_kl", "reward", "loss", "completion_length", *record.get("loss_metrics", ()))
    tasks = {f"eval/{label}": label.rpartition("-")[0] for label in record.get("evaluations", ())}  # not earlier ones
    for name in filter(charts.__contains__, (*names, *tasks)):
        (curve,) = charts[name].curves
        if curve[-1].step == runs[0].last_step:
            row[f"eval {tasks[name]}" if name in tasks else name] = curve[-1]
        if name in tasks:
            row[f"best {tasks[name]}"] = charts[name].best(curve)
    return row


def _spread(point: Point) -> str:
    return f"{'≥' * point.lower_bound}{point.mean:.4g}" + (f" ± {point.deviation:.2g}" if point.runs > 1 else "")
