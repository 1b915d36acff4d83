"""From runs' metrics and evaluations to curves: at each step, the mean and spread over a group's seeds."""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from opd_jax.checkpoints.record import flat_settings
from opd_jax.checkpoints.run import Run
from opd_jax.checkpoints.scores import MORE_IS_BETTER, measure_of, read_results
from opd_jax.errors import UserError
from opd_jax.reports.groups import RunGroup

# What is drawn from metrics.jsonl, in this order, each followed by its NAME/SOURCE.
METRICS = {
    "reverse_kl": "Reverse KL",
    "loss": "Loss",
    "reward": "Reward",
    "completion_length": "Completion length",
    "student_entropy": "Student entropy",
    "turns": "Turns",
    "tool_errors": "Tool errors",
}


class Measure(NamedTuple):
    name: str  # a key of metrics.jsonl, or eval/LABEL
    title: str
    is_share: bool = False
    better: int = 0  # for a score: 1 if more is better, and -1 if less is
    tag: str = ""  # for a score: eval/NAME/KEY, as in TensorBoard

    @property
    def short_title(self) -> str:
        """For print, such as `aime24 accuracy`."""
        if not self.better:
            return self.title
        name, _, score = self.title.removeprefix("Evaluation ").partition(": ")
        return f"Held-out {score}" if name in ("loss", "kl") else f"{name} {score}"

    @property
    def column(self) -> str:
        """Its name in a CSV file."""
        return self.tag or self.name


class Reading(NamedTuple):
    measure: Measure
    step: int
    flops: float  # NaN if unknown
    value: float
    interval: tuple[float, float] = (math.nan, math.nan)  # over a task's problems
    lower_bound: bool = False


class Point(NamedTuple):
    step: int
    flops: float
    mean: float
    deviation: float  # the sample standard deviation; 0 for one run
    runs: int  # that have a value at this step
    low: float  # the ends of the runs' intervals, averaged; NaN if there are none
    high: float
    lower_bound: bool


class Chart(NamedTuple):
    measure: Measure
    curves: list[list[Point]]  # one per group; empty where a group lacks the measure
    readings: dict[Run, list[Reading]]  # that the curves are the means of, in order of step

    def best(self, curve: list[Point]) -> Point:
        """Of a score: the first step, from 0, with the best mean. A step that some runs lack does not count."""
        return max(curve, key=lambda point: (point.runs, self.measure.better * point.mean))


def make_charts(groups: list[RunGroup]) -> list[Chart]:
    found: dict[Measure, dict[Run, list[Reading]]] = defaultdict(dict)
    for run in (run for group in groups for run in group.runs):
        for reading in _readings(run):
            found[reading.measure].setdefault(run, []).append(reading)

    titles = Counter(measure.title for measure in found)
    charts = []
    for measure in sorted(found, key=_position):
        by_run = found[measure]
        curves = [_curve([reading for run in group.runs for reading in by_run.get(run, ())]) for group in groups]
        if measure.tag and titles[measure.title] > 1:  # one task, evaluated in ways that cannot be compared
            title, key = f"{measure.title} ({measure.name.rpartition('-')[2]})", measure.tag.rpartition("/")[2]
            measure = measure._replace(title=title, tag=f"{measure.name}/{key}")
        charts.append(Chart(measure, curves, by_run))
    return charts


def main_charts(charts: list[Chart]) -> list[Chart]:
    """Those by which a paper compares runs: the scores, or without any the KL and the reward, or else the loss."""
    scores = [chart for chart in charts if chart.measure.better]
    logged = [chart for chart in charts if chart.measure.name in ("reverse_kl", "reward")]
    return scores or logged or [chart for chart in charts if chart.measure.name == "loss"]


def is_final(point: Point, group: RunGroup) -> bool:
    """Whether every run of the group has a value there, and has no steps left to take."""
    return point.runs == len(group.runs) and point.step >= flat_settings(group.runs[0].record)["steps"]


def _position(measure: Measure) -> tuple[int, str]:
    kinds, kind = ["eval", *METRICS], measure.name.partition("/")[0]
    return kinds.index(kind) if kind in kinds else len(kinds), measure.name


def _curve(readings: list[Reading]) -> list[Point]:
    by_step = defaultdict(list)
    for reading in readings:
        by_step[reading.step].append(reading)
    curve = []
    for step, found in sorted(by_step.items()):
        flops, values, lows, highs = np.array([(each.flops, each.value, *each.interval) for each in found], float).T
        deviation = values.std(ddof=1) if len(values) > 1 else 0.0
        bound = any(each.lower_bound for each in found)
        curve.append(Point(step, flops.mean(), values.mean(), deviation, len(values), lows.mean(), highs.mean(), bound))
    return curve


def _readings(run: Run) -> list[Reading]:
    """Values that are null or not finite are left out."""
    try:
        lines = {line["step"]: line for line in run.metrics()}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{run.metrics_file} has a line that is not a step's metrics. Remove that line.") from error
    flops = {0: 0} | {step: line["total_flops"] for step, line in lines.items() if _is_finite(line.get("total_flops"))}

    readings, record = [], run.record
    for step, line in lines.items():
        for name, value in line.items():
            if (measure := _measure(name, record)) and _is_finite(value):
                readings.append(Reading(measure, step, flops.get(step, math.nan), value))
    for label in {file.parent.name for file in run.evaluation_files()}:
        for step, result in read_results(run, label).items():
            key = measure_of(result)
            name, better = label.rpartition("-")[0], 1 if MORE_IS_BETTER[key] else -1
            title = f"Evaluation {name}: {key.replace('reverse_kl', 'reverse KL')}"
            measure = Measure(f"eval/{label}", title, key == "accuracy", better, f"eval/{name}/{key}")
            low, high = result.get("interval") or (math.nan, math.nan)
            if _is_finite(result[key]):
                bound = result.get("lower_bound", False)
                readings.append(Reading(measure, step, flops.get(step, math.nan), result[key], (low, high), bound))
    return sorted(readings, key=lambda reading: reading.step)


def _measure(name: str, record: dict[str, Any]) -> Measure | None:
    """None for a metric that is not drawn."""
    metric, _, detail = name.partition("/")
    if name in record.get("loss_metrics", ()):
        return Measure(name, name)
    if metric == "reward" and detail and detail not in record.get("mixture", ()):  # a named part
        return Measure(name, f"Reward: {detail}")
    return Measure(name, METRICS[metric] + (detail and f" on {detail}")) if metric in METRICS else None


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
