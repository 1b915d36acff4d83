"""Episodes, and how they are packed into the one batch type that every method uses.

Episodes with the same prompt share it. The prompt without its last token is a segment of its own, and each
episode is a segment that begins with that last token, so every token predicts the next within its segment:

    tokens     p0 p1 | p2 a0 a1 | p2 b0 | .
    targets          | a0 a1 a2 | b0 b1 |
    segments    0  0 |  2  2  2 |  5  5 | -1
    prefixes   -1 -1 |  0  0  0 |  0  0 | -1
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from opd_jax.data.messages import Transcript

Ids = Int[np.ndarray, " _tokens"]
PerPosition = Shaped[Any, "rows length"]  # NumPy on the host, JAX on the device
Layout = Literal["shared", "packed", "few"]  # prompts shared; whole episodes side by side; or only a few of those
FEW = 8  # the most sequences in a row of the layout "few", counting its padding as one
_LONG_COMPLETION = 25  # a completion this many times as long makes its prompt cheap to repeat
RowPlan = list[list[int]]  # a row's groups of episodes that share a prompt
Weight = float | Float[np.ndarray, " _tokens"]  # of an episode's tokens in the loss
Arrays = TypeVar("Arrays")  # a pytree


@dataclass(frozen=True)
class Episode:
    """A prompt and what follows it: a rollout, a conversation or a window of a document."""

    prompt: Ids
    completion: Ids
    finished: bool  # ends with a stop token
    mask: Bool[np.ndarray, " tokens"] | None = None  # the completion tokens that count; None is all
    teacher_prompt: Ids | None = None  # None is `prompt`
    sampler_logprobs: Float[np.ndarray, " tokens"] | None = None  # None if the student did not write it
    advantage: float | Float[np.ndarray, " tokens"] = 0.0
    transcript: Transcript | None = None  # if it was written in an environment

    @property
    def trained_tokens(self) -> int:
        return len(self.completion) if self.mask is None else int(self.mask.sum())

    @property
    def prompts(self) -> tuple[Ids, Ids]:
        """The student's and the teacher's."""
        return self.prompt, self.prompt if self.teacher_prompt is None else self.teacher_prompt

    @property
    def prefix_length(self) -> int:
        return max(map(len, self.prompts)) - 1

    @property
    def columns(self) -> int:
        """The positions that this episode takes when it is packed alone."""
        return self.prefix_length + len(self.completion)


class Inputs(NamedTuple):
    tokens: PerPosition
    positions: PerPosition
    segments: PerPosition
    prefixes: PerPosition
    offsets: Int[Any, "rows bounds"] | None = None  # where sequences begin, in the layout "few"


class Batch(NamedTuple):
    """A micro-batch. Student and teacher may read different prompts, but predict the same columns."""

    inputs: Inputs
    teacher_inputs: Inputs
    targets: PerPosition
    mask: PerPosition
    weights: PerPosition  # of each token's loss, already divided by the size of the update
    sampler_logprobs: PerPosition
    advantages: PerPosition
    episodes: PerPosition  # the index of the episode that a target belongs to
    facts: Mapping[str, PerPosition] = {}  # such as each token's reward, if the loss reads them


def pack(
    episodes: Sequence[Episode], rows: int, length: int, weights: Sequence[Weight] = (), layout: Layout = "shared"
) -> list[Batch]:
    """Micro-batches of `rows` x `length` tokens that hold each episode once. By default all tokens weigh the same."""
    weights = weights or even_weights(episodes)
    plan = plan_rows(episodes, range(len(episodes)), length, layout)
    return [
        fill(episodes, plan[first : first + rows], rows, length, weights, layout) for first in range(0, len(plan), rows)
    ]


def fill(
    episodes: Sequence[Episode], plan: list[RowPlan], rows: int, length: int, weights: Sequence[Weight], layout: Layout
) -> Batch:
    batch = empty_batch(rows, length, layout)
    for row, groups in enumerate(plan):
        start = 0
        for number, group in enumerate(groups, 1):
            prefix = start
            start += episodes[group[0]].prefix_length
            for inputs, prompt in zip(batch[:2], episodes[group[0]].prompts, strict=True):
                _write(inputs, row, start - len(prompt) + 1, prompt[:-1], 0, segment=prefix, prefix=-1)
            for index in group:
                # An episode that has its prompt to itself continues the prompt's segment.
                ids = (prefix, -1) if len(group) == 1 else (start, prefix)
                _write_episode(batch, row, start, ids, episodes[index], index, weights[index])
                start += len(episodes[index].completion)
            if batch.inputs.offsets is not None:  # the teacher's are the same array
                batch.inputs.offsets[row, number] = start
    return batch


def even_weights(episodes: Sequence[Episode]) -> list[float]:
    return [1 / max(1, sum(episode.trained_tokens for episode in episodes))] * len(episodes)


def plan_rows(episodes: Sequence[Episode], chosen: Iterable[int], length: int, layout: Layout) -> list[RowPlan]:
    """Of the `chosen` episodes: first fit, longest first, and beside the same prompt if there is room."""
    by_prompt = defaultdict(list)
    for index in sorted(chosen, key=lambda index: -len(episodes[index].completion)):
        prompts = tuple(prompt.tobytes() for prompt in episodes[index].prompts)
        by_prompt[prompts if layout == "shared" else index].append(index)

    def packing_order(member: tuple[int, list[int]]) -> int:
        """Keeps a prompt's episodes together, unless they are so long that repeating the prompt wastes less room."""
        episode, longest = episodes[member[0]], episodes[member[1][0]]
        is_long = len(longest.completion) > _LONG_COMPLETION * episode.prefix_length and 4 * longest.columns > length
        return -len((episode if is_long else longest).completion)

    members = [(index, indices) for indices in by_prompt.values() for index in indices]
    free = np.full(len(members), length)
    plan: dict[int, RowPlan] = defaultdict(list)
    placed: dict[int, dict[int, list[int]]] = defaultdict(dict)  # each prompt's groups, by row
    for index, indices in sorted(members, key=packing_order):
        groups, size, prefix = placed[indices[0]], len(episodes[index].completion), episodes[index].prefix_length
        assert prefix + size <= length, "an episode is longer than a row"
        row = next((row for row in groups if free[row] >= size), None)
        if row is None:
            row = int(np.argmax(free >= prefix + size))
            free[row] -= prefix
            plan[row].append(groups.setdefault(row, []))
        free[row] -= size
        groups[row].append(index)
        if layout == "few" and len(plan[row]) == FEW - 1:
            free[row] = -1
    return list(plan.values())


def empty_batch(rows: int, length: int, layout: Layout = "shared") -> Batch:
    def full(value: float, dtype: type = np.int32) -> np.ndarray:
        return np.full((rows, length), value, dtype)

    offsets = np.array([[0] + [length] * FEW] * rows, np.int32) if layout == "few" else None
    return Batch(
        inputs=Inputs(full(0), full(0), full(-1), full(-1), offsets),
        teacher_inputs=Inputs(full(0), full(0), full(-1), full(-1), offsets),
        targets=full(0),
        mask=full(False, bool),
        weights=full(0, np.float32),
        sampler_logprobs=full(0, np.float32),
        advantages=full(0, np.float32),
        episodes=full(-1),
    )


def _write(inputs: Inputs, row: int, start: int, tokens: Ids, position: int, segment: int, prefix: int) -> None:
    span = np.s_[row, start : start + len(tokens)]
    inputs.tokens[span] = tokens
    inputs.positions[span] = position + np.arange(len(tokens))
    inputs.segments[span] = segment
    inputs.prefixes[span] = prefix


def _write_episode(
    batch: Batch, row: int, start: int, ids: tuple[int, int], episode: Episode, index: int, weight: Weight
) -> None:
    for inputs, prompt in zip(batch[:2], episode.prompts, strict=True):
        tokens = np.concatenate([prompt[-1:], episode.completion[:-1]])
        _write(inputs, row, start, tokens, len(prompt) - 1, ids[0], ids[1] if len(prompt) > 1 else -1)
    span = np.s_[row, start : start + len(episode.completion)]
    batch.targets[span] = episode.completion
    batch.mask[span] = True if episode.mask is None else episode.mask
    batch.weights[span] = weight * batch.mask[span]
    batch.advantages[span] = episode.advantage
    batch.episodes[span] = index
    if episode.sampler_logprobs is not None:
        batch.sampler_logprobs[span] = episode.sampler_logprobs


def spread(batch: Batch, values: Sequence[Arrays], empty: Arrays) -> Arrays:
    """The inverse of `unpack`: each episode's arrays at its trained tokens. `empty` is such arrays for no tokens."""
    owners = batch.episodes[batch.mask]
    in_order = [values[index] for index in owners[np.diff(owners, prepend=-1) != 0]]

    def place(*pieces: np.ndarray) -> PerPosition:
        placed = np.zeros(batch.mask.shape + pieces[0].shape[1:], pieces[0].dtype)
        placed[batch.mask] = np.concatenate(pieces)
        return placed

    return jax.tree.map(place, empty, *in_order)


def unpack(batch: Batch, values: dict[str, PerPosition]) -> dict[int, dict[str, np.ndarray]]:
    """Per-position results as arrays over each episode's trained tokens, by the episode's index."""
    mask = np.asarray(batch.mask)
    owners = np.asarray(batch.episodes)[mask]
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    pieces = {name: np.split(np.asarray(value)[mask], starts[1:]) for name, value in values.items()}
    return {int(owners[start]): {name: pieces[name][n] for name in values} for n, start in enumerate(starts)}
