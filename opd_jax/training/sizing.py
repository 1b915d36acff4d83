"""Fixes a run's meshes and the shapes of its three steps, so that each compiles once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opd_jax.checkpoints.compatibility import check_context, common_context
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import StoredModel
from opd_jax.config import Config
from opd_jax.data.chat import Chat
from opd_jax.data.sources import Conversations, Documents
from opd_jax.parallel.devices import tiles
from opd_jax.parallel.mesh import row_shards
from opd_jax.rollouts.sampler import Sampler


class Sizing(NamedTuple):
    loader: Loader
    sampler: Sampler
    longest: int  # columns of the longest episode
    micro_tokens: int


def size_run(
    config: Config, models: Sequence[StoredModel], sources: Sequence[Conversations | Documents], chat: Chat
) -> Sizing:
    """`models` are the student, then the teachers that share its devices."""
    loader, share = Loader.suited_to(models, config.mesh, config.dtype, config.attention), config.batch.rollout_share
    longest = max(source.longest_episode() for source in sources) if share < 1 else 1
    width, group = 0, float(longest)  # `group` is the tokens that one row of data brings
    for source in sources:
        if share and isinstance(source, Conversations):
            ours, either = source.longest_prompts()
            check_context(either, config.sampling.max_new_tokens, common_context(models))
            width, longest = max(width, ours), max(longest, either - 1 + config.sampling.max_new_tokens)
            group = max(
                group, source.mean_prompt_tokens() + config.batch.samples_per_prompt * config.sampling.max_new_tokens
            )
    # By default, a small batch is split evenly, so that no micro-batch is mostly padding.
    tokens = group * config.batch.prompts / config.optimizer.updates_per_batch / row_shards(loader.mesh)
    even = math.ceil(tokens / math.ceil(tokens / tiles().micro_batch))
    rollouts = config.batch.prompts * config.batch.samples_per_prompt
    sampler = Sampler(chat.vocabulary, config.sampling, config.seed, rollouts, width)
    return Sizing(loader, sampler, longest, config.batch.micro_tokens or even)
