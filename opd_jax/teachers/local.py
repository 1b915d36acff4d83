"""A teacher on the same devices as the student: one forward pass over each micro-batch."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxtyping import Array, Float, Int, Shaped

from opd_jax.data.batch import Batch, Episode, Inputs
from opd_jax.models.feed import MicroBatch
from opd_jax.models.flops import Work, flops
from opd_jax.models.head import hidden_states
from opd_jax.models.layers import Hidden
from opd_jax.models.model import Model, model_jit
from opd_jax.objectives.divergences import pick, top_k
from opd_jax.objectives.inputs import LossInputs
from opd_jax.objectives.vocabulary import Logits
from opd_jax.parallel.mesh import on_mesh
from opd_jax.teachers.interface import ALTERNATIVES, Softmax, Teacher, TeacherReport


class WholeScores(NamedTuple):
    """The teacher's whole distribution at every position, as its last hidden states and its head."""

    per_position: Hidden
    head: Shaped[Array, "vocab width"]

    def apply_head(self, chunk: Float[Array, "tokens width"], softmax: Softmax) -> Logits:
        return softmax.logits(chunk, self.head)

    def add_to(self, student: LossInputs, chunk: Logits, softmax: Softmax) -> LossInputs:
        return student._replace(teacher=softmax(chunk, merge_stops=True))

    def report(self, targets: Int[Array, " tokens"], chunk: Logits, softmax: Softmax) -> TeacherReport:
        logprobs = softmax(chunk)
        return TeacherReport(pick(logprobs, targets), *top_k(logprobs, min(ALTERNATIVES, softmax.vocabulary.size)))


class LocalTeacher(Teacher):
    def __init__(self, model: Model):
        self.model, self.models = model, [model]

    def score(self, prepared: MicroBatch) -> WholeScores:
        return score_batch(self.model, prepared.on_devices)

    def flops(self, episodes: Sequence[Episode]) -> int:
        return flops(self.model, Work.of(episodes, teacher=True))


def score_batch(teacher: Model, batch: Batch) -> WholeScores:
    return score_inputs(teacher, batch.teacher_inputs)


def score_inputs(model: Model, inputs: Inputs) -> WholeScores:
    """The head is left to whoever reads the scores, who runs it a chunk at a time."""
    return WholeScores(forward(model, inputs), model.head)


@model_jit
def forward(model: Model, inputs: Inputs) -> Hidden:
    with on_mesh(model.mesh):
        return hidden_states(model, inputs)
