"""Fixes a run's meshes and the shapes of its three steps, so that few programs are compiled."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from opd_jax.checkpoints.compatibility import check_context, common_context
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.stored import StoredModel
from opd_jax.config import Config
from opd_jax.data.chat import Chat
from opd_jax.data.sources import Conversations, Documents
from opd_jax.parallel import hosts
from opd_jax.parallel.chips import slices_of, this_chip
from opd_jax.planning.abstract import Architectures
from opd_jax.planning.costs import Lengths, best_costs
from opd_jax.rollouts.sampler import Sampler
from opd_jax.training.optimizer import OptimizerSpec


class Sizing(NamedTuple):
    loader: Loader
    sampler: Sampler
    longest: int  # columns of the longest episode
    micro_tokens: int
    offload: bool


def size_run(
    config: Config,
    optimizer: OptimizerSpec,
    architectures: Architectures,
    models: Sequence[StoredModel],
    sources: Sequence[Conversations | Documents],
    chat: Chat,
    added: int = 0,
) -> Sizing:
    """`models` are all that the devices will hold. Each prompt gains `added` tokens."""
    lengths = _measure(config, sources, common_context(models), added)
    chip = this_chip()
    chip = chip._replace(memory=min(hosts.gather(chip.memory)), host_memory=min(hosts.gather(chip.host_memory)))
    costs = best_costs(
        config, optimizer, architectures, lengths, chip, jax.device_count(), len(slices_of(jax.devices()))
    )

    loader = Loader.suited_to(models, costs.mesh, config.dtype, config.attention, config.deterministic)
    rollouts = config.batch.prompts * config.batch.samples_per_prompt * (1 + config.sampling.carry_over)
    shape = costs.sampler.shape if costs.sampler else None
    sampler = Sampler(chat.vocabulary, config.sampling, config.seed, rollouts, lengths.prompt, shape)
    return Sizing(loader, sampler, lengths.longest, costs.micro_tokens, costs.offload)


def _measure(config: Config, sources: Sequence[Conversations | Documents], context: int, added: int) -> Lengths:
    share, new_tokens = config.batch.rollout_share, config.sampling.max_new_tokens
    text = max(source.longest_episode() for source in sources) if share < 1 else 1
    prompt, longest, mean_prompt = 1, text, 1.0
    for source in sources:
        if share and isinstance(source, Conversations):
            ours, either = (length + added for length in source.longest_prompts())
            check_context(either, new_tokens, context)
            prompt = max(prompt, ours)
            longest = max(longest, either - 1 + new_tokens)
            mean_prompt = max(mean_prompt, source.mean_prompt_tokens() + added)
    return Lengths(prompt, text, longest, mean_prompt)
