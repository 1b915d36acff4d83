"""Short names for groups of runs, from the settings in which they differ."""

import itertools
from collections.abc import Sequence
from typing import Any

from opd_jax.checkpoints.record import is_location

Settings = dict[str, Any]  # by dotted key; None where a run has no such setting


def by_importance(key: str) -> tuple[int, str]:
    """A sort key. The method says most about a run, and the optimizer's settings are often only tuned to it."""
    order = ("loss.name", "student.", "teacher.", "loss.", "", "eval.", "optimizer.", "content of ")
    return order.index(max(filter(key.startswith, order), key=len)), key


def value_order(value: Any) -> tuple[bool, Any]:
    """A sort key that puts 8 before 16, and numbers before text."""
    return (False, value) if isinstance(value, int | float) else (True, as_text(value))


def as_text(value: Any) -> str:
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "-" if value in (None, "") else str(value)


def count_distinct(settings: Sequence[Settings], keys: Sequence[str]) -> int:
    return len({tuple(repr(one[key]) for key in keys) for one in settings})


def identifying_keys(settings: Sequence[Settings], keys: Sequence[str]) -> list[str]:
    """Without those that follow from more important ones, as a learning rate does when each loss has its own."""
    kept, distinct = sorted(keys, key=by_importance), count_distinct(settings, keys)
    for key in kept[::-1]:
        if count_distinct(settings, rest := [other for other in kept if other != key]) == distinct:
            kept = rest
    return kept


def short_key(key: str, among: Sequence[str]) -> str:
    """`discount` for loss.discount and `loss` for loss.name, unless another key would get the same name."""

    def shortened(key: str) -> str:
        *groups, name = key.split(".")
        if not groups or key.startswith(("content of ", "eval.")):
            return key
        if name in ("name", "model", "path"):
            return groups[-1]
        return f"{groups[-1]} {name}" if name in ("coefficient", "prompts") else name.replace("_", " ")

    return shortened(key) if list(map(shortened, among)).count(shortened(key)) <= 1 else key


def short_values(settings: Sequence[Settings], key: str) -> list[str]:
    """FILE.py:NAME loses its file, and paths lose the folders that they all share, if that keeps them distinct."""
    texts = short = [as_text(one[key]) for one in settings]
    if key.endswith(".name"):
        short = [text.rpartition(":")[2] for text in texts]
    elif is_location(key):
        folders = zip(*(text.split("/")[:-1] for text in texts if "/" in text), strict=False)
        shared = "".join(f"{names[0]}/" for names in itertools.takewhile(lambda names: len(set(names)) == 1, folders))
        short = [text.removeprefix(shared) for text in texts]
    return short if all(short) and len(set(short)) == len(set(texts)) else texts


def short_labels(settings: Sequence[Settings], keys: Sequence[str]) -> list[str]:
    """Such as `jsd, discount=0.5`."""
    keys = identifying_keys(settings, keys)
    names = ["" if key == "loss.name" else f"{short_key(key, keys)}=" for key in keys]
    columns = [[name + value for value in short_values(settings, key)] for name, key in zip(names, keys, strict=True)]
    return [", ".join(column[row] for column in columns) for row in range(len(settings))]
