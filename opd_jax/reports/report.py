"""`opd report`: runs and sweeps as one page."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from opd_jax.errors import UserError
from opd_jax.files import model_files, output_file, replacing
from opd_jax.reports.curves import Chart, make_charts
from opd_jax.reports.groups import RunGroup, find_groups
from opd_jax.reports.plots import colour, plot, png
from opd_jax.reports.templates import render

SAMPLES_SHOWN = 3  # for each group and step
GROUPS_IN_A_TABLE = 6  # more would not fit across the page


def report(
    folders: Sequence[str | Path] | str | Path, out: str | Path = "report.html", overwrite: bool = False
) -> Path:
    """Writes a page that needs no other file, and its figures again as PNG in `<stem>_figures/` beside it."""
    folders = [folders] if isinstance(folders, str | Path) else list(folders)
    if not folders:
        raise UserError("There is nothing to report on. Give at least one run, or a folder of runs.")
    groups = find_groups(folders)
    page = output_file(
        out, overwrite, [file for group in groups for run in group.runs for file in model_files(run.path)]
    )
    charts = make_charts(groups)
    files = [output_file(page.with_name(f"{page.stem}_figures") / _file_name(chart), overwrite) for chart in charts]

    images = [png(plot(chart, [group.label for group in groups])) for chart in charts]
    html = render(
        "report.html",
        title=", ".join(Path(folder).resolve().name for folder in folders),
        groups=groups,
        groups_in_a_table=GROUPS_IN_A_TABLE,
        charts=charts,
        images=[base64.b64encode(image).decode() for image in images],
        samples=[_samples(group) for group in groups],
        colour=colour,
    )
    for path, image in zip(files, images, strict=True):
        path.write_bytes(image)
    with replacing(page) as file:
        file.write(html)
    return page


def _file_name(chart: Chart) -> str:
    return quote(chart.measure.name.replace("/", "-", 1), safe="") + ".png"


def _samples(group: RunGroup) -> dict[int, list[dict[str, Any]]]:
    """By step: the first and last texts of the run that got furthest."""
    by_run = [
        {int(file.stem): file for file in run.path.glob("samples/*.jsonl") if file.stem.isdecimal()}
        for run in group.runs
    ]
    files = max(by_run, key=lambda files: max(files, default=0))
    return {step: _read_samples(files[step]) for step in (min(files), max(files))} if files else {}


def _read_samples(file: Path) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in file.read_bytes().splitlines()[:SAMPLES_SHOWN]]
    except ValueError as error:
        raise UserError(f"{file} has a line that is not JSON. Remove that line, or the file.") from error
