"""Turns each host's episodes into micro-batches whose number and shapes all hosts agree on."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from opd_jax.data.batch import Batch, Episode, Layout, Weight, even_weights, fill, unpack
from opd_jax.data.row_lengths import RowLengths, plan_micro_batches
from opd_jax.models.flops import Work, flops
from opd_jax.models.model import Model
from opd_jax.parallel import hosts
from opd_jax.parallel.devices import round_up
from opd_jax.parallel.parts import local_rows, my_part, shard_rows


class MicroBatch(NamedTuple):
    on_host: Batch
    mesh: Mesh

    @property
    def on_devices(self) -> Batch:
        """Uploaded at each use, so that a waiting micro-batch takes no device memory."""
        return shard_rows(self.on_host, self.mesh)

    def with_facts(self, facts: dict[str, np.ndarray]) -> "MicroBatch":
        return self._replace(on_host=self.on_host._replace(facts=facts))

    def unpack(self, values: dict[str, jax.Array]) -> dict[int, dict[str, np.ndarray]]:
        return unpack(self.on_host, local_rows(values))


def layout_for(models: Sequence[Model]) -> Layout:
    """The densest layout that all the models can read."""
    cannot_share = any(model.kernels.layout == "packed" or model.architecture.recurrence for model in models)
    return "packed" if cannot_share else "shared"


def micro_batches(
    episodes: Sequence[Episode],
    models: Sequence[Model],
    longest: int = 0,
    tokens: int = 0,
    weights: Sequence[Weight] = (),
    one_length: bool = False,
) -> list[MicroBatch]:
    """About `tokens` on each row shard at a time. Calls with no episode over `longest` tokens share a few shapes.

    With `one_length` they share one, at the cost of more padding.
    """
    mesh, layouts = models[0].mesh, [layout_for(models)]
    if models[0].kernels.long_attention:
        layouts.append("few")
    found = max(hosts.gather(max((episode.columns for episode in episodes), default=1)))
    if 0 < longest < found:  # as when a hook writes the teacher's context. Each new length is compiled, so round it
        found = round_up(found, 1 << max(0, found.bit_length() - 3))
    choices = RowLengths.of(max(longest, found), tokens, models[0].kernels.row_multiple)
    if one_length:
        choices = RowLengths(choices.all[-1], choices.all[-1:])
    rows = my_part(mesh).shards
    plans = {layout: plan_micro_batches(episodes, rows, choices, layout) for layout in layouts}

    ours = {layout: [each.length for each in plan] for layout, plan in plans.items()}
    theirs, gains = zip(*hosts.gather((ours, _gain_of_few(episodes, models) / rows)), strict=True)
    lengths = {
        layout: [max(each) for each in itertools.zip_longest(*(own[layout] for own in theirs), fillvalue=0)]
        for layout in layouts
    }
    layout = min(layouts, key=lambda layout: sum(lengths[layout]) - (min(gains) if layout == "few" else 0))
    weights = weights or even_weights(episodes)
    return [
        MicroBatch(fill(episodes, plan.rows if plan else [], rows, length, weights, layout), mesh)
        for length, plan in itertools.zip_longest(lengths[layout], plans[layout])
    ]


def _gain_of_few(episodes: Sequence[Episode], models: Sequence[Model]) -> float:
    """The time that `long_attention` saves, counted in columns. To pay, it must exceed the prompts that it repeats."""
    if not models[0].kernels.long_attention:
        return 0
    if any(len(episode.prompts[0]) != len(episode.prompts[1]) for episode in episodes):
        return -math.inf  # the shorter prompt would leave a gap in the row
    # On an H100, it saves about as long on each FLOP of attention as the products take for one.
    attention = Work.of(episodes)._replace(tokens=0, outputs=0)
    return sum(flops(model, attention) for model in models) / sum(flops(model, Work(1, 0, 0)) for model in models)
