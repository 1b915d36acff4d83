"""Where the error of an int8 cache comes from: the mean change in the log-probabilities of given answers.

python experiments/benchmark/int8_errors.py DATA [MODEL]
"""

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax.checkpoints.compatibility import common_chat
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import resolve
from opd_jax.config import ChatFormat, MeshShape, Source
from opd_jax.data.conversations import source_rows, to_conversation
from opd_jax.models.model import Model
from opd_jax.parallel.mesh import on_mesh
from opd_jax.rollouts.weights import copy_weights

LENGTH, ANSWERS = 256, 4
# Where the scales come from, their slack for keys and for values, and the first and latest tokens that stay exact.
VARIANTS = {
    "as the sampler has it": ("random", 1.5, 3.0, 0, 0),
    "scales from real prompts": ("real", 1.5, 3.0, 0, 0),
    "those, with less slack": ("real", 1.0, 1.5, 0, 0),
    "the first 4 tokens exact": ("random", 1.5, 3.0, 4, 0),
    "the latest 64 exact": ("random", 1.5, 3.0, 0, 64),
    "both exact": ("random", 1.5, 3.0, 4, 64),
}


class Rounding(NamedTuple):
    """A layer's context: plain attention over rounded keys and values. It notes their largest values."""

    key_steps: Any
    value_steps: Any
    first: int
    latest: int
    peaks: Any = None

    def attend(self, queries: Any, keys: Any, values: Any, positions: Any, window: int = 0) -> tuple[Any, "Rounding"]:
        def both(x: Any, steps: Any) -> list[Any]:
            rounded = jnp.clip(jnp.round(x / steps), -127, 127) * steps
            return [jnp.repeat(each, queries.shape[2] // x.shape[2], axis=2) for each in (x, rounded)]

        back = positions[0, :, None] - positions[0]
        exact = (positions[0] < self.first) | (back < self.latest)
        scores = jnp.where(exact, *(jnp.einsum("bqhd,bkhd->bhqk", queries, x) for x in both(keys, self.key_steps)))
        shares = jax.nn.softmax(scores * queries.shape[-1] ** -0.5, where=back >= 0)
        parts = zip((shares * exact, shares * ~exact), both(values, self.value_steps), strict=True)
        peaks = [jnp.abs(x[0]).max(0) for x in (keys, values)]
        return sum(jnp.einsum("bhqk,bkhd->bqhd", *part) for part in parts), self._replace(peaks=peaks)


@jax.jit
def run(model: Model, tokens: Any, contexts: list[Rounding]) -> tuple[Any, list[Any]]:
    with on_mesh(model.mesh):
        hidden, contexts = model.decoder.extend(tokens[None], jnp.arange(LENGTH)[None], contexts)
    logprobs = jax.nn.log_softmax(hidden[0, :-1] @ model.head.T)
    return logprobs[jnp.arange(LENGTH - 1), tokens[1:]], [context.peaks for context in contexts]


def main(data: str, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    stored, source = resolve(name), Source(path=data, max_rows=200)
    loader, chat = Loader.suited_to([stored], MeshShape(), "float32"), common_chat(stored, [], ChatFormat())
    model, spec = copy_weights(loader.frozen(stored), loader.mesh), stored.architecture
    episodes = [chat.turn(to_conversation(row, source, completed=True).messages) for row in source_rows(source)]
    episodes = [episode for episode in episodes if episode.columns + 1 >= LENGTH]
    texts = [np.concatenate([each.prompt, each.completion])[:LENGTH] for each in episodes[:ANSWERS]]
    answers = np.array([np.arange(1, LENGTH) >= len(each.prompt) for each in episodes[:ANSWERS]])

    ones = np.ones((spec.kv_heads, spec.head_dim), np.float32)
    unrounded = [Rounding(ones, ones, LENGTH, 0)] * spec.attention_layers
    expected = np.array([run(model, text, unrounded)[0] for text in texts])
    calibration = {
        "random": jax.random.randint(jax.random.key(0), (LENGTH,), 0, chat.size),
        "real": np.concatenate([each.prompt for each in episodes[ANSWERS:]])[:LENGTH],
    }
    for label, (tokens, key_slack, value_slack, first, latest) in VARIANTS.items():
        contexts = []
        for keys, values in run(model, np.asarray(calibration[tokens]), unrounded)[1]:
            keys = np.tile(np.hypot(*np.split(np.asarray(keys), 2, axis=1)), 2)  # rope turns each pair of channels
            contexts.append(Rounding(keys * key_slack / 127, np.asarray(values) * value_slack / 127, first, latest))
        found = np.array([run(model, text, contexts)[0] for text in texts])
        print(f"{label}: {np.abs(found - expected)[answers].mean():.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
