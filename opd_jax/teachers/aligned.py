"""A local teacher with another tokenizer. It reads its own tokens, and is compared on those that both models have.

Both distributions are renormalised over the shared tokens. With the rest as one bucket, the student would gain by
putting as much there as the teacher does, on any token at all. escape.py holds down what is left out.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, Shaped

from opd_jax.data.batch import Batch, Episode, Inputs, empty_batch, pack, spread
from opd_jax.models.feed import MicroBatch, layout_for
from opd_jax.models.flops import Work, flops
from opd_jax.models.head import hidden_states
from opd_jax.models.layers import Hidden
from opd_jax.models.model import Model, model_jit
from opd_jax.objectives.divergences import IMPOSSIBLE, LogProbs, pick, top_k
from opd_jax.objectives.inputs import LossInputs
from opd_jax.objectives.vocabulary import Logits, Vocabulary
from opd_jax.parallel import hosts
from opd_jax.parallel.devices import round_up, tiles
from opd_jax.parallel.mesh import constrain, on_mesh
from opd_jax.parallel.parts import shard_rows
from opd_jax.teachers import escape
from opd_jax.teachers.ahead import Ahead
from opd_jax.teachers.alignment import NONE, Aligned, Aligner
from opd_jax.teachers.interface import ALTERNATIVES, Feature, Softmax, Teacher, TeacherReport

_THREADS = 4  # the tokenizers library works outside Python's lock


class Positions(NamedTuple):
    """How each of the student's positions meets the teacher's tokens."""

    aligned: Bool[Any, "*tokens"]
    scored: Bool[Any, "*tokens"]  # aligned; and with a shared target, if the loss reads that
    ranges: Int[Any, "*tokens 2 2"]  # see `Aligned.ranges`


class Tables(NamedTuple):
    """See `Aligner` and `Spelling`."""

    shared: Int[Any, " student_vocab"]
    first_tokens: Int[Any, " student_vocab"]
    ranks: Int[Any, " teacher_vocab"]


Chunk = tuple[Logits, Positions]
Prepared = tuple[Inputs, Int[np.ndarray, "rows length"], Positions]  # see `_rows`


@struct.dataclass
class AlignedScores:
    per_position: tuple[Hidden, Positions]  # at the student's columns
    head: Shaped[Array, "vocab width"]
    tables: Tables
    vocabulary: Vocabulary = struct.field(pytree_node=False)  # the teacher's

    def apply_head(self, chunk: tuple[Float[Array, "tokens width"], Positions], softmax: Softmax) -> Chunk:
        hidden, positions = chunk
        return softmax.logits(hidden, self.head), positions

    def add_to(self, student: LossInputs, chunk: Chunk, softmax: Softmax) -> LossInputs:
        (logits, positions), (shared, first_tokens, ranks) = chunk, self.tables
        whole = self.vocabulary.logprobs(logits, softmax.temperature, merge_stops=True)
        theirs = jnp.take(whole, first_tokens, axis=-1)
        ours, our_mass = self._on_shared(student.student)
        sampler, lacking = student.sampler_logprobs, jnp.take(shared, student.targets) == NONE
        return student._replace(
            student=ours,
            teacher=self._on_shared(theirs)[0],
            # No loss that reads a token which the teacher lacks is kept, but it must be finite.
            targets=jnp.where(lacking, softmax.vocabulary.stop_ids[0], student.targets),
            sampler_logprobs=None if sampler is None else sampler - jax.lax.stop_gradient(our_mass),
            scored=positions.scored,
            shared_mass=jnp.exp(our_mass),
            escape_penalty=jnp.where(
                positions.aligned,
                escape.on_unshared_tokens(student.student, theirs, shared != NONE),
                escape.inside_a_teacher_token(pick(student.student, student.targets), whole, ranks, positions.ranges),
            ),
        )

    def report(self, targets: Int[Array, " tokens"], chunk: Chunk, softmax: Softmax) -> TeacherReport:
        """In the teacher's whole distribution, and with its own ids."""
        logits, positions = chunk
        theirs = softmax._replace(vocabulary=self.vocabulary)
        tokens = jnp.take(self.tables.shared, softmax.vocabulary.merged_ids(targets))
        known = positions.scored & (tokens != NONE)
        of_targets = jnp.where(known, pick(theirs(logits, merge_stops=True), tokens), jnp.nan)
        return TeacherReport(of_targets, *top_k(theirs(logits), ALTERNATIVES))

    def _on_shared(self, logprobs: LogProbs) -> tuple[LogProbs, Float[Array, " tokens"]]:
        """Renormalised; and the log of the mass that was there."""
        logprobs = jnp.where(self.tables.shared == NONE, IMPOSSIBLE, logprobs)
        mass = jax.nn.logsumexp(logprobs, axis=-1)
        return logprobs - mass[:, None], mass


class AlignedTeacher(Teacher):
    unsupported: ClassVar = {
        feature: f"needs a teacher with the student's tokenizer, and {{name}} has another: {reason}"
        for feature, reason in {
            Feature.EMA: "it follows the student's weights",
            Feature.DISCOUNT: "it would reward text that the teacher cannot score",
            Feature.SEQUENCE_SUMS: "some tokens would have no score",
            Feature.REFERENCES: "the loss sees only the tokens that they share",
            Feature.TASK_REWARD: "the student is then trained only on the tokens that they share",
            Feature.MANY_TURNS: "its turns are written in the student's template",
            Feature.DOCUMENTS: "its windows are cut from the student's tokens",
            Feature.STEPS: "some tokens would have no score. Give `train` a loss of your own",
        }.items()
    }

    def __init__(self, model: Model, aligner: Aligner, reads_targets: bool):
        """If the loss reads the target token, positions whose target the teacher lacks are not scored."""
        self.model, self.models, self.aligner, self.reads_targets = model, [model], aligner, reads_targets
        self._alignments = Ahead(aligner, ThreadPoolExecutor(_THREADS))
        ranks = np.pad(
            aligner.theirs.ranks, (0, aligner.vocabulary.rows - aligner.vocabulary.size), constant_values=NONE
        )
        self._tables = jax.make_array_from_process_local_data(
            NamedSharding(model.mesh, PartitionSpec()), Tables(aligner.shared, aligner.first_tokens, ranks)
        )

    def expect(self, episode: Episode, step: int) -> None:
        self._alignments.start(episode, step)

    def for_packing(self, episode: Episode) -> Episode:
        return replace(episode, teacher_prompt=None)  # the teacher has rows of its own

    def prepare(self, episodes: Sequence[Episode], batches: Sequence[MicroBatch]) -> list[Prepared]:
        alignments = hosts.together(lambda: self._alignments.results(episodes))
        rows = [self._rows(batch.on_host, alignments) for batch in batches]
        # Once for all micro-batches, as it waits for the devices.
        widths = np.max(hosts.gather([int((inputs.segments >= 0).sum(1).max()) for inputs, _ in rows]), axis=0)
        return [
            (_resized(inputs, used, columns.shape[1]), columns, self._positions(batch.on_host, alignments))
            for batch, (inputs, columns), used in zip(batches, rows, widths.tolist(), strict=True)
        ]

    def score(self, prepared: Prepared) -> AlignedScores:
        inputs, columns, positions = shard_rows(prepared, self.model.mesh)
        per_position = _score(self.model, inputs, columns), positions
        return AlignedScores(per_position, self.model.head, self._tables, self.aligner.vocabulary)

    def flops(self, episodes: Sequence[Episode]) -> int:
        return flops(self.model, Work.of(self._alignments.result(episode).episode for episode in episodes))

    def _positions(self, batch: Batch, alignments: list[Aligned]) -> Positions:
        empty = np.zeros(0, bool), np.zeros((0, 2, 2), np.int32)
        aligned, ranges = spread(batch, [(each.places != NONE, each.ranges) for each in alignments], empty)
        scored = aligned & self.aligner.is_shared(batch.targets) if self.reads_targets else aligned
        return Positions(aligned, scored, ranges)

    def _rows(self, batch: Batch, alignments: list[Aligned]) -> tuple[Inputs, Int[np.ndarray, "rows length"]]:
        """The same episodes in each row, in the teacher's tokens; and its column for each of the student's."""
        length = batch.mask.shape[1]
        members = [np.unique(row[row >= 0]).tolist() for row in batch.episodes]
        ample = max(length, *(sum(alignments[index].episode.columns for index in row) for row in members))
        packed, columns = [], [each.within for each in alignments]
        for row in members:
            episodes = [alignments[index].episode for index in row]
            (theirs,) = pack(episodes, 1, ample, layout=layout_for([self.model])) or [empty_batch(1, ample)]
            packed.append(theirs.inputs)
            for number, index in enumerate(row):
                first = np.argmax(theirs.episodes[0] == number)
                columns[index] = np.where(columns[index] == NONE, NONE, first + columns[index]).astype(np.int32)
        inputs = jax.tree.map(lambda *rows: np.concatenate(rows), *packed)
        return inputs, spread(batch, columns, np.zeros(0, np.int32))


def _resized(inputs: Inputs, used: int, length: int) -> Inputs:
    """The teacher's rows grow by quarters, so that only its forward pass is compiled again, and only a few times."""
    rows, ample = inputs.tokens.shape
    width = length + round_up(max(0, used - length), round_up(length // 4, tiles().attention))
    resized = empty_batch(rows, width).inputs
    for new, old in zip(jax.tree.leaves(resized), jax.tree.leaves(inputs), strict=True):
        new[:, : min(width, ample)] = old[:, :width]
    return resized


@model_jit
def _score(teacher: Model, inputs: Inputs, columns: Int[Array, "rows length"]) -> Hidden:
    with on_mesh(teacher.mesh):
        return constrain(jnp.take_along_axis(hidden_states(teacher, inputs), columns[..., None], axis=1), "rows")
