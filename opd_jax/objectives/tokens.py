"""What a loss may read about each token. Whatever it reads is computed, or the run is refused at the start."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from opd_jax.errors import UserError
from opd_jax.objectives.advantages import Span
from opd_jax.objectives.divergences import Buckets, LogProbs, PerToken, bucket, pick, top_k
from opd_jax.objectives.inputs import LossInputs

if TYPE_CHECKING:
    from opd_jax.objectives.objective import Objective


class Tokens:
    """Only the student's log-probabilities carry a gradient."""

    def __init__(self, inputs: LossInputs, objective: "Objective"):
        self._inputs, self._objective = inputs, objective
        # Noted as the loss runs, so that the step computes only these.
        self.reads: set[str] = set()  # inputs, facts, settings, and how much of the teacher
        self.references: set[str] = set()
        self.summed: list[tuple[Span, PerToken]] = []  # its calls of `future`, `past` and `sequence_mean`

    # Distributions. With `loss.top_k`, each is over the teacher's k likeliest tokens and one bucket for the rest.

    @property
    def student(self) -> LogProbs:
        return self._over_outcomes(self._inputs.student)

    @property
    def teacher(self) -> LogProbs:
        if not self._objective.top_k:
            self.reads.add("teacher_whole")
        return self._inputs.served.bucketed if self._inputs.served else self._over_outcomes(self._input("teacher"))

    def reference(self, name: str) -> LogProbs:
        """Of the model `references.NAME`."""
        return self._over_outcomes(self._reference(name))

    @property
    def targets(self) -> Int[Array, "*tokens"]:
        """The target token's column in those distributions."""
        if self._objective.top_k:
            raise UserError(
                "with loss.top_k a token may have no column of its own, so there are no tokens.targets. "
                "Read tokens.student_logprobs and tokens.teacher_logprobs."
            )
        return self._input("targets")

    # The target token's log-probability, always in the whole distribution.

    @property
    def student_logprobs(self) -> PerToken:
        return pick(self._inputs.student, self._input("targets"))

    @property
    def teacher_logprobs(self) -> PerToken:
        if self._inputs.served:
            return self._inputs.served.logprobs
        return pick(self._input("teacher"), self._input("targets"))

    def reference_logprobs(self, name: str) -> PerToken:
        return pick(self._reference(name), self._input("targets"))

    @property
    def sampler_logprobs(self) -> PerToken:
        return self._input("sampler_logprobs")

    @property
    def ratio(self) -> PerToken:
        """p_student / p_sampler."""
        return jnp.exp(self.student_logprobs - self.sampler_logprobs)

    @property
    def teacher_rewards(self) -> PerToken:
        """r = logp_teacher - logp_sampler. A student that has changed since it sampled takes the sampler's place."""
        ours = jax.lax.stop_gradient(self.student_logprobs) if self._objective.off_policy else self.sampler_logprobs
        return self.teacher_logprobs - ours

    @property
    def teacher_returns(self) -> PerToken:
        """sum_(k>=0) discount^k * r_(t+k)."""
        rewards = self.teacher_rewards
        return rewards + self.future(rewards)

    # Sums along a sequence, with no gradient. A loss sees a chunk of tokens at a time, so the step first calls it on
    # every chunk to collect `values`.

    def future(self, values: PerToken) -> PerToken:
        """sum_(k>=1) discount^k * values_(t+k)."""
        self.reads.add("discount")
        return self._along_sequence("future", values) if self.discounted else jnp.zeros_like(values)

    def past(self, values: PerToken) -> PerToken:
        """sum_(k>=1) values_(t-k)."""
        return self._along_sequence("past", values)

    def sequence_mean(self, values: PerToken) -> PerToken:
        return self._along_sequence("mean", values)

    def future_baseline(self, values: PerToken) -> PerToken:
        """A guess at `future(values)` that neither this token nor a later one affects: subtracting it adds no bias."""
        if not self.discounted:
            return jnp.zeros_like(values)
        return self.horizon * self.past(values) / jnp.maximum(self.position, 1)

    # Where the token stands, and what its rollout earned.

    @property
    def position(self) -> Int[Array, "*tokens"]:
        """Among the sequence's trained tokens, from 0."""
        return self._fact("position")

    @property
    def length(self) -> Int[Array, "*tokens"]:
        """The number of trained tokens in its sequence."""
        return jnp.maximum(self._fact("length"), 1)  # padding has 0, and a loss may divide by it

    @property
    def horizon(self) -> PerToken:
        """The discounted number of tokens still to come, judged by the batch's other rollouts."""
        self.reads.add("sampler_logprobs")  # only rollouts have one
        return self._fact("horizon")

    @property
    def step(self) -> Int[Array, ""]:
        """From 1. It is one number for all tokens."""
        return jnp.asarray(self._objective.step)

    @property
    def source(self) -> Int[Array, "*tokens"]:
        """The index of its source in the mixture."""
        return self._fact("source")

    @property
    def reward(self) -> PerToken:
        return self._fact("reward")

    @property
    def group_reward(self) -> PerToken:
        """The mean reward of its prompt's samples."""
        return self._fact("group_reward")

    @property
    def task_advantages(self) -> PerToken:
        """(reward - group_reward) * reward.coefficient. A loss that reads it applies `teacher_coefficient` itself."""
        return self._input("task_advantages")

    # Settings.

    @property
    def discounted(self) -> bool:
        return self._objective.discount is not None

    @property
    def rewarded(self) -> bool:
        return self._objective.rewarded

    @property
    def teacher_coefficient(self) -> float:
        self.reads.add("teacher_coefficient")
        return self._objective.teacher_coefficient

    def _over_outcomes(self, logprobs: LogProbs) -> Buckets:
        self.reads.add("top_k")
        return bucket(logprobs, self._top_ids) if self._objective.top_k else logprobs

    @functools.cached_property
    def _top_ids(self) -> Int[Array, "*tokens k"]:
        self.reads.add("teacher_top_k")
        if self._inputs.served:
            return self._inputs.served.top_ids
        return top_k(self._input("teacher"), self._objective.top_k)[1]

    def _along_sequence(self, span: Span, values: PerToken) -> PerToken:
        if jnp.shape(values) not in ((), self._inputs.targets.shape):
            raise UserError(
                f"a sum along a sequence takes one number for each token, not the shape {jnp.shape(values)}."
            )
        values = jnp.broadcast_to(jnp.asarray(values, jnp.float32), self._inputs.targets.shape)
        self.summed.append((span, jax.lax.stop_gradient(values)))
        return self._inputs.sums.get(len(self.summed) - 1, jnp.full(values.shape, jnp.nan))

    def _reference(self, name: str) -> LogProbs:
        self.references.add(name)
        if name not in self._inputs.references:
            raise UserError(f"it reads the reference {name}. Name that model with --config.references.{name}=MODEL.")
        return self._inputs.references[name]

    def _fact(self, name: str) -> Any:
        return self._read(name, self._inputs.facts.get(name))

    def _input(self, name: str) -> Any:
        return self._read(name, getattr(self._inputs, name))

    def _read(self, name: str, value: Any) -> Any:
        self.reads.add(name)
        if value is None:
            raise UserError(f"it reads tokens.{name}, which this run does not have.")
        return value
