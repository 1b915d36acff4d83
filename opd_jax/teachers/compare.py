"""Student against teacher, token by token, without training."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from opd_jax.data.batch import Batch, Episode
from opd_jax.models.feed import micro_batches
from opd_jax.models.head import head_logprobs, hidden_states, map_chunks
from opd_jax.models.model import Model
from opd_jax.objectives.divergences import kl, pick, top_k
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.mesh import on_mesh
from opd_jax.teachers.local import Scores, score_batch

ALTERNATIVES = 5


def compare(
    student: Model, teacher: Model, episodes: Sequence[Episode], vocabulary: Vocabulary, length: int = 0
) -> list[dict[str, np.ndarray]]:
    """For each episode's trained tokens: both log-probabilities, the exact KL, and the teacher's favourites.

    Calls whose episodes are no longer than `length` share a compiled program.
    """
    results: dict[int, dict[str, np.ndarray]] = {}
    for batch in micro_batches(episodes, [student, teacher], length):
        scores = score_batch(teacher, batch.on_devices, vocabulary, targets=False)
        results |= batch.unpack(_compare(student, batch.on_devices, scores, vocabulary))
    return [results[index] for index in range(len(episodes))]


@functools.partial(jax.jit, static_argnames="vocabulary")
def _compare(student: Model, batch: Batch, scores: Scores, vocabulary: Vocabulary) -> dict[str, Array]:
    def compare_chunk(chunk: tuple[Array, Array, Array]) -> tuple[None, dict[str, Array]]:
        student_hidden, teacher_hidden, targets = chunk
        ours = head_logprobs(student_hidden, student.head, student.dtype, vocabulary, 1.0)
        theirs = head_logprobs(teacher_hidden, scores.head, student.dtype, vocabulary, 1.0)
        ours_merged, theirs_merged = vocabulary.merge_stops(ours), vocabulary.merge_stops(theirs)
        top_logprobs, top_ids = top_k(theirs, min(ALTERNATIVES, vocabulary.size))
        return None, {
            "student_logprobs": pick(ours, targets),
            "teacher_logprobs": pick(theirs, targets),
            "reverse_kl": kl(ours_merged, theirs_merged),
            "penalty": pick(ours_merged - theirs_merged, vocabulary.merged_ids(targets)),
            "teacher_top_ids": top_ids,
            "teacher_top_logprobs": top_logprobs,
        }

    with on_mesh(student.mesh):
        inputs = (hidden_states(student, batch.inputs), scores.hidden, batch.targets)
        return map_chunks(compare_chunk, inputs, batch.mask)[1]
