"""The arrays that a step computes for a loss, for one chunk of tokens. A loss reads them through `Tokens`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from opd_jax.objectives.divergences import LogProbs, PerToken, bucket, kl, pick


class ServedLogprobs(NamedTuple):
    """What a teacher behind a server tells, in place of its whole distribution. NumPy on the host."""

    logprobs: Float[Any, "*tokens"]  # of the target token, with stopping as one event
    own_logprobs: Float[Any, "*tokens"]  # with each stop token on its own
    top_ids: Int[Any, "*tokens k"]
    top_logprobs: Float[Any, "*tokens k"]
    rest: Float[Any, "*tokens"]  # the log-probability of all but the top k

    @property
    def bucketed(self) -> LogProbs:
        return jnp.concatenate([self.top_logprobs, self.rest[..., None]], axis=-1)


class LossInputs(NamedTuple):
    """None is what this run does not compute."""

    student: LogProbs
    targets: Int[Array, "*tokens"]
    teacher: LogProbs | None = None
    sampler_logprobs: PerToken | None = None
    task_advantages: PerToken | None = None
    served: ServedLogprobs | None = None  # in place of `teacher`
    references: Mapping[str, LogProbs] = {}
    facts: Mapping[str, Any] = {}  # those of `FACTS` that the loss reads
    sums: Mapping[int, PerToken] = {}  # the answers to its calls of `future`, `past` and `sequence_mean`, by number

    # With another tokenizer, `student` and `teacher` are renormalised over the tokens that both have.
    scored: Bool[Array, "*tokens"] | None = None  # the positions that the teacher can score
    shared_mass: PerToken | None = None  # the student's probability of those tokens
    escape_penalty: PerToken | None = None  # for its probability of what the teacher cannot score

    @property
    def penalty(self) -> PerToken:
        """logp_student - logp_teacher, of the target token."""
        if self.served:
            return pick(self.student, self.targets) - self.served.logprobs
        assert self.teacher is not None
        return pick(self.student - self.teacher, self.targets)

    @property
    def reverse_kl(self) -> PerToken:
        """Exact if it can be; else over the teacher's top k, which is a lower bound; else the sampled estimate."""
        if self.teacher is not None:
            return kl(self.student, self.teacher)
        assert self.served
        if not self.served.top_ids.shape[-1]:
            return self.penalty
        return kl(bucket(self.student, self.served.top_ids), self.served.bucketed)


# What the host knows of each token, with its dtype.
FACTS = {
    "position": "int32",
    "length": "int32",
    "source": "int32",
    "reward": "float32",
    "group_reward": "float32",
    "horizon": "float32",
}
