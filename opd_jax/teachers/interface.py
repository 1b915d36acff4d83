"""What the step asks of a teacher. A new kind is a class like these, in a file beside this, chosen in find.py."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Float, Int, Shaped

from opd_jax.data.batch import Episode
from opd_jax.models.feed import MicroBatch
from opd_jax.models.head import head_logits
from opd_jax.models.model import Model
from opd_jax.objectives.divergences import LogProbs, PerToken
from opd_jax.objectives.tokens import Given
from opd_jax.objectives.vocabulary import Logits, Vocabulary

# Packs episodes into micro-batches that the student, and these other models, can read.
Feed = Callable[[Sequence[Episode], Sequence[Model]], list[MicroBatch]]
ALTERNATIVES = 5


class Softmax(NamedTuple):
    """From hidden states to log-probabilities."""

    dtype: str
    vocabulary: Vocabulary
    temperature: float

    def logits(self, hidden: Float[Array, "tokens width"], head: Shaped[Array, "vocab width"]) -> Logits:
        return head_logits(hidden, head, self.dtype)

    def __call__(self, logits: Logits, merge_stops: bool = False) -> LogProbs:
        return self.vocabulary.logprobs(logits, self.temperature, merge_stops)


class Shown(NamedTuple):
    """What `opd score` writes of the teacher."""

    teacher_logprobs: PerToken
    teacher_top_logprobs: Float[Array, "tokens alternatives"]
    teacher_top_ids: Int[Array, "tokens alternatives"]


class Scores(Protocol):
    """A teacher's view of one micro-batch: a pytree that is read under `jax.jit`, a chunk of positions at a time."""

    @property
    def per_position(self) -> Any:
        """Arrays of "rows length ...", one entry for each position."""
        ...

    def through_head(self, chunk: Any, softmax: Softmax) -> Any:
        """A chunk of those, with logits in place of any hidden states. The methods below get this."""
        ...

    def beside(self, student: Given, chunk: Any, softmax: Softmax) -> Given:
        """Adds the teacher to what a loss is given."""
        ...

    def shown(self, targets: Int[Array, " tokens"], chunk: Any, softmax: Softmax) -> Shown: ...


class Teacher(Protocol):
    def expect(self, episode: Episode, step: int) -> None:
        """Notice of an episode that this host will ask about, given while other rollouts are still being sampled."""
        ...

    def score(self, episodes: Sequence[Episode], feed: Feed) -> Iterator[tuple[MicroBatch, Scores | None]]:
        """One micro-batch at a time, so that the devices never hold a whole batch. All hosts call it together."""
        ...

    def flops(self, episodes: Sequence[Episode]) -> int: ...


class NoTeacher:
    """For SFT and RL."""

    def expect(self, episode: Episode, step: int) -> None:
        pass

    def score(self, episodes: Sequence[Episode], feed: Feed) -> Iterator[tuple[MicroBatch, None]]:
        return ((batch, None) for batch in feed(episodes, []))

    def flops(self, episodes: Sequence[Episode]) -> int:
        return 0
