"""Sampling outside the training step: any number of prompts, a bounded number at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from opd_jax.checkpoints.compatibility import check_context
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import resolve
from opd_jax.checkpoints.stored import StoredModel
from opd_jax.config import Generation, Inference, MeshShape, Sampling
from opd_jax.console import progress_bar
from opd_jax.data.batch import Episode
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import Conversation
from opd_jax.data.messages import Message
from opd_jax.data.oversize import check_prompt
from opd_jax.models.model import Model
from opd_jax.parallel.devices import divide_up
from opd_jax.parallel.parts import my_part
from opd_jax.parallel.programs import make_room_for_programs
from opd_jax.rollouts.agents.agent import Agent
from opd_jax.rollouts.sampler import Sampler, shape_for

# More rollouts than slots in each call, so that a finished rollout's slot finds new work.
_ROLLOUTS_PER_SLOT = 8

Result = TypeVar("Result")
Describe = Callable[[list[Conversation], list[Episode]], list[Result]]


def resolve_for_inference(model: str | Path, options: Inference) -> StoredModel:
    stored = resolve(model, options.base)
    return stored.with_yarn(options.yarn_factor) if options.yarn_factor else stored


def loader_for(models: Sequence[StoredModel], options: Inference) -> Loader:
    make_room_for_programs()
    return Loader.suited_to(models, MeshShape(tensor=options.tensor), options.dtype, options.attention)


class Generator:
    """Measures the prompts first, so that none fails late and all calls have one shape.

    An unset `max_new_tokens` is cut to what the context leaves, and with `clip` so is one that was set.
    """

    def __init__(
        self, conversations: Iterable[Conversation], chat: Chat, settings: Generation, context: int, clip: bool = False
    ):
        self.chat, self.samples, self.seed = chat, settings.samples, settings.seed
        self.count = self.width = 0
        remaining = iter(conversations)
        while chunk := list(itertools.islice(remaining, 1024)):
            for item in chunk:
                check_prompt(item, item.prompt, chat, context)
            self.count += len(chunk) * self.samples
            self.width = max(self.width, *map(len, chat.prompts([item.prompt for item in chunk])))
        choice = settings.environment_choice
        self.agent = Agent(choice, chat, context) if choice else None
        self.width += self.agent.tool_tokens if self.agent else 0
        new_tokens = settings.max_new_tokens
        if clip or "max_new_tokens" not in settings.model_fields_set:
            room = context - self.width
            new_tokens = max(
                1, min(new_tokens, room // 2 if self.agent else room)
            )  # an environment may add to a prompt
        check_context(self.width, new_tokens, context)
        self.sampling = settings.part(Sampling, max_new_tokens=new_tokens)

    def __call__(
        self, model: Model, conversations: Iterable[Conversation], describe: Describe[Result], done: int = 0
    ) -> Iterator[list[Result]]:
        """The rollouts after the first `done`, in order, some at a time. The hosts share the describing."""
        part = my_part(model.mesh)
        shape = shape_for(model, self.sampling, max(self.count, 1), self.width)
        capacity = _ROLLOUTS_PER_SLOT * shape.copies * shape.slots
        sampler = Sampler(self.chat.vocabulary, self.sampling, self.seed, capacity, self.width, shape)
        queue = itertools.islice((item for item in conversations for _ in range(self.samples)), done, None)
        with progress_bar() as bar:
            job = bar.add_task("sampling", total=self.count, completed=done)
            while chunk := list(itertools.islice(queue, capacity)):
                numbers = range(done, done + len(chunk))
                if self.agent:
                    episodes = self.agent(sampler, model, chunk, numbers=numbers)
                else:
                    episodes = sampler(model, self.chat.prompts([item.prompt for item in chunk]), numbers=numbers)
                done += len(chunk)
                bar.update(job, completed=done, description=f"sampled {done} of {self.count}")
                share = divide_up(len(chunk), part.parts)
                own = slice(part.number * share, (part.number + 1) * share)
                yield list(itertools.chain(*part.gather(describe(chunk[own], episodes[own]))))


def messages_of(item: Conversation, episode: Episode, chat: Chat) -> list[Message]:
    """The prompt, and all that the rollout added."""
    if episode.transcript:
        return episode.transcript.opening + episode.transcript.messages
    return [*item.prompt, {"role": "assistant", "content": chat.reply(episode)}]
