"""`opd report`: runs and sweeps as one page, with its figures and tables as files for a paper."""

import base64
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from matplotlib.figure import Figure

from opd_jax.errors import UserError
from opd_jax.files import model_files, output_file, replacing
from opd_jax.reports import plots
from opd_jax.reports.curves import Chart, Point, main_charts, make_charts
from opd_jax.reports.groups import RunGroup, find_groups
from opd_jax.reports.labels import as_text
from opd_jax.reports.latex import latex_table
from opd_jax.reports.series import axis_of
from opd_jax.reports.spreadsheets import curves_rows, runs_rows, write_csv
from opd_jax.reports.teacher import teacher_scores
from opd_jax.reports.templates import render

SAMPLES_SHOWN = 3  # for each group and step

Paths = Sequence[str | Path] | str | Path


class _Drawing(NamedTuple):
    name: str  # of its files
    title: str
    draw: Callable[[], Figure]


def report(
    folders: Paths,
    out: str | Path = "report.html",
    overwrite: bool = False,
    x: str = "",
    figures: Sequence[str] | str = "png",
    teacher: Paths = (),
) -> Path:
    """Writes a page that needs no other file. Beside it go `<stem>_figures/`, two CSV files and a LaTeX table.

    `x` is a setting to plot the final scores against, and `teacher` names files with the teacher's scores.
    """
    folders, teacher, formats = _listed(folders), _listed(teacher), _formats(figures)
    if not folders:
        raise UserError("There is nothing to report on. Give at least one run, or a folder of runs.")
    groups = find_groups(folders)
    charts = make_charts(groups)
    scores = teacher_scores(teacher, charts)
    curves, finals = _curves(groups, charts, scores), _finals(x, groups, charts, scores) if x else []

    inputs = [*teacher, *(file for group in groups for run in group.runs for file in model_files(run.path))]
    page = output_file(out, overwrite, inputs)
    runs_csv, curves_csv, table = (
        output_file(page.with_name(f"{page.stem}_{name}"), overwrite, inputs)
        for name in ("runs.csv", "curves.csv", "table.tex")
    )
    files = {
        (drawing.name, kind): output_file(page.with_name(f"{page.stem}_figures") / f"{drawing.name}.{kind}", overwrite)
        for drawing in (*curves, *finals)
        for kind in formats
    }

    images: dict[tuple[str, str], bytes] = {}
    for drawing in (*curves, *finals):
        figure = drawing.draw()
        images |= {(drawing.name, kind): plots.image(figure, kind) for kind in dict.fromkeys(["png", *formats])}
    html = render(
        "report.html",
        title=", ".join(Path(folder).resolve().name for folder in folders),
        groups=groups,
        charts=charts,
        teacher=scores,
        curves=curves,
        finals=finals,
        images={name: base64.b64encode(image).decode() for (name, kind), image in images.items() if kind == "png"},
        samples=[_samples(group) for group in groups],
        colour=plots.colour,
        dashes=plots.dashes,
        as_text=as_text,
    )
    for key, path in files.items():
        path.write_bytes(images[key])
    write_csv(runs_csv, runs_rows(groups, charts))
    write_csv(curves_csv, curves_rows(groups, charts))
    for path, text in ((table, latex_table(groups, main_charts(charts), scores)), (page, html)):
        with replacing(path) as file:
            file.write(text)
    return page


def _listed(paths: Paths) -> list[str | Path]:
    return [paths] if isinstance(paths, str | Path) else list(paths)


def _formats(figures: Sequence[str] | str) -> list[str]:
    formats = [kind.strip().lower() for kind in (figures.split(",") if isinstance(figures, str) else figures)]
    if unknown := [kind for kind in formats if kind not in plots.FORMATS]:
        raise UserError(f"--figures takes any of {','.join(plots.FORMATS)}, and not {unknown[0]!r}.")
    return formats


def _curves(groups: list[RunGroup], charts: list[Chart], teacher: dict[str, Point]) -> list[_Drawing]:
    labels = [group.label for group in groups]
    return [
        _Drawing(
            _file_name(chart),
            chart.measure.title,
            functools.partial(plots.plot, chart, labels, teacher.get(chart.measure.name)),
        )
        for chart in charts
    ]


def _finals(x: str, groups: list[RunGroup], charts: list[Chart], teacher: dict[str, Point]) -> list[_Drawing]:
    axis = axis_of(x, groups)
    return [
        _Drawing(
            f"{_file_name(chart)}_by_{quote(x, safe='')}",
            f"Final {chart.measure.short_title} against {x}",
            functools.partial(plots.plot_against, axis, chart, groups, teacher.get(chart.measure.name)),
        )
        for chart in main_charts(charts)
    ]


def _file_name(chart: Chart) -> str:
    return quote(chart.measure.name.replace("/", "-", 1), safe="")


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
