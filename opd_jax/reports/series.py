"""`opd report --x KEY`: the groups that differ only in that setting form one line."""

from typing import Any, NamedTuple

from opd_jax.errors import UserError
from opd_jax.reports.groups import RunGroup
from opd_jax.reports.labels import count_distinct, short_key, short_labels, short_values, value_order

_RATE = "optimizer.learning_rate"


class Axis(NamedTuple):
    title: str
    ticks: dict[str, float]  # the setting's values, each with its place on the axis
    is_numeric: bool
    places: list[float]  # one for each group
    lines: dict[str, list[int]]  # by label: its groups, from left to right


def axis_of(key: str, groups: list[RunGroup]) -> Axis:
    settings = [group.settings for group in groups]
    if key not in settings[0]:
        hint = f"Choose one of: {', '.join(settings[0])}." if settings[0] else "They differ at most in their seed."
        raise UserError(f"--x takes a setting in which the groups of runs differ, and {key} is not one. {hint}")
    values: list[Any] = [one[key] for one in settings]
    texts, order = short_values(settings, key), sorted(range(len(groups)), key=lambda group: value_order(values[group]))
    is_numeric = all(type(value) in (int, float) for value in values)
    ticks: dict[str, float] = {}
    for group in order:
        ticks.setdefault(texts[group], values[group] if is_numeric else len(ticks))

    others = [other for other in settings[0] if other not in (key, _RATE)]
    if count_distinct(settings, [key, *others]) < len(groups):  # rates are compared, and not just tuned for each cell
        others.append(_RATE)
    labels = short_labels(settings, others)
    lines: dict[str, list[int]] = {label: [] for label in labels}
    for group in order:
        lines[labels[group]].append(group)
    return Axis(short_key(key, list(settings[0])), ticks, is_numeric, [ticks[text] for text in texts], lines)
