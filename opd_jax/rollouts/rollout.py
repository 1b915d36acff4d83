"""One rollout in progress, as the hosts know it."""

from array import array
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float32

from opd_jax.data.batch import Episode, Ids


class Rollout:
    def __init__(self, index: int, number: int, prompt: Ids, limit: int, step: int = 0):
        self.index = index  # in the call; the lower goes first
        self.step, self.number = step, number  # which decide its random draws
        self.prompt, self.limit = prompt, limit
        self.completion, self.logprobs = array("i"), array("f")
        self.given: list[slice] = []  # the parts of the completion that were not drawn
        self.stopped = False  # its last token is a stop token, so it is paused or finished

        self.pages: list[int] = []
        self.cached = 0  # tokens that the pages hold: while it decodes, all but the last
        self.started = -1  # the tick at which it first had a slot

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)

    @property
    def room(self) -> int:
        """Tokens that it may still gain."""
        return self.limit - len(self.completion)

    @property
    def ended(self) -> bool:
        return self.stopped or not self.room

    @property
    def last_token(self) -> int:
        return self.completion[-1] if self.completion else int(self.prompt[-1])

    def tokens(self) -> Ids:
        return np.concatenate([self.prompt, np.array(self.completion)], dtype=np.int32)

    def add_drawn(self, tokens: Ids, logprobs: Float32[np.ndarray, " tokens"], stopped: bool) -> None:
        self.completion.extend(tokens.tolist())
        self.logprobs.extend(logprobs.tolist())
        self.cached += len(tokens)
        self.stopped = stopped

    def add_given(self, tokens: Sequence[int]) -> None:
        """As many as the limit leaves room for."""
        tokens = tokens[: self.room]
        self.given.append(slice(len(self.completion), len(self.completion) + len(tokens)))
        self.completion.extend(tokens)
        self.logprobs.extend([0.0] * len(tokens))
        self.stopped = False

    def episode(self) -> Episode:
        mask = None
        if self.given:
            mask = np.ones(len(self.completion), bool)
            for span in self.given:
                mask[span] = False
        completion, logprobs = np.array(self.completion, np.int32), np.array(self.logprobs, np.float32)
        return Episode(self.prompt, completion, self.stopped, mask=mask, sampler_logprobs=logprobs)
