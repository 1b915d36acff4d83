"""The gradient of the loss on one micro-batch, added to a running sum."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from opd_jax.data.batch import Batch
from opd_jax.models.head import hidden_states, map_chunks
from opd_jax.models.model import Model, Weights
from opd_jax.objectives.advantages import discounted_returns
from opd_jax.objectives.divergences import entropy, pick, top_k_overlap
from opd_jax.objectives.objective import Objective
from opd_jax.objectives.tokens import Given
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.mesh import on_mesh
from opd_jax.teachers.interface import Scores, Softmax

OVERLAP_K = 16
Statistics = dict[str, Array]
Chunk = dict[str, Any]  # some positions of the batch, of the student's hidden states, and of the teacher's scores


def zero_gradients(student: Model) -> Weights:
    return jax.tree.map(jnp.zeros_like, student.trainable)


@functools.partial(jax.jit, static_argnames=("vocabulary", "remat"), donate_argnames="gradients")
def accumulate_gradients(
    gradients: Weights,
    student: Model,
    batch: Batch,
    scores: Scores | None,
    objective: Objective,
    vocabulary: Vocabulary,
    temperature: float = 1.0,
    remat: bool = False,
) -> tuple[Weights, Statistics]:
    """Adds the gradient of sum(batch.weights * token losses) to `gradients`. Also returns per-token statistics.

    The head runs forward and backward in one pass over each chunk, between the decoder's two passes.
    """
    softmax = Softmax(student.dtype, vocabulary, temperature)
    # Imitation learns the very stop token that the data has. For all else, stopping is one event.
    imitates = scores is None and not objective.needs.own_samples and not objective.rewarded

    def alone(hidden: Array, head: Array, chunk: Chunk) -> Given:
        ours, targets = softmax(hidden, head), chunk["batch"].targets
        if not imitates:
            ours, targets = vocabulary.merge_stops(ours), vocabulary.merged_ids(targets)
        advantages = chunk["batch"].advantages if objective.rewarded else None
        return Given(ours, targets, None, chunk["batch"].sampler_logprobs, advantages, chunk.get("futures"))

    def with_teacher(ours: Given, chunk: Chunk) -> Given:
        return ours if scores is None else scores.beside(ours, chunk["teacher"], softmax)

    def values_to_sum(chunk: Chunk) -> tuple[None, tuple[Array, ...]]:
        return None, objective.to_sum(with_teacher(alone(chunk["student"], student.head, chunk), chunk))

    def chunk_loss(hidden: Array, trained_head: Weights, chunk: Chunk) -> tuple[Array, Statistics]:
        ours = alone(hidden, student.with_weights(trained_head).head, chunk)
        tokens = with_teacher(ours, chunk)
        losses, own_metrics = objective(tokens)
        counted = chunk["batch"].mask if tokens.scored is None else chunk["batch"].mask & tokens.scored
        losses = chunk["batch"].weights * jnp.where(counted, losses, 0)
        return losses.sum(), _statistics(ours, tokens) | own_metrics | {"loss": losses}

    def run_chunk(chunk: Chunk) -> tuple[Weights, tuple[Array, Statistics]]:
        trained_head = {name: weight for name, weight in student.trainable.items() if name == student.head_name}
        differentiate = jax.grad(chunk_loss, (0, 1), has_aux=True)
        (to_hidden, to_head), statistics = differentiate(chunk["student"], trained_head, chunk)
        return to_head, (to_hidden, statistics)

    with on_mesh(student.mesh):
        hidden, backward = jax.vjp(
            lambda trainable: hidden_states(student.with_weights(trainable), batch.inputs, remat), student.trainable
        )
        inputs: Chunk = {"batch": batch, "student": hidden, "teacher": scores and scores.per_position}
        if objective.discount is not None:
            _, to_sum = map_chunks(values_to_sum, inputs, batch.mask)
            inputs["futures"] = tuple(
                discounted_returns(values, batch.mask, batch.inputs.segments, objective.discount) - values
                for values in to_sum
            )
        to_head, (to_hidden, statistics) = map_chunks(run_chunk, inputs, batch.mask)
        gradients = gradients | {name: gradients[name] + value for name, value in student.constrain(to_head).items()}

        # Each layer adds to the sum in place. That saves a whole gradient, unless the `data` axis makes XLA build one.
        sums = jax.tree.map(jax.new_ref, gradients)
        backward.with_refs(sums)(to_hidden)  # type: ignore[attr-defined]
        return student.constrain(jax.tree.map(jax.freeze, sums)), statistics


def _statistics(ours: Given, tokens: Given) -> Statistics:
    """Those that the teacher's scores allow."""
    statistics = {"student_entropy": entropy(ours.student)}
    if ours.sampler_logprobs is not None:
        statistics["sampler_gap"] = jnp.abs(pick(ours.student, ours.targets) - ours.sampler_logprobs)
    if tokens.teacher is not None or tokens.listed:
        statistics["reverse_kl"] = tokens.reverse_kl
    if tokens.teacher is not None:
        statistics["teacher_entropy"] = entropy(tokens.teacher)
        statistics["top_k_overlap"] = top_k_overlap(tokens.student, tokens.teacher, OVERLAP_K)
    if tokens.scored is not None and tokens.shared_mass is not None:
        statistics |= {"aligned_share": tokens.scored, "shared_mass": tokens.shared_mass}
    return statistics


def of_scored_tokens(statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """An episode's statistics, without the positions at which the teacher said nothing."""
    if "aligned_share" not in statistics:
        return statistics
    scored, everywhere = statistics["aligned_share"], ("aligned_share", "shared_mass", "student_entropy", "sampler_gap")
    return {name: values if name in everywhere else values[scored] for name, values in statistics.items()}
