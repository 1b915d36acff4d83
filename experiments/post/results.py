"""What an experiment found: a small file, and the table and figure that are made from it."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opd_jax.files import json_line, replacing
from opd_jax.reports.plots import colour
from opd_jax.reports.tokens import TokenView

COSTS = {"steps": "steps", "prompts": "prompts", "flops": "student's FLOPs", "all_flops": "FLOPs with the teacher's"}
AXES = COSTS | {"hours": "predicted H100 hours"}
DIVERGENCES = ("chat", "kl")
TITLES = {"reasoning": "Solved", "instructions": "Instructions", "chat": "KL to the original", "lookups": "Solved"}
TITLES |= {"recall0": "Recall", "recall1": "Recall, second batch", "recall2": "Recall, third batch"}
TITLES |= {"walks": "Solved", "kl": "KL to the teacher", "ended": "Answers that end"}


@dataclass
class Arm:
    """A method's learning curve; or, with a single point, a model to compare with."""

    label: str
    learning_rate: float = 0
    search: dict[float, float] = field(default_factory=dict)  # validation score by rate
    costs: dict[str, list[int]] = field(default_factory=lambda: {name: [] for name in COSTS})  # by point
    scores: dict[str, list[list[float]]] = field(default_factory=dict)  # by exam, point and seed
    intervals: dict[str, list[list[float]]] = field(default_factory=dict)  # 95%, of the first seed; by exam and point
    measures: dict[str, list[float]] = field(default_factory=dict)  # other findings, by seed

    @property
    def is_curve(self) -> bool:
        return len(self.costs["steps"]) > 1

    def means(self, exam: str) -> np.ndarray:
        return np.array([np.mean(seeds) for seeds in self.scores[exam]])

    def has_intervals(self, exam: str) -> bool:
        """With several seeds, their spread is shown instead."""
        return len(self.scores[exam][-1]) == 1 and exam in self.intervals and all(self.intervals[exam])

    def band(self, exam: str) -> np.ndarray:
        """The low and high edge at each point: a deviation over seeds, or a single run's interval."""
        if self.has_intervals(exam):
            return np.transpose(self.intervals[exam])
        return self.means(exam) + np.outer([-1, 1], [_deviation(seeds) for seeds in self.scores[exam]])

    def cost_to_reach(self, exam: str, target: float, cost: str) -> float | None:
        """Where the mean curve, joined by straight lines, first gets to `target`."""
        means, costs = self.means(exam), self.costs[cost]
        if not (means >= target).any():
            return None
        span = slice(max(0, (first := int(np.argmax(means >= target))) - 1), first + 1)
        return float(np.interp(target, means[span], costs[span]))


@dataclass
class Result:
    arms: list[Arm]
    panels: list[tuple[str, str]] = field(default_factory=list)  # an exam against a cost, or a measure and ""
    target: float = 0  # on the first exam; the table gives the cost of reaching it
    logarithmic: bool = False
    shown: list[dict[str, Any]] = field(default_factory=list)  # scored answers, drawn in place of panels
    hardware: str = ""

    def write(self, path: Path) -> None:
        """A line for the experiment, then one for each arm."""
        head = asdict(self)
        arms = head.pop("arms")
        with replacing(path) as file:
            file.writelines(map(json_line, [head, *arms]))

    @classmethod
    def read(cls, path: Path) -> Self:
        head, *arms = map(json.loads, path.read_text("utf-8").splitlines())
        return cls([Arm(**arm) for arm in arms], **head)

    def table(self) -> str:
        """Markdown."""
        rows = [self._row(arm) for arm in self.arms]
        names = list(dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row))
        lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in rows)]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def _row(self, arm: Arm) -> dict[str, str]:
        row = {"": arm.label}
        for exam, points in arm.scores.items():
            form = "{:.3f}" if exam in DIVERGENCES else "{:.1%}"
            row[TITLES[exam]] = _spread(points[-1], form)
            if arm.has_intervals(exam):
                row[TITLES[exam]] += " ({} to {})".format(*map(form.format, arm.intervals[exam][-1]))
            if arm.is_curve and len(arm.scores) == 1:  # seed by seed, so without the spread of their starts
                row["Gain"] = _spread(np.subtract(points[-1], points[0]).tolist(), "{:.1%}").replace("%", "")
        row |= {name: _spread(values, "{:.3g}") for name, values in arm.measures.items()}
        if arm.is_curve:
            row |= {"Rate": f"{arm.learning_rate:g}", "Steps": str(arm.costs["steps"][-1])}
            row["FLOPs (with teacher)"] = f"{arm.costs['flops'][-1]:.2g} ({arm.costs['all_flops'][-1]:.2g})"
        if arm.is_curve and self.target:
            exam = self.panels[0][0]
            steps, ours, both = (arm.cost_to_reach(exam, self.target, cost) for cost in ("steps", "flops", "all_flops"))
            row[f"Reaches {self.target:.1%} at"] = (
                "never" if steps is None else f"step {steps:.0f}, {ours:.2g} ({both:.2g})"
            )
        return row

    def figure(self) -> Figure:
        if self.shown:
            return TokenView(self.shown).figure()
        return side_by_side([functools.partial(self.draw, shown, cost) for shown, cost in self.panels])

    def draw(self, shown: str, cost: str, axes: Axes) -> None:
        """One of the `panels`."""
        if cost:
            self._draw_curves(axes, shown, cost)
        else:
            self._draw_measure(axes, shown)

    def _draw_curves(self, axes: Axes, exam: str, cost: str) -> None:
        for index, arm in enumerate(self.arms):
            means = arm.means(exam)
            style: dict[str, Any] = {"color": colour(index), "label": arm.label, "zorder": 100 - index}
            shade: dict[str, Any] = {"color": colour(index), "alpha": 0.15, "linewidth": 0}
            low, high = arm.band(exam)
            if not arm.is_curve:
                axes.axhline(means[0], linestyle="dashed", linewidth=1, **style)
                axes.axhspan(low[0], high[0], **shade)
                continue
            x, means, low, high = (np.array(each)[self.logarithmic :] for each in (arm.costs[cost], means, low, high))
            axes.plot(x, means, marker="o", markersize=3, **style)
            axes.fill_between(x, low, high, **shade)
        axes.set(xlabel=AXES[cost], ylabel=TITLES[exam], xscale="log" if self.logarithmic else "linear")
        if exam not in DIVERGENCES:
            axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))

    def _draw_measure(self, axes: Axes, name: str) -> None:
        for index, arm in enumerate(self.arms):
            if values := arm.measures.get(name):
                axes.bar(index, np.mean(values), yerr=_deviation(values), color=colour(index), label=arm.label)
        axes.set(ylabel=name, xticks=[])


def side_by_side(panels: Sequence[Callable[[Axes], None]]) -> Figure:
    """They share the first one's legend."""
    rows = 2 if len(panels) > 5 else 1
    across = len(panels) // rows
    figure = Figure(figsize=(max(7, 3.9 * across), 3.7 * rows), dpi=110, layout="constrained")
    for axes, draw in zip(figure.subplots(rows, across, squeeze=False).flat, panels, strict=True):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = int(14 * figure.get_figwidth() / (max(map(len, labels)) + 6))  # about 14 characters fit in an inch
    figure.legend(handles, labels, loc="outside lower center", ncols=max(1, columns), frameon=False, fontsize="small")
    return figure


def _deviation(values: list[float]) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else 0.0


def _spread(values: list[float], form: str) -> str:
    return form.format(np.mean(values)) + (
        f" ± {form.format(_deviation(values)).rstrip('%')}" if len(values) > 1 else ""
    )
