"""What the step asks of a teacher. A new kind of teacher is a class with these two methods, in a file beside this."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from jaxtyping import Array, Float

from opd_jax.data.batch import Episode
from opd_jax.models.feed import MicroBatch
from opd_jax.models.layers import Hidden
from opd_jax.models.model import Model

# Packs episodes into micro-batches that the student, and these other models, can read.
Feed = Callable[[Sequence[Episode], Sequence[Model]], Iterator[MicroBatch]]


class Scores(NamedTuple):
    """The teacher's whole distribution at every position, kept as its two factors."""

    hidden: Hidden
    head: Float[Array, "vocab width"]


class Teacher(Protocol):
    def score(self, episodes: Sequence[Episode], feed: Feed) -> Iterator[tuple[MicroBatch, Scores | None]]:
        """One micro-batch at a time, so that the scores of a whole batch never exist. All hosts call it together."""
        ...

    def flops(self, episodes: Sequence[Episode]) -> int: ...


class NoTeacher:
    """For SFT and RL."""

    def score(self, episodes: Sequence[Episode], feed: Feed) -> Iterator[tuple[MicroBatch, None]]:
        return ((batch, None) for batch in feed(episodes, []))

    def flops(self, episodes: Sequence[Episode]) -> int:
        return 0
