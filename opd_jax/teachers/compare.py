"""Student against teacher, token by token, without training."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from opd_jax.data.batch import Batch, Episode
from opd_jax.errors import DivergedError
from opd_jax.models.feed import micro_batches
from opd_jax.models.head import head_logits, hidden_states, map_chunks
from opd_jax.models.model import Model, model_jit
from opd_jax.objectives.divergences import pick
from opd_jax.objectives.inputs import LossInputs
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel import hosts
from opd_jax.parallel.mesh import on_mesh
from opd_jax.teachers.interface import Scores, Softmax, Teacher
from opd_jax.teachers.local import LocalTeacher, WholeScores, score_batch


def compare(
    student: Model, teacher: Model | Teacher, episodes: Sequence[Episode], vocabulary: Vocabulary, length: int = 0
) -> list[dict[str, np.ndarray]]:
    """For each episode's trained tokens: both log-probabilities, the KL, and the teacher's favourites.

    With another tokenizer, `scored` tells the aligned positions, and what the teacher cannot say is NaN.
    Calls whose episodes are no longer than `length` share a compiled program.
    """
    scorer = LocalTeacher(teacher) if isinstance(teacher, Model) else teacher
    batches = micro_batches([scorer.for_packing(each) for each in episodes], [student, *scorer.models], length)
    results: dict[int, dict[str, np.ndarray]] = {}
    for batch, prepared in zip(batches, scorer.prepare(episodes, batches), strict=True):
        scores = scorer.score(prepared)
        results |= batch.unpack(_compare(student, batch.on_devices, scores, vocabulary))
    check_finite(result["reverse_kl"][result.get("scored", ...)] for result in results.values())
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


@functools.partial(model_jit, static_argnames=("vocabulary", "merge_stops"))
def target_logprobs(
    model: Model, batch: Batch, scores: WholeScores, vocabulary: Vocabulary, temperature: float, merge_stops: bool
) -> Float32[Array, "rows length"]:
    """What `scores` give to the tokens of the batch. `model` supplies the mesh and dtype."""

    def score_chunk(chunk: tuple[Array, Array]) -> tuple[None, Array]:
        hidden, targets = chunk
        logprobs = vocabulary.logprobs(head_logits(hidden, scores.head, model.dtype), temperature, merge_stops)
        return None, pick(logprobs, vocabulary.merged_ids(targets) if merge_stops else targets)

    with on_mesh(model.mesh):
        return map_chunks(score_chunk, (scores.per_position, batch.targets), batch.mask)[1]


def check_finite(values: Iterable[np.ndarray]) -> None:
    if not all(hosts.gather(all(np.isfinite(each).all() for each in values))):
        raise DivergedError(
            "A model's outputs are not finite. Its weights may have diverged; try an earlier checkpoint."
        )


@functools.partial(model_jit, static_argnames="vocabulary")
def _compare(student: Model, batch: Batch, scores: Scores, vocabulary: Vocabulary) -> dict[str, Array]:
    softmax = Softmax(student.dtype, vocabulary, 1.0)

    def compare_chunk(chunk: tuple[Array, Any, Array]) -> tuple[None, dict[str, Array]]:
        hidden, theirs, targets = chunk
        ours, theirs = softmax.logits(hidden, student.head), scores.apply_head(theirs, softmax)
        inputs = scores.add_to(
            LossInputs(softmax(ours, merge_stops=True), vocabulary.merged_ids(targets)), theirs, softmax
        )
        shown = scores.report(targets, theirs, softmax)
        found = {
            "student_logprobs": pick(softmax(ours), targets),
            "reverse_kl": inputs.reverse_kl,
            "penalty": inputs.penalty,
        }
        if inputs.scored is not None:
            found["scored"] = inputs.scored
            found["reverse_kl"] = jnp.where(inputs.scored, inputs.reverse_kl, jnp.nan)
            found["penalty"] = jnp.where(jnp.isnan(shown.teacher_logprobs), jnp.nan, inputs.penalty)
        return None, found | shown._asdict()

    with on_mesh(student.mesh):
        per_position = (hidden_states(student, batch.inputs), scores.per_position, batch.targets)
        return map_chunks(compare_chunk, per_position, batch.mask)[1]
