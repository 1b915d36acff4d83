"""Samples and scores uneven work with Qwen3's real vocabulary, on whatever devices and hosts there are. Prints JSON."""

import json
import sys
from concurrent.futures import Future
from pathlib import Path

import jax
import numpy as np

import opd_jax
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import resolve_untrained
from opd_jax.config import MeshShape, Sampling
from opd_jax.models.feed import micro_batches
from opd_jax.models.head import head_logits, hidden_states, map_chunks
from opd_jax.objectives.divergences import pick
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.mesh import on_mesh
from opd_jax.parallel.parts import my_part
from opd_jax.rollouts.sampler import Sampler, shape_for

VOCABULARY = Vocabulary(151_669, 151_936, (151_643, 151_645))
PROMPTS = [np.random.default_rng(length).integers(0, 151_000, length, np.int32) for length in (40, 40, 1, 70, 9)]


def load(folder, tensor):
    stored = resolve_untrained(str(folder), 0)
    return Loader.suited_to([stored], MeshShape(tensor=tensor), "float32").student(stored, None, 0)


@jax.jit
def largest_gap(model, batch):
    def gaps(chunk):
        hidden, batch = chunk
        logprobs = VOCABULARY.logprobs(head_logits(hidden, model.head, model.dtype), 1.0)
        return None, abs(pick(logprobs, batch.targets) - batch.sampler_logprobs)

    with on_mesh(model.mesh):
        return map_chunks(gaps, (hidden_states(model, batch.inputs), batch), batch.mask)[1].max()


def uneven_work(folder, tensor):
    model = load(folder, tensor)
    settings = Sampling(max_new_tokens=40, slots=2, tensor=tensor)
    sampler = Sampler(VOCABULARY, settings, 0, 5, 70, shape_for(model, settings, 5, 70)._replace(tail=1))
    several = sampler.roll_out(model, PROMPTS, limits=[3, 35, 1, 10, 7]).episodes
    (alone,) = sampler.roll_out(model, PROMPTS[:1], step=1, limits=[30]).episodes  # the other copy has nothing to do

    # One row shard runs the head on a chunk, and the other has none.
    (batch,) = micro_batches([alone] if my_part(model.mesh).number == 0 else [], [model], 128, 128)
    gap = float(largest_gap(model, batch.on_devices))
    return {"tokens": [episode.completion.tolist() for episode in (*several, alone)], "gap": gap}


def one_prompt(folder, tensor):
    """With a small vocabulary that stops often, and a pause at each rollout's first stop."""
    answered = []

    def on_stop(index, completion):
        future = Future()
        future.set_result(None if index in answered else [5, 6, 7])
        answered.append(index)
        return future

    sampler = Sampler(Vocabulary(259, 264, tuple(range(0, 259, 20))), Sampling(max_new_tokens=40, tensor=tensor))
    out = sampler.roll_out(load(folder, tensor), [np.arange(50, dtype=np.int32)] * 256, on_stop=on_stop)
    tokens = [episode.completion.tolist() for episode in out.episodes]
    return {"tokens": tokens, "drawn": out.counters.drawn, "answered": sorted(set(answered))}


def run(root, tensor):
    results = {folder.name: uneven_work(folder, tensor) for folder in sorted(Path(root).glob("qwen*"))}
    return results | {"one prompt": one_prompt(Path(root, "small"), tensor)}


if __name__ == "__main__":
    if sys.argv[2:]:
        opd_jax.connect(sys.argv[2], 2, int(sys.argv[3]))
    assert jax.device_count() == 4
    print(json.dumps(run(sys.argv[1], tensor=2)))
