"""The gradient of the loss on one micro-batch, added to a running sum."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from opd_jax.data.batch import Batch
from opd_jax.models.head import head_logprobs, hidden_states, map_chunks
from opd_jax.models.model import Model, Weights
from opd_jax.objectives.advantages import discounted_returns
from opd_jax.objectives.divergences import entropy, kl, pick, top_k_overlap
from opd_jax.objectives.objective import Objective
from opd_jax.objectives.tokens import Given
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.mesh import on_mesh
from opd_jax.teachers.interface import Scores

OVERLAP_K = 16
Statistics = dict[str, Array]
Chunk = dict[str, Any]  # some positions of the batch, and of both models' hidden states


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
    logprobs = functools.partial(head_logprobs, dtype=student.dtype, vocabulary=vocabulary, temperature=temperature)
    # Imitation learns the very stop token that the data has. For all else, stopping is one event.
    imitates = scores is None and not objective.needs.own_samples and not objective.rewarded

    def given(hidden: Array, head: Array, chunk: Chunk) -> Given:
        ours, targets = logprobs(hidden, head), chunk["batch"].targets
        if not imitates:
            ours, targets = vocabulary.merge_stops(ours), vocabulary.merged_ids(targets)
        theirs = None if scores is None else vocabulary.merge_stops(logprobs(chunk["teacher"], scores.head))
        advantages = chunk["batch"].advantages if objective.rewarded else None
        return Given(ours, targets, theirs, chunk["batch"].sampler_logprobs, advantages, chunk.get("futures"))

    def values_to_sum(chunk: Chunk) -> tuple[None, tuple[Array, ...]]:
        return None, objective.to_sum(given(chunk["student"], student.head, chunk))

    def chunk_loss(hidden: Array, trained_head: Weights, chunk: Chunk) -> tuple[Array, Statistics]:
        tokens = given(hidden, student.with_weights(trained_head).head, chunk)
        losses, own_metrics = objective(tokens)
        losses = chunk["batch"].weights * jnp.where(chunk["batch"].mask, losses, 0)
        return losses.sum(), _statistics(tokens) | own_metrics | {"loss": losses}

    def run_chunk(chunk: Chunk) -> tuple[Weights, tuple[Array, Statistics]]:
        trained_head = {name: weight for name, weight in student.trainable.items() if name == student.head_name}
        differentiate = jax.grad(chunk_loss, (0, 1), has_aux=True)
        (to_hidden, to_head), statistics = differentiate(chunk["student"], trained_head, chunk)
        return to_head, (to_hidden, statistics)

    with on_mesh(student.mesh):
        hidden, backward = jax.vjp(
            lambda trainable: hidden_states(student.with_weights(trainable), batch.inputs, remat), student.trainable
        )
        inputs: Chunk = {"batch": batch, "student": hidden, "teacher": scores and scores.hidden}
        if objective.discount is not None:
            _, to_sum = map_chunks(values_to_sum, inputs, batch.mask)
            inputs["futures"] = tuple(
                discounted_returns(values, batch.mask, batch.inputs.segments, objective.discount) - values
                for values in to_sum
            )
        to_head, (to_hidden, statistics) = map_chunks(run_chunk, inputs, batch.mask)
        (to_decoder,) = backward(to_hidden)
        gradients = gradients | {name: gradients[name] + value for name, value in student.constrain(to_head).items()}
        return student.constrain(jax.tree.map(jnp.add, gradients, to_decoder)), statistics


def _statistics(tokens: Given) -> Statistics:
    statistics = {"student_entropy": entropy(tokens.student)}
    if tokens.sampler_logprobs is not None:
        statistics["sampler_gap"] = jnp.abs(pick(tokens.student, tokens.targets) - tokens.sampler_logprobs)
    if tokens.teacher is not None:
        statistics["reverse_kl"] = kl(tokens.student, tokens.teacher)
        statistics["teacher_entropy"] = entropy(tokens.teacher)
        statistics["top_k_overlap"] = top_k_overlap(tokens.student, tokens.teacher, OVERLAP_K)
    return statistics
