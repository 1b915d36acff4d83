"""A teacher on the same devices as the student: one forward pass over each micro-batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Array, Float, Int, Shaped

from opd_jax.data.batch import Batch, Episode
from opd_jax.models.feed import MicroBatch
from opd_jax.models.flops import Work, flops
from opd_jax.models.head import hidden_states
from opd_jax.models.layers import Hidden
from opd_jax.models.model import Model, model_jit
from opd_jax.objectives.divergences import pick, top_k
from opd_jax.objectives.tokens import Given
from opd_jax.objectives.vocabulary import Logits
from opd_jax.parallel.mesh import on_mesh
from opd_jax.teachers.interface import ALTERNATIVES, Feed, Shown, Softmax


class WholeScores(NamedTuple):
    """The teacher's whole distribution at every position, kept as its two factors."""

    per_position: Hidden
    head: Shaped[Array, "vocab width"]

    def through_head(self, chunk: Float[Array, "tokens width"], softmax: Softmax) -> Logits:
        return softmax.logits(chunk, self.head)

    def beside(self, student: Given, chunk: Logits, softmax: Softmax) -> Given:
        return student._replace(teacher=softmax(chunk, merge_stops=True))

    def shown(self, targets: Int[Array, " tokens"], chunk: Logits, softmax: Softmax) -> Shown:
        logprobs = softmax(chunk)
        return Shown(pick(logprobs, targets), *top_k(logprobs, min(ALTERNATIVES, softmax.vocabulary.size)))


@dataclass(frozen=True, eq=False)
class LocalTeacher:
    model: Model

    def expect(self, episode: Episode, step: int) -> None:
        pass

    def score(self, episodes: Sequence[Episode], feed: Feed) -> Iterator[tuple[MicroBatch, WholeScores]]:
        for batch in feed(episodes, [self.model]):
            yield batch, score_batch(self.model, batch.on_devices)

    def flops(self, episodes: Sequence[Episode]) -> int:
        return flops(self.model, Work.of(episodes, teacher=True))


def score_batch(teacher: Model, batch: Batch) -> WholeScores:
    """The head is left to whoever reads the scores, who runs it a chunk at a time."""
    return WholeScores(_score(teacher, batch), teacher.head)


@model_jit
def _score(teacher: Model, batch: Batch) -> Hidden:
    with on_mesh(teacher.mesh):
        return hidden_states(teacher, batch.teacher_inputs)
