"""The report's numbers as tidy CSV: one row for each run, and one for each point of each run's curves."""

import csv
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from opd_jax.checkpoints.record import flat_settings
from opd_jax.checkpoints.run import Run
from opd_jax.console import printable
from opd_jax.files import replacing
from opd_jax.reports.curves import Chart
from opd_jax.reports.groups import RunGroup

Row = list[Any]


def runs_rows(groups: list[RunGroup], charts: list[Chart]) -> Iterator[Row]:
    """Each run's last value of each measure. A score also has its step, since it may be older than the run's last."""
    columns = [[chart.measure.column, f"{chart.measure.column}/step"][: _width(chart)] for chart in charts]
    yield [*_header(groups), "last_step", "total_flops", *(name for names in columns for name in names)]
    for run, identity in _identities(groups):
        last = [chart.readings[run][-1] if run in chart.readings else None for chart in charts]
        latest = max(filter(None, last), key=lambda reading: reading.step, default=None)
        row = [*identity, latest and latest.step, latest and latest.flops]
        for chart, reading in zip(charts, last, strict=True):
            row += [reading and reading.value, reading and reading.step][: _width(chart)]
        yield row


def curves_rows(groups: list[RunGroup], charts: list[Chart]) -> Iterator[Row]:
    yield [*_header(groups), "metric", "step", "total_flops", "value", "low", "high", "lower_bound"]
    for run, identity in _identities(groups):
        for chart in charts:
            for each in chart.readings.get(run, ()):
                measured = [each.step, each.flops, each.value, *each.interval, each.lower_bound]
                yield [*identity, chart.measure.column, *measured]


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    with replacing(path) as file:
        # All text is quoted, or a spreadsheet that splits at semicolons could find a formula inside a value.
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(map(_cell, row) for row in rows)


def _width(chart: Chart) -> int:
    return 2 if chart.measure.better else 1


def _header(groups: list[RunGroup]) -> Row:
    return ["run", "group", "seed", *groups[0].settings]


def _identities(groups: list[RunGroup]) -> Iterator[tuple[Run, Row]]:
    for group in groups:
        for run in group.runs:
            yield run, [str(run.path), group.label, flat_settings(run.record)["seed"], *group.settings.values()]


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that opens like a formula, unless an apostrophe comes first."""
    if value is None or isinstance(value, int | float):
        return "" if value is None or math.isnan(value) else value
    text = printable(str(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
