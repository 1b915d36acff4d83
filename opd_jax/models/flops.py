"""The matrix-product FLOPs that the method needs: no padding, no rematerialisation, each prompt once."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

from opd_jax.data.batch import Episode
from opd_jax.models.architecture import LINEAR, SLIDING
from opd_jax.models.model import Model
from opd_jax.models.parameters import Kind


class Work(NamedTuple):
    tokens: int  # through the decoder
    pairs: int  # of a query and a key that it sees
    outputs: int  # tokens through the head
    spans: tuple[tuple[int, int], ...] = ()  # each sequence's first position, and the one after its last

    @classmethod
    def of(cls, episodes: Iterable[Episode], teacher: bool = False) -> Self:
        tokens = pairs = outputs = 0
        seen, spans = set(), []
        for episode in episodes:
            prompt = episode.prompts[teacher]
            first = len(prompt) - 1 if prompt.tobytes() in seen else 0
            end = len(prompt) - 1 + len(episode.completion)
            seen.add(prompt.tobytes())
            spans.append((first, end))
            tokens += end - first
            pairs += (end * (end + 1) - first * (first + 1)) // 2
            outputs += episode.trained_tokens
        return cls(tokens, pairs, outputs, tuple(spans))

    def repeated(self, times: int) -> "Work":
        return Work(times * self.tokens, times * self.pairs, times * self.outputs, times * self.spans)

    def plus(self, other: "Work") -> "Work":
        return Work(
            self.tokens + other.tokens, self.pairs + other.pairs, self.outputs + other.outputs, self.spans + other.spans
        )

    def pairs_within(self, window: int) -> int:
        def beyond(count: int) -> int:
            """Pairs too far apart, among so many first tokens."""
            return max(0, count - window) * (max(0, count - window) + 1) // 2

        if not window:
            return self.pairs
        return self.pairs - sum(beyond(end) - beyond(first) for first, end in self.spans)


def flops(model: Model, work: Work, backward: bool = False) -> int:
    """Backward, each product costs as much again for each of its two operands that needs a gradient."""
    spec = model.architecture
    base, adapter = spec.width * spec.vocab_rows * work.outputs, 0
    for name, param in model.declared.items():
        if name.startswith("block.") and param.kind is not Kind.VECTOR:
            size = math.prod(param.get_value().shape)
            if spec.experts and ".experts." in name:
                size = size // spec.experts.total * spec.experts.active
            if param.kind is Kind.ADAPTER:
                adapter += size * work.tokens
            else:
                base += size * work.tokens
    sliding = spec.layers(SLIDING)
    pairs = (spec.attention_layers - sliding) * work.pairs + sliding * work.pairs_within(spec.window)
    mixing = 2 * spec.heads * spec.head_dim * pairs
    if sizes := spec.recurrence:  # the matrix is read for the key, written, and read for the query
        mixing += 3 * spec.layers(LINEAR) * sizes.value_heads * sizes.key_dim * sizes.value_dim * work.tokens
    base, rest = 2 * base, 2 * (adapter + mixing)
    return (2 if model.lora else 3) * base + 3 * rest if backward else base + rest
