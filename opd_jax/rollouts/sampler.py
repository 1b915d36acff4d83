"""The host's side of sampling: prompts in, episodes out."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from opd_jax.config import Sampling
from opd_jax.data.batch import Episode, Ids
from opd_jax.models.model import Model
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel import hosts
from opd_jax.parallel.devices import device_bytes, round_up, tiles
from opd_jax.parallel.parts import local_rows, my_part, shard_rows
from opd_jax.parallel.signals import stop_if_signalled
from opd_jax.rollouts.cache import default_slots
from opd_jax.rollouts.decode import Queue, Rollouts, decode, sampling_copy, start_decoding


@dataclass(frozen=True)
class Sampler:
    """Calls with at most `capacity` prompts on a host, of at most `prompt_width` tokens, share one program."""

    vocabulary: Vocabulary
    settings: Sampling
    seed: int = 0
    capacity: int = 0
    prompt_width: int = 0

    def __call__(
        self, model: Model, prompts: Sequence[Ids], step: int = 0, numbers: Sequence[int] = ()
    ) -> list[Episode]:
        """One rollout per entry of this host's `prompts`; repeat a prompt, in a run, for several samples of it.

        The random draws depend only on the seed, `step`, and the rollouts' `numbers`, by default 0, 1, 2...
        """
        out, episodes = self.roll_out(model, prompts, step, numbers), []
        for prompt, tokens, logprobs, length in zip(prompts, out.tokens, out.logprobs, out.lengths, strict=True):
            finished = tokens[length - 1] in self.vocabulary.stop_ids
            episodes.append(Episode(prompt, tokens[:length], finished, sampler_logprobs=logprobs[:length]))
        return episodes

    def roll_out(
        self,
        model: Model,
        prompts: Sequence[Ids],
        step: int = 0,
        numbers: Sequence[int] = (),
        limits: Sequence[int] = (),
    ) -> Rollouts:
        """`limits` may give each rollout a limit of its own, from 1 to `settings.max_new_tokens`."""
        count, shards = len(prompts), my_part(model.mesh).shards
        needed = [max(self.capacity, count, 1), max(self.prompt_width, *map(len, prompts), 1)]
        size, width = map(round_up, np.max(hosts.gather(needed), axis=0).tolist(), (shards, tiles().prefill))
        per_shard = round_up(count, shards) // shards
        rows = np.array([index // per_shard * (size // shards) + index % per_shard for index in range(count)], int)

        tokens = np.zeros((size, width), np.int32)
        lengths, new_tokens, draws = np.zeros((3, size), np.int32)
        for row, prompt in zip(rows, prompts, strict=True):
            tokens[row, : len(prompt)], lengths[row] = prompt, len(prompt)
        new_tokens[rows], draws[rows] = limits or self.settings.max_new_tokens, numbers or range(count)
        repeats = (tokens == np.roll(tokens, 1, axis=0)).all(1) & (lengths == np.roll(lengths, 1))
        queue = shard_rows(Queue._make((tokens, lengths, repeats, new_tokens, draws)), model.mesh)

        slots = self.settings.slots or default_slots(model, width + self.settings.max_new_tokens, device_bytes())
        settings = self.settings.model_copy(update={"slots": min(slots, size // shards)})
        key = jax.random.fold_in(jax.random.key(self.seed), step)
        model = sampling_copy(model)
        state, done = start_decoding(model, queue, settings), False
        while not done:
            stop_if_signalled()
            state, done = decode(state, model, queue, key, self.vocabulary, settings)
        return jax.tree.map(lambda x: x[rows], local_rows(state.rollouts))
