"""What the step asks of a teacher. A new kind is a subclass of `Teacher`, in a file beside this, chosen in find.py."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from jaxtyping import Array, Float, Int, Shaped

from opd_jax.data.batch import Episode
from opd_jax.errors import MeaninglessError
from opd_jax.models.feed import MicroBatch
from opd_jax.models.head import head_logits
from opd_jax.models.model import Model
from opd_jax.objectives.divergences import LogProbs, PerToken
from opd_jax.objectives.inputs import LossInputs
from opd_jax.objectives.vocabulary import Logits, Vocabulary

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


class TeacherReport(NamedTuple):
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

    def apply_head(self, chunk: Any, softmax: Softmax) -> Any:
        """A chunk of those, with logits in place of any hidden states. The methods below get this."""
        ...

    def add_to(self, student: LossInputs, chunk: Any, softmax: Softmax) -> LossInputs:
        """Adds the teacher to the inputs of a loss."""
        ...

    def report(self, targets: Int[Array, " tokens"], chunk: Any, softmax: Softmax) -> TeacherReport: ...


class Feature(enum.Enum):
    """What not every kind of teacher supports, by the name that an error gives it."""

    WHOLE_DISTRIBUTION = "A loss that reads the teacher's whole distribution"
    TEMPERATURE = "A sampling.temperature other than 1"
    EMA = "teacher.ema"
    DISCOUNT = "loss.discount"
    SEQUENCE_SUMS = "A loss that sums along a sequence"
    REFERENCES = "A reference model"
    TASK_REWARD = "A task reward"
    MANY_TURNS = "An environment"
    DOCUMENTS = "A source of documents"
    STEPS = "Steps"


class Teacher:
    """The base class scores nothing, as in SFT and RL. The step calls these methods in this order."""

    models: Sequence[Model] = ()  # on the student's devices. The rows are packed so that they can read them
    unsupported: ClassVar[Mapping[Feature, str]] = {}  # each with the end of the sentence that refuses it

    @classmethod
    def check_supports(cls, features: Iterable[Feature], name: str) -> None:
        for feature in features:
            if feature in cls.unsupported:
                raise MeaninglessError(f"{feature.value} {cls.unsupported[feature].format(name=name)}.")

    def expect(self, episode: Episode, step: int) -> None:
        """A chance to start on an episode of this host's, while other rollouts are still being sampled."""

    def for_packing(self, episode: Episode) -> Episode:
        return episode

    def prepare(self, episodes: Sequence[Episode], batches: Sequence[MicroBatch]) -> Sequence[Any]:
        """The host's part of scoring: the argument of `score` for each micro-batch. All hosts call it together."""
        return batches

    def score(self, prepared: Any) -> Scores | None:
        """The devices' part, for one micro-batch."""
        return None

    def flops(self, episodes: Sequence[Episode]) -> int:
        return 0
