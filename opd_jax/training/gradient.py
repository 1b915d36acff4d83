"""The gradient of the loss on one micro-batch, added to a running sum."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from opd_jax.data.batch import Batch
from opd_jax.models.head import hidden_states, map_chunks
from opd_jax.models.model import Model, Weights, model_jit
from opd_jax.objectives.advantages import discounted_returns
from opd_jax.objectives.divergences import LogProbs, PerToken, entropy, pick, top_k_overlap
from opd_jax.objectives.objective import Objective
from opd_jax.objectives.tokens import Given
from opd_jax.objectives.vocabulary import Logits, Vocabulary
from opd_jax.parallel.mesh import on_mesh
from opd_jax.parallel.storage import Trained, ready
from opd_jax.teachers.interface import Scores, Softmax

OVERLAP_K = 16
_OVERLAP_STRIDE = 32  # `top_k_overlap` costs as much as the loss, so it is taken at one token in so many
Statistics = dict[str, Array]
Chunk = dict[str, Any]  # some positions of the batch, of the student's hidden states, and of the teacher's scores


def zero_gradients(student: Model) -> Weights:
    return {name: jnp.zeros_like(weight, jnp.float32) for name, weight in student.trainable.items()}


@functools.partial(model_jit, static_argnames=("vocabulary", "remat"), donate_argnames="gradients")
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
    `student` is best a `working_copy`.
    """
    softmax = Softmax(student.dtype, vocabulary, temperature)
    # Imitation learns the very stop token that the data has. For all else, stopping is one event.
    merge_stops = scores is not None or objective.needs.own_samples or objective.rewarded

    def teachers_logits(chunk: Chunk) -> Chunk:
        return chunk | {"teacher": scores and scores.through_head(chunk["teacher"], softmax)}

    def given(logprobs: LogProbs, chunk: Chunk) -> tuple[Given, Given]:
        """What a loss is given: the student alone, and with its teacher."""
        own = chunk["batch"]
        targets = vocabulary.merged_ids(own.targets) if merge_stops else own.targets
        advantages = own.advantages if objective.rewarded else None
        ours = Given(logprobs, targets, None, own.sampler_logprobs, advantages, chunk.get("futures"))
        return ours, ours if scores is None else scores.beside(ours, chunk["teacher"], softmax)

    def with_gradient_to(masters: Weights) -> Model:
        return student.with_weights({name: Trained(student.weights[name], masters[name]) for name in masters})

    def values_to_sum(chunk: Chunk) -> tuple[None, tuple[Array, ...]]:
        logprobs = softmax(softmax.logits(chunk["student"], student.head), merge_stops)
        return None, objective.to_sum(given(logprobs, teachers_logits(chunk))[1])

    def token_losses(logprobs: LogProbs, chunk: Chunk) -> tuple[PerToken, Statistics]:
        ours, tokens = given(logprobs, chunk)
        losses, own_metrics = objective(tokens)
        if tokens.scored is not None:
            losses = jnp.where(tokens.scored, losses, 0) + objective.teacher_coefficient * tokens.escape_penalty
        return jnp.where(chunk["batch"].mask, losses, 0).astype(jnp.float32), _statistics(ours, tokens) | own_metrics

    def overlap(logits: Logits, chunk: Chunk) -> Statistics:
        few_logits, few = jax.tree.map(lambda x: x[::_OVERLAP_STRIDE], (logits, chunk))
        _, tokens = given(softmax(few_logits, merge_stops), few)
        if tokens.teacher is None:
            return {}
        found = top_k_overlap(tokens.student, tokens.teacher, OVERLAP_K)
        return {"top_k_overlap": jnp.full(len(logits), jnp.nan).at[::_OVERLAP_STRIDE].set(found)}

    def students_logits(hidden: Array, head_master: Weights) -> Logits:
        return softmax.logits(hidden, ready(with_gradient_to(head_master).head, student.dtype))

    def run_chunk(chunk: Chunk) -> tuple[Weights, tuple[Array, Statistics]]:
        chunk, weights = teachers_logits(chunk), chunk["batch"].weights
        head_master = {name: master for name, master in masters.items() if name == student.head_name}
        logits, head_backward = jax.vjp(students_logits, chunk["student"], head_master)
        losses, loss_backward, statistics = jax.vjp(
            lambda logprobs: token_losses(logprobs, chunk), softmax(logits, merge_stops), has_aux=True
        )
        to_logits = vocabulary.gradient(logits, temperature, merge_stops, lambda w: loss_backward(w)[0], weights)
        to_hidden, to_head = head_backward(to_logits)
        return to_head, (to_hidden, statistics | overlap(logits, chunk) | {"loss": weights * losses})

    with on_mesh(student.mesh):
        masters = student.constrain(jax.tree.map(jnp.zeros_like, gradients))
        hidden, backward = jax.vjp(
            lambda masters: hidden_states(with_gradient_to(masters), batch.inputs, remat), masters
        )
        without_inputs = batch._replace(inputs=None, teacher_inputs=None)  # type: ignore[arg-type]
        inputs: Chunk = {
            "batch": without_inputs,
            "student": hidden,
            "teacher": scores and scores.per_position,
        }
        if objective.discount is not None:
            _, to_sum = map_chunks(values_to_sum, inputs, batch.mask)
            inputs["futures"] = tuple(
                discounted_returns(values, batch.mask, batch.inputs.segments, objective.discount) - values
                for values in to_sum
            )
        to_head = {name: total for name, total in gradients.items() if name == student.head_name}
        to_head, (to_hidden, statistics) = map_chunks(run_chunk, inputs, batch.mask, to_head)
        gradients = gradients | student.constrain(to_head)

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
    if tokens.scored is not None:
        found = tokens.scored, tokens.shared_mass, tokens.escape_penalty
        statistics |= dict(zip(("aligned_share", "shared_mass", "escape_penalty"), found, strict=True))
    return statistics


def where_measured(statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """An episode's statistics, without the positions at which the teacher said nothing or that were not sampled."""
    scored = statistics.get("aligned_share", slice(None))
    everywhere = ("aligned_share", "shared_mass", "escape_penalty", "student_entropy", "sampler_gap")
    kept = {name: values if name in everywhere else values[scored] for name, values in statistics.items()}
    if "top_k_overlap" in kept:
        kept["top_k_overlap"] = kept["top_k_overlap"][~np.isnan(kept["top_k_overlap"])]
    return kept
