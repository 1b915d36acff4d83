"""What a loss may ask about each token. Whatever it asks for is computed, or the run is refused at the start."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from opd_jax.errors import UserError
from opd_jax.objectives.divergences import LogProbs, PerToken, bucket, bucket_tail, kl, pick


class Listed(NamedTuple):
    """All that is known of a teacher that does not give its whole distribution. NumPy on the host."""

    logprobs: Float[Any, "*tokens"]  # of the token which stands here, with stopping as one event
    own_logprobs: Float[Any, "*tokens"]  # with each stop token on its own
    top_ids: Int[Any, "*tokens k"]
    top_logprobs: Float[Any, "*tokens k"]
    rest: Float[Any, "*tokens"]  # the log-probability of all but the top k

    def bucketed(self, student: LogProbs) -> tuple[LogProbs, LogProbs]:
        return bucket(student, self.top_ids), jnp.concatenate([self.top_logprobs, self.rest[..., None]], axis=-1)


class Given(NamedTuple):
    """What a step has computed. None is what it has not."""

    student: LogProbs
    targets: Int[Array, "*tokens"]
    teacher: LogProbs | None = None
    sampler_logprobs: PerToken | None = None
    task_advantages: PerToken | None = None
    futures: tuple[PerToken, ...] | None = None  # the answers to a loss's calls of `future`, in order
    listed: Listed | None = None  # in place of `teacher`
    scored: Bool[Array, "*tokens"] | None = None  # if the teacher cannot score every position
    shared_mass: PerToken | None = None  # the student's on the tokens that `student` was renormalised over
    escape_penalty: PerToken | None = None  # for the student's probability of what the teacher cannot score

    @property
    def penalty(self) -> PerToken:
        """logp_student - logp_teacher, of the token which stands here."""
        if self.listed:
            return pick(self.student, self.targets) - self.listed.logprobs
        assert self.teacher is not None
        return pick(self.student - self.teacher, self.targets)

    @property
    def reverse_kl(self) -> PerToken:
        """Exact if it can be; else over the teacher's top k, which is a lower bound; else the sampled estimate."""
        if self.teacher is not None:
            return kl(self.student, self.teacher)
        assert self.listed
        return kl(*self.listed.bucketed(self.student)) if self.listed.top_ids.shape[-1] else self.penalty


class Tokens:
    """Only the student's log-probabilities carry a gradient."""

    def __init__(self, given: Given, top_k: int = 0, discount: float | None = None, teacher_coefficient: float = 1.0):
        self._given, self._top_k, self._discount, self._coefficient = given, top_k, discount, teacher_coefficient
        self.asked: set[str] = set()  # fields of `Given`, settings, and how much of the teacher
        self.to_sum: list[PerToken] = []  # the arguments of `future`

    @property
    def student(self) -> LogProbs:
        """The next-token distribution. With `loss.top_k`, over the teacher's k tokens and one bucket for the rest."""
        self.asked.add("top_k")
        return self._bucketed[0] if self._top_k else self._given.student

    @property
    def teacher(self) -> LogProbs:
        """Over the same outcomes as `student`."""
        self.asked |= {"top_k"} if self._top_k else {"top_k", "teacher_whole"}
        return self._bucketed[1] if self._top_k else self._get("teacher")

    @property
    def targets(self) -> Int[Array, "*tokens"]:
        """The column of `student` and `teacher` that holds the token which stands here."""
        if self._top_k:
            raise UserError(
                "with loss.top_k a token may have no column of its own, so there are no tokens.targets. "
                "Read tokens.student_logprobs and tokens.teacher_logprobs."
            )
        return self._get("targets")

    @property
    def student_logprobs(self) -> PerToken:
        """Of the token which stands here, in the whole distribution."""
        return pick(self._given.student, self._get("targets"))

    @property
    def teacher_logprobs(self) -> PerToken:
        if self._given.listed:
            return self._given.listed.logprobs
        return pick(self._get("teacher"), self._get("targets"))

    @property
    def sampler_logprobs(self) -> PerToken:
        return self._get("sampler_logprobs")

    @property
    def ratio(self) -> PerToken:
        """p_student / p_sampler."""
        return jnp.exp(self.student_logprobs - self.sampler_logprobs)

    @property
    def teacher_returns(self) -> PerToken:
        """sum_(k>=0) discount^k * r_(t+k), with r = logp_teacher - logp_sampler."""
        rewards = self.teacher_logprobs - self.sampler_logprobs
        return rewards + self.future(rewards)

    @property
    def discounted(self) -> bool:
        """Whether `loss.discount` is above 0."""
        return self._discount is not None

    def future(self, values: PerToken) -> PerToken:
        """sum_(k>=1) discount^k * values_(t+k) within each sequence, with no gradient.

        A loss sees a chunk of tokens at a time, so the step calls it twice: first to collect `values`.
        """
        self.asked.add("discount")
        if not self.discounted:
            return jnp.zeros_like(values)
        self.to_sum.append(jax.lax.stop_gradient(values))
        if self._given.futures is None:
            return jnp.full_like(values, jnp.nan)
        return self._given.futures[len(self.to_sum) - 1]

    @property
    def rewarded(self) -> bool:
        """Whether the run has a task reward."""
        return self._given.task_advantages is not None

    @property
    def task_advantages(self) -> PerToken:
        """The group-centred task reward, times its coefficient. A loss that reads it weighs the teacher itself."""
        return self._get("task_advantages")

    @property
    def teacher_coefficient(self) -> float:
        self.asked.add("teacher_coefficient")
        return self._coefficient

    @functools.cached_property
    def _bucketed(self) -> tuple[LogProbs, LogProbs]:
        self.asked.add("teacher_top_k")
        if self._given.listed:
            return self._given.listed.bucketed(self._given.student)
        return bucket_tail(self._given.student, self._get("teacher"), self._top_k)

    def _get(self, name: str) -> Any:
        self.asked.add(name)
        if getattr(self._given, name) is None:
            raise UserError(f"it reads tokens.{name}, which this run does not have.")
        return getattr(self._given, name)
