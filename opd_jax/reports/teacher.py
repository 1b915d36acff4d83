"""The teacher's scores, from the files that `opd eval --out` wrote, paired with the runs' evaluations."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opd_jax.checkpoints.scores import MORE_IS_BETTER, measure_of
from opd_jax.errors import UserError
from opd_jax.files import location, read_json
from opd_jax.reports.curves import Chart, Point

Result = dict[str, Any]


def teacher_scores(files: Sequence[str | Path], charts: list[Chart]) -> dict[str, Point]:
    """By the measure's name. Of two results on the same problems, a chart takes the one with its number of samples."""
    results = {str(file): _read(file) for file in files}
    scores, unmatched = {}, dict.fromkeys(results)
    for chart in charts if results else ():
        if not chart.measure.better:
            continue
        run, readings = next(iter(chart.readings.items()))
        ours = read_json(run.evaluation_file(chart.measure.name.removeprefix("eval/"), readings[0].step))
        matching = [file for file, theirs in results.items() if _same_problems(ours, theirs)]
        if matching:
            best = max(matching, key=lambda file: results[file].get("samples") == ours.get("samples"))
            scores[chart.measure.name] = _point(results[best])
        unmatched = {file: None for file in unmatched if file not in matching}
    for file in unmatched:
        raise UserError(
            f"{file} is a score of {results[file]['task']} on {results[file].get('data')}, and no run was evaluated "
            "on those problems. Evaluate the teacher with the runs' task, --data and --max-rows."
        )
    return scores


def _read(file: str | Path) -> Result:
    result = read_json(location(file)) if location(file).is_file() else {}
    scored = MORE_IS_BETTER.keys() & result.keys() and isinstance(result[measure_of(result)], int | float)
    if not scored or "task" not in result:
        raise UserError(f"--teacher takes the file that `opd eval --model TEACHER --out FILE` wrote, not {file}.")
    return result


def _same_problems(ours: Result, theirs: Result) -> bool:
    """The task `loss` and earlier releases note only the data's name."""
    data = "data_checksum" if "data_checksum" in ours.keys() & theirs.keys() else "data"
    return all(ours.get(key) == theirs.get(key) for key in ("task", "problems", data))


def _point(result: Result) -> Point:
    low, high = result.get("interval") or (float("nan"),) * 2
    return Point(0, 0.0, result[measure_of(result)], 0.0, 1, low, high, result.get("lower_bound", False))
