"""From an update's examples to their gradient: packed into micro-batches, each of which adds its part to a sum."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from opd_jax.data.batch import Batch, Weight, spread
from opd_jax.models.feed import MicroBatch, micro_batches
from opd_jax.models.head import hidden_states, map_chunks
from opd_jax.models.model import Model, Weights, model_jit, working_copy
from opd_jax.objectives.advantages import Horizons, along_sequence
from opd_jax.objectives.divergences import LogProbs, PerToken
from opd_jax.objectives.inputs import FACTS, LossInputs
from opd_jax.objectives.objective import Objective
from opd_jax.objectives.vocabulary import Logits, Vocabulary
from opd_jax.parallel.mesh import on_mesh
from opd_jax.parallel.parts import Part
from opd_jax.parallel.signals import Poll, stop_if_signalled
from opd_jax.parallel.storage import Trained, ready
from opd_jax.teachers.interface import Scores, Softmax, Teacher
from opd_jax.teachers.local import WholeScores
from opd_jax.training.clock import Clock
from opd_jax.training.examples import Example
from opd_jax.training.metrics import Statistics, overlap_statistic, token_statistics

Pack = Callable[[list[Example], Teacher, Sequence[Model]], list[MicroBatch]]


@dataclass(frozen=True)
class Packer:
    normalise: str  # "token" or "sequence"
    longest: int  # positions of the longest episode
    micro_tokens: int
    one_length: bool
    part: Part

    def for_update(self, mine: list[Example], batch: list[Example], objective: Objective, mean_length: float) -> Pack:
        """`mine` is this host's share of the update. The loss is divided by the size of all hosts' shares together."""

        def size(example: Example) -> float:
            if self.normalise == "sequence":
                return 1
            # A divisor that followed this step's random cuts would bias the gradient, so it is the last step's.
            return example.episode.trained_tokens if example.token_weights is None else mean_length

        divisor, horizons = sum(self.part.gather(sum(map(size, mine)))), _horizons_by_source(batch, objective)

        def weight(example: Example) -> Weight:
            own = example.weight / divisor / (example.episode.trained_tokens if self.normalise == "sequence" else 1)
            return own if example.token_weights is None else own * example.token_weights

        def pack(examples: list[Example], teacher: Teacher, models: Sequence[Model]) -> list[MicroBatch]:
            episodes, weights = [teacher.for_packing(each.episode) for each in examples], list(map(weight, examples))
            batches = micro_batches(episodes, models, self.longest, self.micro_tokens, weights, self.one_length)
            facts = [_facts(example, objective.needs.facts, horizons) for example in examples]
            empty = {name: np.zeros(0, FACTS[name]) for name in objective.needs.facts}
            return [each.with_facts(spread(each.on_host, facts, empty)) for each in batches]

        return pack


def _horizons_by_source(batch: list[Example], objective: Objective) -> dict[int, Horizons]:
    lengths: dict[int, list[int]] = {}
    for example in batch if "horizon" in objective.needs.facts else ():
        lengths.setdefault(example.source, []).append(example.episode.trained_tokens)
    return {source: Horizons(each, objective.discount or 0) for source, each in lengths.items()}


def _facts(example: Example, names: list[str], horizons: dict[int, Horizons]) -> dict[str, np.ndarray]:
    """For each of its trained tokens."""
    length = example.episode.trained_tokens
    facts: dict[str, Any] = {
        "position": np.arange(length),
        "length": length,
        "source": example.source,
        "reward": example.rewards.get("reward"),
        "group_reward": example.group_reward,
        "horizon": horizons and horizons[example.source].of(length),
    }
    return {name: np.broadcast_to(facts[name], length).astype(FACTS[name]) for name in names}


class GradientSettings(NamedTuple):
    vocabulary: Vocabulary
    temperature: float
    remat: bool


class Gradient(NamedTuple):
    values: Weights
    loss: float
    micro_batches: int
    padding_share: float
    statistics: dict[tuple[int, int], dict[str, np.ndarray]]  # of this host's trained tokens, by example


class GradientSum:
    """The host reads each micro-batch's statistics while the next one runs, so the devices never wait for it.

    Any further ahead, it would hold more scores on the devices, and a signal would wait for all that was queued.
    """

    def __init__(
        self, student: Model, objective: Objective, settings: GradientSettings, clock: Clock, interruptible: bool
    ):
        clock.start()
        self.objective, self.settings, self.clock, self.interruptible = objective, settings, clock, interruptible
        self.values, self.student = zero_gradients(student), working_copy(student)
        clock.ends_with("update", self.student.trainable)
        self.unread: tuple[list[Example], MicroBatch, Statistics] | None = None
        self.statistics: dict[tuple[int, int], dict[str, np.ndarray]] = {}
        self.loss, self.micro_batches, self.padding, self.positions = 0.0, 0, 0, 0

    def add(
        self, examples: list[Example], batch: MicroBatch, scores: Scores | None, references: dict[str, WholeScores]
    ) -> None:
        """`batch` holds some of `examples`."""
        self.clock.ends_with("score", (scores, references))
        poll = Poll() if self.interruptible else None  # queued first, so that its answer does not wait for the gradient
        self.values, statistics = accumulate_gradients(
            self.values, self.student, batch.on_devices, scores, self.objective, *self.settings, references
        )
        self.clock.ends_with("update", statistics)
        self._read_statistics()
        self.unread = examples, batch, statistics
        if poll:
            poll.stop_if_signalled()

    def finish(self, part: Part) -> Gradient:
        self._read_statistics()
        if self.interruptible:
            stop_if_signalled()
        loss, padding, positions = np.sum(part.gather([self.loss, self.padding, self.positions]), axis=0).tolist()
        return Gradient(self.values, loss, self.micro_batches, padding / max(positions, 1), self.statistics)

    def _read_statistics(self) -> None:
        if not self.unread:
            return
        examples, batch, statistics = self.unread
        self.micro_batches += 1
        self.padding += int((batch.on_host.inputs.segments < 0).sum())
        self.positions += batch.on_host.mask.size
        for index, values in batch.unpack(statistics).items():
            self.loss += float(values.pop("loss").sum())
            self.statistics[examples[index].key] = values


def zero_gradients(student: Model) -> Weights:
    return {name: jnp.zeros_like(weight, jnp.float32) for name, weight in student.trainable.items()}


class Chunk(NamedTuple):
    """Positions of a micro-batch. A model's entry is its last hidden states, until its head makes them logits."""

    batch: Batch
    student: Array
    teacher: Any
    references: dict[str, Array]
    sums: dict[int, Array]  # see `LossInputs.sums`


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
    references: Mapping[str, WholeScores] | None = None,
) -> tuple[Weights, Statistics]:
    """Adds the gradient of sum(batch.weights * token losses) to `gradients`. Also returns per-token statistics.

    The head runs forward and backward on one chunk at a time, between the decoder's forward and backward passes.
    `student` should be a `working_copy`.
    """
    references = references or {}
    heads = Heads(student, scores, references, objective, Softmax(student.dtype, vocabulary, temperature))
    with on_mesh(student.mesh):
        # The gradient is taken for float32 stand-ins of the weights. See `Trained`.
        masters = student.constrain(jax.tree.map(jnp.zeros_like, gradients))
        hidden, backward = jax.vjp(lambda x: hidden_states(_with_gradient_to(student, x), batch.inputs, remat), masters)
        everything = Chunk(
            batch._replace(inputs=None, teacher_inputs=None),  # type: ignore[arg-type]
            hidden,
            scores and scores.per_position,
            {name: each.per_position for name, each in references.items()},
            {},
        )

        # A discount, or any sum along a sequence, needs values from all chunks before the loss can be taken on one.
        for sums in objective.needs.passes:
            numbers = [number for number, _ in sums]
            _, values = map_chunks(functools.partial(heads.values_to_sum, numbers), everything, batch.mask)
            for (number, span), each in zip(sums, values, strict=True):
                everything.sums[number] = along_sequence(
                    span, each, batch.mask, batch.inputs.segments, objective.discount
                )

        head_master, to_head = (
            {n: x for n, x in tree.items() if n == student.head_name} for tree in (masters, gradients)
        )
        run_chunk = functools.partial(heads.loss_and_gradient, head_master)
        to_head, (to_hidden, statistics) = map_chunks(run_chunk, everything, batch.mask, to_head)
        gradients = gradients | student.constrain(to_head)

        # Each layer adds to the sum in place. That saves a whole gradient, unless the `data` axis makes XLA build one.
        totals = jax.tree.map(jax.new_ref, gradients)
        backward.with_refs(totals)(to_hidden)  # type: ignore[attr-defined]
        return student.constrain(jax.tree.map(jax.freeze, totals)), statistics


def _with_gradient_to(student: Model, masters: Weights) -> Model:
    return student.with_weights({name: Trained(student.weights[name], masters[name]) for name in masters})


@dataclass(frozen=True)
class Heads:
    """From a chunk of every model's hidden states to the loss, and back."""

    student: Model
    scores: Scores | None
    references: Mapping[str, WholeScores]
    objective: Objective
    softmax: Softmax

    @property
    def merge_stops(self) -> bool:
        """Imitation learns the very stop token that the data has. For all else, stopping is one event."""
        compares = self.scores is not None or bool(self.references)
        return compares or self.objective.needs.own_samples or self.objective.rewarded

    def loss_and_gradient(self, head_master: Weights, chunk: Chunk) -> tuple[Weights, tuple[Array, Statistics]]:
        """The gradient for the head, if it is trained; that for the hidden states; and the statistics."""
        softmax, weights = self.softmax, chunk.batch.weights
        chunk = self._with_frozen_logits(chunk)

        def student_logits(hidden: Array, head_master: Weights) -> Logits:
            return softmax.logits(hidden, ready(_with_gradient_to(self.student, head_master).head, self.student.dtype))

        def token_losses(logprobs: LogProbs) -> tuple[PerToken, Statistics]:
            without_teacher, inputs = self._loss_inputs(logprobs, chunk)
            losses, own_metrics = self.objective(inputs)
            if inputs.scored is not None and inputs.escape_penalty is not None:  # the teacher has another tokenizer
                losses = (
                    jnp.where(inputs.scored, losses, 0) + self.objective.teacher_coefficient * inputs.escape_penalty
                )
            losses = jnp.where(chunk.batch.mask, losses, 0).astype(jnp.float32)
            return losses, token_statistics(without_teacher, inputs) | own_metrics

        logits, head_backward = jax.vjp(student_logits, chunk.student, head_master)
        losses, loss_backward, statistics = jax.vjp(token_losses, softmax(logits, self.merge_stops), has_aux=True)
        to_logits = softmax.vocabulary.gradient(
            logits, softmax.temperature, self.merge_stops, lambda weights: loss_backward(weights)[0], weights
        )
        to_hidden, to_head = head_backward(to_logits)

        statistics |= overlap_statistic(
            lambda x, few: self._loss_inputs(softmax(x, self.merge_stops), few)[1], logits, chunk
        )
        return to_head, (to_hidden, statistics | {"loss": weights * losses})

    def values_to_sum(self, numbers: list[int], chunk: Chunk) -> tuple[None, list[PerToken]]:
        logprobs = self.softmax(self.softmax.logits(chunk.student, self.student.head), self.merge_stops)
        values = self.objective.values_to_sum(self._loss_inputs(logprobs, self._with_frozen_logits(chunk))[1])
        return None, [values[number] for number in numbers]

    def _with_frozen_logits(self, chunk: Chunk) -> Chunk:
        return chunk._replace(
            teacher=self.scores and self.scores.apply_head(chunk.teacher, self.softmax),
            references={
                name: each.apply_head(chunk.references[name], self.softmax) for name, each in self.references.items()
            },
        )

    def _loss_inputs(self, logprobs: LogProbs, chunk: Chunk) -> tuple[LossInputs, LossInputs]:
        """Without the teacher, and with it."""
        batch = chunk.batch
        inputs = LossInputs(
            student=logprobs,
            targets=self.softmax.vocabulary.merged_ids(batch.targets) if self.merge_stops else batch.targets,
            sampler_logprobs=batch.sampler_logprobs,
            task_advantages=batch.advantages if self.objective.rewarded else None,
            references={name: self.softmax(logits, merge_stops=True) for name, logits in chunk.references.items()},
            facts=batch.facts,
            sums=chunk.sums,
        )
        return inputs, self.scores.add_to(inputs, chunk.teacher, self.softmax) if self.scores else inputs
