"""A teacher on the same devices as the student: one forward pass over each micro-batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax

from opd_jax.data.batch import Batch, Episode
from opd_jax.models.feed import MicroBatch
from opd_jax.models.flops import Work, flops
from opd_jax.models.head import hidden_states
from opd_jax.models.layers import Hidden
from opd_jax.models.model import Model
from opd_jax.parallel.mesh import on_mesh
from opd_jax.teachers.interface import Feed, Scores


@dataclass(frozen=True, eq=False)
class LocalTeacher:
    model: Model

    def score(self, episodes: Sequence[Episode], feed: Feed) -> Iterator[tuple[MicroBatch, Scores]]:
        for batch in feed(episodes, [self.model]):
            yield batch, score_batch(self.model, batch.on_devices)

    def flops(self, episodes: Sequence[Episode]) -> int:
        return flops(self.model, Work.of(episodes, teacher=True))


def score_batch(teacher: Model, batch: Batch) -> Scores:
    """The head is left to whoever reads the scores, who runs it a chunk at a time."""
    return Scores(_score(teacher, batch), teacher.head)


@jax.jit
def _score(teacher: Model, batch: Batch) -> Hidden:
    with on_mesh(teacher.mesh):
        return hidden_states(teacher, batch.teacher_inputs)
