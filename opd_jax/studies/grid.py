"""The settings that a sweep varies: a list of cells, crossed with a grid."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opd_jax.config import flatten
from opd_jax.console import say
from opd_jax.data.text_files import read_text
from opd_jax.errors import UserError
from opd_jax.files import location

MAX_CELLS = 10_000
MAX_FILE_BYTES = 1 << 24
_EXAMPLE = '[{"loss.name": "jsd", "optimizer.learning_rate": 1e-4}, ...]'

Grid = Mapping[str, Sequence[Any]]
Cells = Sequence[Mapping[str, Any]] | str | Path  # or the JSON file that lists them


def grid_points(grid: Grid, cells: Cells | None, overrides: Mapping[str, Any]) -> list[dict[str, str]]:
    """What each cell sets, with its values as the command line would give them."""
    if not grid and cells is None:
        raise UserError("A sweep needs --grid KEY=A,B,C or --cells FILE.")
    listed = [{}] if cells is None else _listed(cells)
    if both := sorted(grid.keys() & overrides.keys()):
        raise UserError(f"{both[0]} is both in the grid and set on its own. Keep one.")
    if both := sorted(grid.keys() & {key for cell in listed for key in cell}):
        raise UserError(f"{both[0]} is both in the grid and in the cells. Keep one.")
    for key in overrides:
        if all(key in cell for cell in listed):
            say(f"Every cell sets its own {key}, so --config.{key} has no effect.")
    if not 0 < len(listed) * math.prod(map(len, grid.values())) <= MAX_CELLS:
        raise UserError(f"A sweep must have between 1 and {MAX_CELLS:,} cells.")
    return [
        cell | dict(zip(grid, map(str, chosen), strict=True))
        for cell in listed
        for chosen in itertools.product(*grid.values())
    ]


def _listed(cells: Cells) -> list[dict[str, str]]:
    source, found = (str(cells), _read(location(cells))) if isinstance(cells, str | Path) else ("cells", cells)
    if not isinstance(found, list | tuple) or not found or not all(isinstance(cell, Mapping) for cell in found):
        raise UserError(f"{source} should be a list with one object for each cell, as in {_EXAMPLE}.")
    listed = []
    for number, cell in enumerate(map(flatten, found), 1):
        if empty := [key for key, value in cell.items() if value is None]:
            raise UserError(f"In cell {number} of {source}, {empty[0]} is null. Give it a value, or leave it out.")
        listed.append(
            {key: json.dumps(value) if isinstance(value, list) else str(value) for key, value in cell.items()}
        )
    return listed


def _read(file: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise UserError(f"A cell of {file} sets {repeated[0]} twice. Keep one.")
        return dict(pairs)

    if not file.exists() or file.is_dir():
        raise UserError(f"There is no file {file}. --cells takes a JSON file, which holds {_EXAMPLE}.")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{file} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB for a list of cells.")
    try:
        return json.loads(read_text(file), object_pairs_hook=without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {error}. It should hold {_EXAMPLE}.") from error
