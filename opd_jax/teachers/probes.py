"""Checks that a server scores with one model: on every connection, at every length, and for the whole run.

A token's score depends on nothing after it. So requests that begin alike must agree there, whatever their lengths.
"""

import itertools
from collections.abc import Sequence

from opd_jax.data.chat import Chat
from opd_jax.teachers.servers import Server

_TEXT = "Janet's 16 ducks lay 2,048 eggs.\n\n    def f(x): return x**2  # naïve\nWhat is $\\frac{3}{4}$ of 数学?"
_CONNECTIONS = 8  # a load balancer may choose a replica for each
_SHORTEST, _GROWTH = 12, 1.3  # of the lengths that are tried
# A server's rounding depends on what else is in its batch.
_NATS_A_TOKEN, _NATS_A_REPLY = 0.1, 1.0
_ADVICE = "Check that its replicas serve one model, and try it without prefix caching and CUDA graphs."


def agree(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two lists of scores are of one model, as far as both go."""
    gaps = [abs(one - other) for one, other in zip(first, second, strict=False)]
    return sum(gaps) <= _NATS_A_TOKEN * len(gaps) + _NATS_A_REPLY


class Probe:
    """A fixed text, and the scores that the server gave it at the start."""

    def __init__(self, server: Server, chat: Chat):
        text = chat.render([{"role": "user", "content": _TEXT}]) + _TEXT + chat.decode(list(chat.stop_ids))
        self.server, self.ids = server, chat.encode(text).tolist()
        server.check_tokens(text, self.ids)
        self.scores = self._ask(self.ids)
        for _ in range(_CONNECTIONS):
            self._compare(self.scores, self._ask(self.ids), "does not repeat its own scores")

    def check_lengths(self, longest: int) -> None:
        ids, length, shorter = list(itertools.islice(itertools.cycle(self.ids), longest)), _SHORTEST, self.scores
        while True:
            scores = self._ask(ids[:length])
            for known in (self.scores, shorter):
                self._compare(known, scores, f"scores the same tokens otherwise in a request of {len(scores) + 1}")
            if length >= longest:
                return
            length, shorter = int(length * _GROWTH), scores

    def check_unchanged(self) -> None:
        self.server.check_name()
        self._compare(self.scores, self._ask(self.ids), "no longer gives the scores that it gave at the start")

    def check_reply(self, ids: list[int], start: int, scores: Sequence[float]) -> None:
        """Asks again about the first two thirds of `ids[start:]`."""
        end = len(ids) - len(scores) // 3
        problem = f"scores the same tokens otherwise in requests of {end} and {len(ids)}"
        self._compare(scores, self._ask(ids[:end], start), problem)

    def _ask(self, ids: list[int], start: int = 1) -> list[float]:
        entries = self.server.on_new_connection().entries(ids, start)
        return [entry[token] for entry, token in zip(entries, ids[start:], strict=True)]

    def _compare(self, first: Sequence[float], second: Sequence[float], problem: str) -> None:
        if not agree(first, second):
            raise self.server.connection.error(f"{problem}. {_ADVICE}")
