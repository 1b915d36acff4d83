"""Rollouts in an environment. Each is one sequence that only grows: sampled ids are never decoded and encoded again."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opd_jax.config import EnvironmentChoice
from opd_jax.data.batch import Episode, Ids
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import Conversation
from opd_jax.data.messages import Message, Transcript, with_tools
from opd_jax.data.oversize import PIECE, surely_over
from opd_jax.errors import SharedError
from opd_jax.models.model import Model
from opd_jax.parallel import hosts
from opd_jax.rollouts.agents.calls import CallFormat, MalformedCall, call_id
from opd_jax.rollouts.agents.environment import Environment, Instance, check_loops, error_text
from opd_jax.rollouts.agents.threads import in_background, results_of
from opd_jax.rollouts.agents.timeouts import Timeouts
from opd_jax.rollouts.pauses import owns
from opd_jax.rollouts.sampler import Sampler

_LONGEST_TOKEN = 256  # characters; a result beyond that many for each token left is not even tokenised


class Agent:
    """Samples as `Sampler` does, and lets each rollout use the tools of an environment of its own."""

    def __init__(self, settings: EnvironmentChoice, chat: Chat, context: int):
        self.environment, self.chat, self.context = Environment(settings), chat, context
        self.tools = [tool.schema for tool in self.environment.tools.values()]
        self.format, self.timeouts = CallFormat(chat, self.environment.tools), Timeouts(settings.name)
        self.identity = self.environment.fingerprint, settings.model_dump()
        question = [{"role": "user", "content": "?"}]
        shown, bare = chat.prompts([with_tools(question, self.tools), question])
        self.tool_tokens = len(shown) - len(bare)  # that describing the tools adds to a prompt

    def __call__(
        self, sampler: Sampler, model: Model, starts: Sequence[Conversation], step: int = 0, numbers: Sequence[int] = ()
    ) -> list[Episode]:
        """Every host passes all the `starts`, and gets all the episodes with their transcripts."""
        own = {index: Instance(self.environment, start.row) for index, start in enumerate(starts) if owns(index)}
        try:
            added = _on_all_hosts(own, Instance.reset)
            openings = [self._opening(start.prompt, added[index]) for index, start in enumerate(starts)]
            for index, text in added.items():
                if len(text) > PIECE and surely_over(openings[index], self.chat, self.context):
                    raise SharedError(f"{starts[index].row.where}: reset's text overflows the model's context.")
            prompts, limit = self.chat.prompts(openings), sampler.limit
            for start, prompt in zip(starts, prompts, strict=True):
                if len(prompt) + limit > self.context:
                    raise SharedError(
                        f"{start.row.where}: with the environment's text the prompt has {len(prompt)} tokens, and "
                        f"{limit} more do not fit the model's context of {self.context}. Have reset return less."
                    )
            dialogues = {index: Dialogue(self, own[index], prompts[index], limit) for index in own}

            def on_stop(index: int, completion: Ids) -> Any:
                return in_background(lambda: dialogues[index].answer(completion))

            episodes = sampler(model, prompts, step, numbers, on_stop)
            hosts.together(lambda: check_loops(own.values()))
            self.timeouts.count("tool calls", [late for instance in own.values() for late in instance.timed_out])
            rewards = self._rewards(own)
        finally:
            for instance in own.values():
                instance.worker.close()
        self.timeouts.check_threads(own.values())
        ends = [(index, dialogue.end(episodes[index])) for index, dialogue in dialogues.items()]
        by_index = dict(pair for pairs in hosts.gather(ends) for pair in pairs)
        transcripts = [
            Transcript(openings[index], **by_index[index], reward=rewards[index]) for index in range(len(starts))
        ]
        return [
            replace(episode, finished=each.finished, transcript=each)
            for episode, each in zip(episodes, transcripts, strict=True)
        ]

    def opening(self, start: Conversation) -> list[Message]:
        """What a rollout from `start` would begin with, by an instance that is made only to see that."""
        instance = Instance(self.environment, start.row)
        try:
            return self._opening(start.prompt, instance.reset())
        finally:
            instance.worker.close()

    def _rewards(self, own: dict[int, Instance]) -> dict[int, float | None]:
        """One that does not come in time is the batch's lowest, and at most 0, so that hanging never pays."""
        rewards = _on_all_hosts(own, Instance.reward)
        if not self.environment.has_reward:
            return rewards
        self.timeouts.count("rewards", [rewards[index] is None for index in own])
        lowest = min([0.0, *(reward for reward in rewards.values() if reward is not None)])
        return {index: lowest if reward is None else reward for index, reward in rewards.items()}

    def _opening(self, prompt: list[Message], added: str) -> list[Message]:
        *earlier, last = prompt
        return with_tools([*earlier, last | {"content": last["content"] + added}], self.tools)


def _on_all_hosts(own: dict[int, Instance], method: Callable[[Instance], Any]) -> dict[int, Any]:
    """Calls it on all instances at once, and gives every host all the results."""
    futures = [in_background(functools.partial(method, instance)) for instance in own.values()]
    values = hosts.together(lambda: results_of(futures))
    return dict(pair for pairs in hosts.gather(list(zip(own, values, strict=True))) for pair in pairs)


class Dialogue:
    """One rollout's turns so far, on the host that has its environment."""

    def __init__(self, agent: Agent, instance: Instance, prompt: Ids, limit: int):
        self.agent, self.instance, self.limit = agent, instance, limit
        self.before, self.start = prompt, 0  # what precedes the current turn, and its place in the completion
        self.messages: list[Message] = []
        self.calls, self.errors, self.turns, self.finished = 0, 0, 1, False

    def answer(self, completion: Ids) -> Ids | None:
        """At a stop token: the environment's tokens, or None if the rollout is over."""
        text, room = self._turn_text(completion, stopped=True), self.limit - len(completion)
        try:
            message, fault = self.agent.format.read(text, self.calls), ""
            self.finished = "tool_calls" not in message
        except MalformedCall as error:
            message, fault = {"role": "assistant", "content": text}, f"The tool call is malformed: {error}."
        if self.finished or self.turns == self.agent.environment.settings.max_turns or not room:
            return None

        results = [
            self._result(call["id"], call["function"]["name"], *self.instance.use(**call["function"]))
            for call in message.get("tool_calls", ())
        ] or [self._result(call_id(self.calls), "", error_text(fault), failed=True)]
        if sum(len(result["content"]) for result in results) > _LONGEST_TOKEN * room:
            return None
        tokens = self.agent.format.results(results)
        if len(tokens) >= room:
            return None
        self.messages += [message, *results]
        self.before, self.start, self.turns = tokens, len(completion) + len(tokens), self.turns + 1
        return tokens

    def _result(self, identity: str, name: str, text: str, failed: bool) -> Message:
        self.calls += 1
        self.errors += failed
        name = name if name in self.agent.environment.tools else "unknown"
        return {
            "role": "tool",
            "name": name,
            "tool_call_id": identity,
            "content": text.encode(errors="replace").decode(),
        }

    def end(self, episode: Episode) -> dict[str, Any]:
        """The last turn stays as it was written, with any call that had no answer."""
        last = {"role": "assistant", "content": self._turn_text(episode.completion, episode.finished)}
        counts = {"turns": self.turns, "tool_calls": self.calls, "tool_errors": self.errors}
        return {"messages": [*self.messages, last], "finished": self.finished, "counts": counts}

    def _turn_text(self, completion: Ids, stopped: bool) -> str:
        return self.agent.chat.reply(Episode(self.before, np.asarray(completion[self.start :]), stopped))
