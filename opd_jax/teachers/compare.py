"""Student against teacher, token by token, without training."""

import functools
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float32

from opd_jax.data.batch import Batch, Episode
from opd_jax.errors import DivergedError
from opd_jax.models.feed import micro_batches
from opd_jax.models.head import head_logprobs, hidden_states, map_chunks
from opd_jax.models.model import Model
from opd_jax.objectives.divergences import kl, pick, top_k
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel import hosts
from opd_jax.parallel.mesh import on_mesh
from opd_jax.teachers.interface import Scores
from opd_jax.teachers.local import score_batch

ALTERNATIVES = 5


def compare(
    student: Model, teacher: Model, episodes: Sequence[Episode], vocabulary: Vocabulary, length: int = 0
) -> list[dict[str, np.ndarray]]:
    """For each episode's trained tokens: both log-probabilities, the exact KL, and the teacher's favourites.

    Calls whose episodes are no longer than `length` share a compiled program.
    """
    results: dict[int, dict[str, np.ndarray]] = {}
    for batch in micro_batches(episodes, [student, teacher], length):
        scores = score_batch(teacher, batch.on_devices)
        results |= batch.unpack(_compare(student, batch.on_devices, scores, vocabulary))
    check_finite(result["reverse_kl"] for result in results.values())
    return [results[index] for index in range(len(episodes))]


def token_logprobs(
    model: Model, episodes: Sequence[Episode], vocabulary: Vocabulary, length: int = 0
) -> list[Float32[np.ndarray, " tokens"]]:
    """Of each episode's trained tokens, with each stop token on its own."""
    results: dict[int, dict[str, np.ndarray]] = {}
    for batch in micro_batches(episodes, [model], length):
        scores = score_batch(model, batch.on_devices)
        results |= batch.unpack({"logprobs": target_logprobs(model, batch.on_devices, scores, vocabulary, 1.0, False)})
    check_finite(result["logprobs"] for result in results.values())
    return [results[index]["logprobs"] for index in range(len(episodes))]


@functools.partial(jax.jit, static_argnames=("vocabulary", "merge_stops"))
def target_logprobs(
    model: Model, batch: Batch, scores: Scores, vocabulary: Vocabulary, temperature: float, merge_stops: bool
) -> Float32[Array, "rows length"]:
    """What `scores` give to the tokens of the batch. `model` supplies the mesh and dtype."""

    def score_chunk(chunk: tuple[Array, Array]) -> tuple[None, Array]:
        hidden, targets = chunk
        logprobs = head_logprobs(hidden, scores.head, model.dtype, vocabulary, temperature)
        if merge_stops:
            logprobs, targets = vocabulary.merge_stops(logprobs), vocabulary.merged_ids(targets)
        return None, pick(logprobs, targets)

    with on_mesh(model.mesh):
        return map_chunks(score_chunk, (scores.hidden, batch.targets), batch.mask)[1]


def check_finite(values: Iterable[np.ndarray]) -> None:
    if not all(hosts.gather(all(np.isfinite(each).all() for each in values))):
        raise DivergedError(
            "A model's outputs are not finite. Its weights may have diverged; try an earlier checkpoint."
        )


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
