"""Figures at the size of a printed page: a chart against steps and FLOPs, or its final values against a setting."""

import io
import math
import textwrap
from typing import Any

import matplotlib
import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from opd_jax.console import printable
from opd_jax.reports.curves import Chart, Point, is_final
from opd_jax.reports.groups import RunGroup
from opd_jax.reports.series import Axis

FORMATS = ("png", "pdf", "svg")
_COLOURS = [to_hex(colormaps["tab10"](index)) for index in range(10)]
_DASHES = ("solid", "dashed", "dotted", "dashdot")
_MARKERS = "osDv^PX"  # which tell lines apart in black and white
_MOST_MARKERS = 30
_LOG_SCALE_RATIO = 20  # of the dearest group's FLOPs to the cheapest's
_PAGE_INCHES, _COLUMN_INCHES = 7.5, 3.5
_CHARACTERS_PER_INCH = 15
_LONGEST_TICK = 32  # characters, which also fit across a column
# TeX would read users' text as code, and publishers refuse the Type 3 fonts that a PDF gets by default.
_STYLE: Any = {"font.size": 9, "text.usetex": False, "pdf.fonttype": 42, "svg.fonttype": "none"}


def colour(group: int) -> str:
    return _COLOURS[group % len(_COLOURS)]


def dashes(group: int) -> str:
    return _DASHES[group // len(_COLOURS) % len(_DASHES)]


@matplotlib.rc_context(_STYLE)
def plot(chart: Chart, labels: list[str], teacher: Point | None = None) -> Figure:
    """`labels` has one entry for each of the chart's curves."""
    drawn = [group for group, curve in enumerate(chart.curves) if curve]
    figure = Figure(figsize=(_PAGE_INCHES, 2.5), dpi=200, layout="constrained")
    by_step, by_flops = figure.subplots(1, 2, sharey=True)
    legend = {labels[group]: _draw(by_step, chart.curves[group], "step", group) for group in drawn}
    for group in drawn:
        _draw(by_flops, chart.curves[group], "flops", group)
    by_step.set_xlabel("step")
    by_step.xaxis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    by_flops.set_xlabel("total FLOPs")
    _scale_flops(by_flops, chart)
    return _finish(figure, chart, legend, teacher)


@matplotlib.rc_context(_STYLE)
def plot_against(axis: Axis, chart: Chart, groups: list[RunGroup], teacher: Point | None = None) -> Figure:
    """Each group's last value, with its deviation over seeds. The marker is hollow if its runs have not finished."""
    figure = Figure(figsize=(_COLUMN_INCHES, 2.5), dpi=300, layout="constrained")
    axes, legend = figure.subplots(), {}
    for number, (label, members) in enumerate(axis.lines.items()):
        points = [(axis.places[each], chart.curves[each][-1], groups[each]) for each in members if chart.curves[each]]
        if not points:
            continue
        ink, marker = colour(number), _MARKERS[number % len(_MARKERS)]
        x, mean, deviation = np.array([(place, point.mean, point.deviation) for place, point, _ in points]).T
        line = dashes(number) if axis.is_numeric else ""  # nothing lies between two names
        (legend[label],) = axes.plot(x, mean, color=ink, linestyle=line, marker=marker, markersize=4)
        if deviation.any():
            axes.errorbar(x, mean, deviation, fmt="none", ecolor=ink, elinewidth=1, capsize=2)
        for place, point, group in points:
            if point.lower_bound:
                axes.scatter(place, point.mean, 60, "white", marker="^", edgecolors=ink, zorder=3)
            elif not is_final(point, group):
                axes.scatter(place, point.mean, 30, "white", marker=marker, edgecolors=ink, zorder=3)
    axes.set_xlabel(printable(axis.title), parse_math=False)
    _scale_setting(figure, axes, axis)
    return _finish(figure, chart, legend, teacher)


@matplotlib.rc_context(_STYLE)
def image(figure: Figure, kind: str) -> bytes:
    """`kind` is one of FORMATS."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind)
    return buffer.getvalue()


def png(figure: Figure) -> bytes:
    return image(figure, "png")


def _finish(figure: Figure, chart: Chart, legend: dict[str, Line2D], teacher: Point | None) -> Figure:
    entries = [(label, line) for label, line in legend.items() if label]
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    if teacher:
        lines = [axes.axhline(teacher.mean, color="0.3", linestyle=(0, (4, 2)), linewidth=1) for axes in figure.axes]
        entries.append(("teacher" + " (at least)" * teacher.lower_bound, lines[0]))
    figure.axes[0].set_ylabel(textwrap.fill(printable(chart.measure.short_title), 32), parse_math=False)
    if chart.measure.is_share:
        figure.axes[0].yaxis.set_major_formatter(ticker.PercentFormatter(1))
    if entries:
        _add_legend(figure, entries)
    return figure


def _add_legend(figure: Figure, entries: list[tuple[str, Line2D]]) -> None:
    """Below the axes, in as many columns as fit. The figure grows to make room."""
    room, handle = int(figure.get_figwidth() * _CHARACTERS_PER_INCH), 7
    labels = [textwrap.wrap(printable(label), room - handle) or [""] for label, _ in entries]
    columns = room // (handle + max(len(line) for label in labels for line in label))
    rows = math.ceil(len(labels) / columns) * max(map(len, labels))
    figure.set_figheight(figure.get_figheight() + 0.17 * rows)
    lines = [line for _, line in entries]
    # The labels are set afterwards, because matplotlib drops those that begin with _.
    legend = figure.legend(
        lines, [""] * len(lines), loc="outside lower center", ncols=columns, frameon=False, fontsize=8, columnspacing=1
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text="\n".join(label), parse_math=False)


def _scale_setting(figure: Figure, axes: Axes, axis: Axis) -> None:
    places = list(axis.ticks.values())
    if not axis.is_numeric:
        names = [" ".join(printable(name).split()) for name in axis.ticks]
        names = [name if len(name) <= _LONGEST_TICK else f"{name[: _LONGEST_TICK - 1]}…" for name in names]
        axes.set_xticks(places, names, parse_math=False)
        if (longest := max(map(len, names))) * len(names) > _LONGEST_TICK:
            for label in axes.get_xticklabels():
                label.set(rotation=40, ha="right", rotation_mode="anchor")
            figure.set_figheight(figure.get_figheight() + 0.6 * longest / _CHARACTERS_PER_INCH)
        axes.set_xlim(-0.5, len(places) - 0.5)
    elif places[0] > 0 and _unevenness(np.log(places)) < _unevenness(places) - 0.1:  # as rates and ranks are
        axes.set_xscale("log")
        if len(places) <= 6:
            axes.set_xticks(places, list(axis.ticks))
            axes.minorticks_off()
    elif all(isinstance(place, int) for place in places):
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))


def _unevenness(places: ArrayLike) -> float:
    gaps = np.diff(places)
    return float(gaps.std() / gaps.mean())


def _draw(axes: Axes, curve: list[Point], against: str, group: int) -> Line2D:
    x, mean, deviation = np.array([(getattr(point, against), point.mean, point.deviation) for point in curve]).T
    if deviation.any():
        axes.fill_between(x, mean - deviation, mean + deviation, color=colour(group), alpha=0.18, linewidth=0)
    low, high = np.array([(point.low, point.high) for point in curve]).T
    if np.isfinite(low).any():
        axes.vlines(x, low, high, color=colour(group), alpha=0.6, linewidth=1)
    if bounds := [index for index, point in enumerate(curve) if point.lower_bound]:
        axes.scatter(x[bounds], mean[bounds], 60, "white", marker="^", edgecolors=colour(group), zorder=3)
    marker = "o" if len(curve) <= _MOST_MARKERS else ""
    return axes.plot(x, mean, color=colour(group), linestyle=dashes(group), linewidth=1.2, marker=marker, markersize=3)[
        0
    ]


def _scale_flops(axes: Axes, chart: Chart) -> None:
    """Logarithmic where the cheaper groups would otherwise vanish, with a place for step 0's zero."""
    spent = [flops for curve in chart.curves if (flops := [point.flops for point in curve if point.flops > 0])]
    if spent and max(map(max, spent)) > _LOG_SCALE_RATIO * min(map(max, spent)):
        decades = 10 ** np.arange(np.floor(np.log10(min(map(min, spent)))), np.log10(max(map(max, spent))) + 1)
        axes.set_xscale("symlog", linthresh=decades[0], linscale=0.5)
        axes.xaxis.set_major_locator(ticker.FixedLocator([0, *decades]))
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.autoscale_view()
    else:
        axes.ticklabel_format(axis="x", useMathText=True)
