"""Where the student's tokenisation of a reply meets the teacher's: at boundaries that lie at the same byte.

student   The  _eggs    _cost  _1  2  3  <stop>
teacher   The  _egg  s  _cost  _123      <stop>
aligned   yes  yes      yes    yes no no yes
"""

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from opd_jax.data.batch import Episode, Ids
from opd_jax.data.chat import Chat
from opd_jax.teachers.spelling import ELSEWHERE, Spelling

NONE = -1
_OPEN_THINKING = re.compile(rb"<think>\s*\Z")
_TAIL = 8  # tokens of a prompt, in which to look for that


class Aligned(NamedTuple):
    episode: Episode  # the teacher's prompt, and its own tokens for the reply, then its stop token
    places: Int[np.ndarray, " tokens"]  # for each of the student's tokens, the teacher's that starts with it, or NONE
    within: Int[np.ndarray, " tokens"]  # the teacher's token in which it starts, or NONE
    # If it starts inside that one: the teacher's tokens that begin with the bytes before it, and with its own too.
    ranges: Int[np.ndarray, "tokens 2 2"]


class Aligner:
    def __init__(self, student: Chat, teacher: Chat, context: int):
        """`context` is the teacher's."""
        self.vocabulary, self.context = teacher.vocabulary, context
        self.ours, self.theirs = Spelling(student.tokenizer, student.size), Spelling(teacher.tokenizer, teacher.size)

        # For each of the student's ids, the teacher's with the same bytes. The first stop token stands for stopping.
        self.shared = np.full(student.vocabulary.rows, NONE, np.int32)
        for spelt, token in self.ours.ids.items():
            self.shared[token] = self.theirs.ids.get(spelt, NONE)
        self.shared[np.isin(self.shared, teacher.stop_ids)] = NONE
        self.shared[list(student.stop_ids)] = NONE
        self.shared[student.stop_ids[0]] = teacher.stop_ids[0]
        # The same, with an unshared token standing for the first of the teacher's tokens that spell it.
        self.first_tokens, unshared = self.shared.copy(), np.flatnonzero(self.shared[: student.size] == NONE).tolist()
        for token, first in zip(
            unshared, self.theirs.first_tokens([self.ours.table[t] for t in unshared]), strict=True
        ):
            self.first_tokens[token] = teacher.stop_ids[0] if first is None or first in teacher.stop_ids else first
        self._stop_ids = student.stop_ids
        self._controls = {token for token in self.ours.control_ids if self.shared[token] in self.theirs.control_ids}

    def __call__(self, episode: Episode) -> Aligned:
        """`episode.teacher_prompt` is in the teacher's tokens."""
        assert episode.teacher_prompt is not None and episode.mask is None
        prompt, opening = self._move_thinking(episode.prompt, episode.teacher_prompt)
        reply = episode.completion[: -1 if episode.finished else None].tolist()
        starts = list(itertools.accumulate((len(self.ours.table[token]) for token in reply), initial=len(opening)))

        read = [*self._read(opening, reply), (self.vocabulary.stop_ids[0], starts[-1])]
        kept = read[: max(1, self.context - len(prompt) + 1)]
        tokens = np.array([token for token, _ in kept], np.int32)
        theirs = Episode(prompt, tokens, finished=len(kept) == len(read))
        return Aligned(theirs, *self._locate(starts, len(episode.completion), kept))

    def _locate(self, starts: list[int], count: int, read: list[tuple[int, int]]) -> tuple[Ids, Ids, np.ndarray]:
        """The other fields of `Aligned`, for `count` tokens of the student that start at these bytes."""
        place_at = {start: place for place, (_, start) in enumerate(read) if start != ELSEWHERE}
        places = np.array([place_at.get(start, NONE) for start in starts[:count]], np.int32)
        within, ranges, their_starts = places.copy(), np.zeros((count, 2, 2), np.int32), [ELSEWHERE, *sorted(place_at)]
        for index in np.flatnonzero(places[: len(starts) - 1] == NONE):
            start = their_starts[bisect.bisect_right(their_starts, starts[index]) - 1]
            spelt = b"" if start == ELSEWHERE else self.theirs.table[read[place_at[start]][0]]
            if starts[index] < start + len(spelt):
                within[index] = place_at[start]
                ranges[index] = [self.theirs.beginning_with(spelt[: end - start]) for end in starts[index : index + 2]]
        return places, within, ranges

    def _read(self, opening: bytes, reply: list[int]) -> Iterator[tuple[int, int]]:
        """The teacher's tokens, each with the byte at which it starts. A control token that both have stays one."""
        text, start = bytearray(opening), 0
        for token in reply:
            if token in self._controls:
                yield from self.theirs.read(bytes(text), start)
                yield int(self.shared[token]), start + len(text)
                text, start = bytearray(), start + len(text) + len(self.ours.table[token])
            else:
                text += self.ours.table[token]
        yield from self.theirs.read(bytes(text), start)

    def is_shared(self, tokens: Ids) -> np.ndarray:
        return (self.shared[tokens] != NONE) | np.isin(tokens, self._stop_ids)

    def _move_thinking(self, ours: Ids, theirs: Ids) -> tuple[Ids, bytes]:
        """Either template may open the thinking, or leave that to the model. The teacher reads the student's <think>.

        Returns the teacher's prompt without its own, and the student's.
        """
        for count in range(1, min(_TAIL, len(theirs) - 1) + 1):
            if _OPEN_THINKING.fullmatch(_spell(self.theirs, theirs[-count:])):
                theirs = theirs[:-count]
                break
        opened = _OPEN_THINKING.search(_spell(self.ours, ours[-_TAIL:]))
        still_open = _OPEN_THINKING.search(_spell(self.theirs, theirs[-_TAIL:]))
        return theirs, opened[0] if opened and not still_open else b""


def _spell(spelling: Spelling, tokens: Ids) -> bytes:
    return b"".join(spelling.table[token] for token in tokens)
