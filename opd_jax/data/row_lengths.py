"""Chooses the length of each micro-batch's rows, out of a few, since each length is a program to compile."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from opd_jax.data.batch import Episode, Layout, RowPlan, plan_rows
from opd_jax.parallel.devices import divide_up, round_up, tiles

_TOLERATED_PADDING = 0.05  # less is not worth another program
_HALVINGS = 5


class RowLengths(NamedTuple):
    usual: int
    all: tuple[int, ...]  # rising

    @classmethod
    def of(cls, longest: int, usual: int, multiple: int) -> Self:
        """Halves of the usual length for a batch's last rows, and doubles of it up to the longest episode."""
        usual = round_up(usual or tiles().micro_batch, multiple)
        halves = (round_up(divide_up(usual, 2**times), multiple) for times in range(1, _HALVINGS + 1))
        doubles = (usual * 2**times for times in range((longest // usual).bit_length()))
        lengths = {usual, round_up(max(longest, usual), multiple)}
        lengths |= {length for length in halves if 8 * length >= tiles().micro_batch}
        lengths |= {length for length in doubles if 4 * length <= 3 * longest}
        return cls(usual, tuple(sorted(lengths)))

    def holding(self, columns: int) -> int:
        return next(length for length in self.all if length >= columns)


def fitted_length(
    target: float, completion: int, prompt: float, longest_prompt: int, sharing: int, multiple: int
) -> int:
    """A row of about `target` tokens that completions of full length fill, where `sharing` of them have one prompt.

    Many rollouts run to their limit, and four of 1,024 tokens would miss a row of 4,096 by their prompt.
    """

    def row_of(count: int) -> tuple[float, int]:
        """The share of padding, and the length, with a little room for longer prompts."""
        prompts = divide_up(count, sharing) + bool(count % sharing and sharing % count)
        used = count * completion + prompts * prompt
        length = round_up(math.ceil(used + min(prompts * (longest_prompt - prompt), used / 32)), multiple)
        return 1 - used / length, length

    count = max(1, round(target / (completion + prompt / sharing)))
    nearest = row_of(count)
    return (nearest if nearest[0] <= _TOLERATED_PADDING or count == 1 else min(nearest, row_of(count + 1)))[1]


class Planned(NamedTuple):
    """A micro-batch."""

    length: int
    rows: list[RowPlan]


def plan_micro_batches(episodes: Sequence[Episode], rows: int, lengths: RowLengths, layout: Layout) -> list[Planned]:
    """All of one length if that pads little. Else each is as short as it can be, and the last is split up."""

    def used(row: RowPlan) -> int:
        return sum(
            episodes[group[0]].prefix_length + sum(len(episodes[index].completion) for index in group) for group in row
        )

    def plan(chosen: Sequence[int], length: int) -> list[Planned]:
        found = sorted(plan_rows(episodes, chosen, length, layout), key=used, reverse=True)
        return [Planned(length, found[first : first + rows]) for first in range(0, len(found), rows)]

    def trimmed(plans: list[Planned]) -> list[Planned]:
        return [each._replace(length=lengths.holding(used(each.rows[0]))) for each in plans]

    def columns(plans: list[Planned]) -> int:
        return rows * sum(each.length for each in plans)

    longest = max((episode.columns for episode in episodes), default=1)
    best = plan(range(len(episodes)), lengths.holding(max(longest, lengths.usual)))
    enough = sum(used(row) for each in best for row in each.rows) / (1 - _TOLERATED_PADDING)
    if columns(best) <= enough:
        return best
    best = latest = trimmed(best)
    for length in reversed(lengths.all):
        last = [index for row in latest[-1].rows for group in row for index in group]
        if columns(best) > enough and max(episodes[index].columns for index in last) <= length < latest[-1].length:
            latest = latest[:-1] + trimmed(plan(last, length))
            best = min(best, latest, key=columns)
    return sorted(best, key=lambda each: -each.length)
