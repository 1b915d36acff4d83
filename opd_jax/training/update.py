"""The update step: the gradient of the loss on one micro-batch, added to a running sum."""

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
from opd_jax.objectives.losses import LOSSES, Objective, Tokens, token_losses
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.mesh import on_mesh
from opd_jax.teachers.local import Scores

OVERLAP_K = 16
Statistics = dict[str, Array]


def zero_gradients(student: Model) -> Weights:
    return jax.tree.map(jnp.zeros_like, student.trainable)


@functools.partial(jax.jit, static_argnames=("vocabulary", "rewarded", "remat"), donate_argnames="gradients")
def accumulate_gradients(
    gradients: Weights,
    student: Model,
    batch: Batch,
    scores: Scores | None,
    objective: Objective,
    vocabulary: Vocabulary,
    temperature: float = 1.0,
    rewarded: bool = False,
    remat: bool = False,
) -> tuple[Weights, Statistics]:
    """Adds the gradient of sum(batch.weights * token losses) to `gradients`. Also returns per-token statistics.

    The head runs forward and backward in one pass over each chunk, between the decoder's two passes.
    """
    loss = LOSSES[objective.name]
    logprobs = functools.partial(head_logprobs, dtype=student.dtype, vocabulary=vocabulary, temperature=temperature)

    def chunk_loss(hidden: Array, trained_head: Weights, chunk: dict[str, Any]) -> tuple[Array, Statistics]:
        batch = chunk["batch"]
        unmerged = logprobs(hidden, student.with_weights(trained_head).head)
        ours, targets = vocabulary.merge_stops(unmerged), vocabulary.merged_ids(batch.targets)
        theirs = ours
        statistics = {
            "student_entropy": entropy(ours),
            "sampler_gap": jnp.abs(pick(ours, targets) - batch.sampler_logprobs),
        }
        if scores is not None:
            theirs = vocabulary.merge_stops(logprobs(chunk["teacher"], scores.head))
            statistics["reverse_kl"] = kl(ours, theirs)
            statistics["teacher_entropy"] = entropy(theirs)
            statistics["top_k_overlap"] = top_k_overlap(ours, theirs, OVERLAP_K)
        if not (loss.teacher or loss.sampled):  # imitation learns the very stop token that the data has
            ours, targets = unmerged, batch.targets
        tokens = Tokens(
            ours, jax.lax.stop_gradient(theirs), targets, batch.sampler_logprobs, chunk["returns"], batch.advantages
        )
        losses = batch.weights * jnp.where(batch.mask, token_losses(tokens, objective, rewarded), 0)
        return losses.sum(), statistics | {"loss": losses}

    def run_chunk(chunk: dict[str, Any]) -> tuple[Weights, tuple[Array, Statistics]]:
        trained_head = {name: weight for name, weight in student.trainable.items() if name == student.head_name}
        (to_hidden, to_head), statistics = jax.grad(chunk_loss, (0, 1), has_aux=True)(
            chunk["student"], trained_head, chunk
        )
        return to_head, (to_hidden, statistics)

    with on_mesh(student.mesh):
        hidden, backward = jax.vjp(
            lambda trainable: hidden_states(student.with_weights(trainable), batch.inputs, remat), student.trainable
        )
        inputs = {"batch": batch, "student": hidden, "returns": jnp.zeros_like(batch.weights)}
        if scores is not None:
            rewards = scores.logprobs - batch.sampler_logprobs
            inputs["returns"] = discounted_returns(rewards, batch.mask, batch.inputs.segments, objective.discount)
            inputs["teacher"] = scores.hidden
        to_head, (to_hidden, statistics) = map_chunks(run_chunk, inputs, batch.mask)
        (to_decoder,) = backward(to_hidden)
        gradients = gradients | {name: gradients[name] + value for name, value in student.constrain(to_head).items()}
        return student.constrain(jax.tree.map(jnp.add, gradients, to_decoder)), statistics
