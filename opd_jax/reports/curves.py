"""From runs' metrics and evaluations to curves: at each step, the mean and spread over a group's seeds."""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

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

    def best(self, curve: list[Point]) -> Point:
        """Of a score: the first step, from 0, with the best mean. A step that some runs lack does not count."""
        return max(curve, key=lambda point: (point.runs, self.measure.better * point.mean))


def make_charts(groups: list[RunGroup]) -> list[Chart]:
    found: dict[Measure, list[list[Reading]]] = defaultdict(lambda: [[] for _ in groups])
    for index, group in enumerate(groups):
        for run in group.runs:
            for reading in _readings(run):
                found[reading.measure][index].append(reading)

    titles = Counter(measure.title for measure in found)
    charts = []
    for measure in sorted(found, key=_position):
        curves = [_curve(readings) for readings in found[measure]]
        if titles[measure.title] > 1:  # one task, evaluated in ways that cannot be compared
            measure = measure._replace(title=f"{measure.title} ({measure.name.removeprefix('eval/')})")
        charts.append(Chart(measure, curves))
    return charts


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
            title = f"Evaluation {result.get('task', label)}: {key.replace('reverse_kl', 'reverse KL')}"
            measure = Measure(f"eval/{label}", title, key == "accuracy", 1 if MORE_IS_BETTER[key] else -1)
            low, high = result.get("interval") or (math.nan, math.nan)
            if _is_finite(result[key]):
                bound = result.get("lower_bound", False)
                readings.append(Reading(measure, step, flops.get(step, math.nan), result[key], (low, high), bound))
    return readings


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
