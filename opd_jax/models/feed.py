"""Turns each host's episodes into micro-batches whose number and shapes all hosts agree on."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from opd_jax.data.batch import Batch, Episode, Layout, empty_batch, pack, row_length, unpack
from opd_jax.models.model import Model
from opd_jax.parallel import hosts
from opd_jax.parallel.parts import local_rows, my_part, shard_rows


class MicroBatch(NamedTuple):
    on_host: Batch
    mesh: Mesh

    @property
    def on_devices(self) -> Batch:
        """Sent for each use, so that a micro-batch which waits takes none of their memory."""
        return shard_rows(self.on_host, self.mesh)

    def unpack(self, values: dict[str, jax.Array]) -> dict[int, dict[str, np.ndarray]]:
        return unpack(self.on_host, local_rows(values))


def layout_for(models: Sequence[Model]) -> Layout:
    """The densest layout that all the models can read."""
    cannot_share = any(model.attention == "splash" or model.architecture.recurrence for model in models)
    return "packed" if cannot_share else "shared"


def micro_batches(
    episodes: Sequence[Episode],
    models: Sequence[Model],
    longest: int = 0,
    tokens: int = 0,
    weights: Sequence[float] = (),
) -> list[MicroBatch]:
    """About `tokens` on each row shard at a time. Calls with no episode over `longest` tokens share their shapes."""
    mesh, layout = models[0].mesh, layout_for(models)
    longest = max(longest, *hosts.gather(max((episode.columns for episode in episodes), default=1)))
    shape = my_part(mesh).shards, row_length(longest, tokens)
    batches = pack(episodes, *shape, weights, layout)
    batches += [empty_batch(*shape)] * (max(hosts.gather(len(batches))) - len(batches))
    return [MicroBatch(batch, mesh) for batch in batches]
