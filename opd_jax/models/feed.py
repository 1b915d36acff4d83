"""Turns each host's episodes into micro-batches whose number and shapes all hosts agree on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from opd_jax.data.batch import Batch, Episode, Layout, empty_batch, pack, row_length, unpack
from opd_jax.models.model import Model
from opd_jax.parallel import hosts
from opd_jax.parallel.devices import round_up
from opd_jax.parallel.parts import local_rows, my_part, shard_rows

_BUCKET = 128


class MicroBatch(NamedTuple):
    on_devices: Batch
    on_host: Batch
    indices: list[int]  # of the episodes that `on_host.episodes` counts

    def unpack(self, values: dict[str, jax.Array]) -> dict[int, dict[str, np.ndarray]]:
        return {self.indices[index]: found for index, found in unpack(self.on_host, local_rows(values)).items()}


def layout_for(models: Sequence[Model]) -> Layout:
    """The densest layout that all the models can read."""
    if any(model.attention == "cudnn" for model in models):
        return "single"
    return (
        "shared"
        if all(model.attention == "blockwise" and not model.architecture.recurrence for model in models)
        else "packed"
    )


def micro_batches(
    episodes: Sequence[Episode],
    models: Sequence[Model],
    longest: int = 0,
    tokens: int = 0,
    weights: Sequence[float] = (),
) -> Iterator[MicroBatch]:
    """About `tokens` on each row shard at a time. Calls with no episode over `longest` tokens share their shapes."""
    mesh, layout = models[0].mesh, layout_for(models)
    longest = max(longest, *hosts.gather(max((episode.columns for episode in episodes), default=1)))
    length = row_length(longest, tokens)

    # Where each row holds one episode, short ones go in shorter rows, and more of them.
    widths = sorted({round_up(-(-longest // n), _BUCKET) for n in (1, 2, 4)}) if layout == "single" else [length]
    chosen = [next(width for width in widths if episode.columns <= width) for episode in episodes]
    for width in widths:
        indices = [index for index, own in enumerate(chosen) if own == width]
        shape = my_part(mesh).shards * (length // width), width
        own_weights = [weights[index] for index in indices] if weights else ()
        batches = pack([episodes[index] for index in indices], *shape, own_weights, layout)
        batches += [empty_batch(*shape)] * (max(hosts.gather(len(batches))) - len(batches))
        for batch in batches:
            yield MicroBatch(shard_rows(batch, mesh), batch, indices)
