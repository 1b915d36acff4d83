"""Draws a chart twice: against steps and against FLOPs."""

import io

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from opd_jax.reports.curves import Chart, Point

_COLOURS = [to_hex(colormaps["tab10"](index)) for index in range(10)]
_DASHES = ("solid", "dashed", "dotted", "dashdot")
_MOST_MARKERS = 30
_LOG_SCALE_RATIO = 20  # of the dearest group's FLOPs to the cheapest's
_LEGEND_CHARACTERS = 110  # that fit across a figure


def colour(group: int) -> str:
    return _COLOURS[group % len(_COLOURS)]


def plot(chart: Chart, labels: list[str]) -> Figure:
    """`labels` has one entry for each of the chart's curves."""
    drawn = [group for group, curve in enumerate(chart.curves) if curve]
    columns = max(1, _LEGEND_CHARACTERS // (8 + max(len(labels[group]) for group in drawn)))
    figure = Figure(figsize=(10, 3.2 + 0.22 * np.ceil(len(drawn) / columns)), dpi=150, layout="constrained")
    figure.suptitle(chart.measure.title, x=0.005, ha="left", fontweight="bold", parse_math=False)
    by_step, by_flops = figure.subplots(1, 2, sharey=True)
    lines = [_draw(by_step, chart.curves[group], "step", group) for group in drawn]
    for group in drawn:
        _draw(by_flops, chart.curves[group], "flops", group)

    for axes, name in ((by_step, "step"), (by_flops, "total FLOPs")):
        axes.set_xlabel(name)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    by_step.xaxis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    if chart.measure.is_share:
        by_step.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    _scale_flops(by_flops, chart)

    # The labels are set afterwards: matplotlib drops those that begin with _, and reads $ as mathematics.
    legend = figure.legend(lines, [""] * len(lines), loc="outside lower left", ncols=columns, frameon=False)
    for text, group in zip(legend.get_texts(), drawn, strict=True):
        text.set(text=labels[group], parse_math=False)
    return figure


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _draw(axes: Axes, curve: list[Point], against: str, group: int) -> Line2D:
    x, mean, deviation = np.array([(getattr(point, against), point.mean, point.deviation) for point in curve]).T
    if deviation.any():
        axes.fill_between(x, mean - deviation, mean + deviation, color=colour(group), alpha=0.18, linewidth=0)
    low, high = np.array([(point.low, point.high) for point in curve]).T
    if np.isfinite(low).any():
        axes.vlines(x, low, high, color=colour(group), alpha=0.6, linewidth=1)
    if bounds := [index for index, point in enumerate(curve) if point.lower_bound]:
        axes.scatter(x[bounds], mean[bounds], 60, "white", marker="^", edgecolors=colour(group), zorder=3)
    dashes = _DASHES[group // len(_COLOURS) % len(_DASHES)]
    marker = "o" if len(curve) <= _MOST_MARKERS else ""
    return axes.plot(x, mean, color=colour(group), linestyle=dashes, marker=marker, markersize=4)[0]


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
