"""The scoring step: one forward pass of the teacher over a micro-batch."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from opd_jax.data.batch import Batch
from opd_jax.models.head import head_logprobs, hidden_states, map_chunks
from opd_jax.models.layers import Hidden
from opd_jax.models.model import Model
from opd_jax.objectives.divergences import pick
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.mesh import on_mesh


class Scores(NamedTuple):
    """The teacher's whole distribution at every position, kept as its two factors."""

    hidden: Hidden
    head: Float[Array, "vocab width"]
    logprobs: Float32[Array, "rows length"]  # of the targets, with the stop tokens merged


def score_batch(
    teacher: Model, batch: Batch, vocabulary: Vocabulary, temperature: float = 1.0, targets: bool = True
) -> Scores:
    """Exact losses do not read `logprobs`; `targets=False` leaves them zero and saves a pass over the head."""
    hidden, logprobs = _score(teacher, batch, temperature, vocabulary, targets)
    return Scores(hidden, teacher.head, logprobs)


@functools.partial(jax.jit, static_argnames=("vocabulary", "targets"))
def _score(
    teacher: Model, batch: Batch, temperature: float, vocabulary: Vocabulary, targets: bool
) -> tuple[Hidden, Float32[Array, "rows length"]]:
    def score_chunk(chunk: tuple[Array, Array]) -> tuple[None, Array]:
        logprobs = vocabulary.merge_stops(head_logprobs(chunk[0], teacher.head, teacher.dtype, vocabulary, temperature))
        return None, pick(logprobs, vocabulary.merged_ids(chunk[1]))

    with on_mesh(teacher.mesh):
        hidden = hidden_states(teacher, batch.teacher_inputs)
        if not targets:
            return hidden, jnp.zeros_like(batch.weights)
        return hidden, map_chunks(score_chunk, (hidden, batch.targets), batch.mask)[1]
