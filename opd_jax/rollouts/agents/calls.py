"""Tool calls in the model's text, and tools' results in the template's tokens."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from opd_jax.data.batch import Ids
from opd_jax.data.chat import Chat
from opd_jax.data.messages import Message
from opd_jax.errors import UserError
from opd_jax.rollouts.agents.parsing import FORMS, parse
from opd_jax.rollouts.agents.signature import Signature

_QUESTION = {"role": "user", "content": "?"}
_TAG = re.compile(r"<[^<>=]+[>=]|\[[A-Z_]+\]")


class MalformedCall(ValueError):
    pass


class CallFormat:
    """The one in which the chat template writes calls, found by having it write one and reading that back."""

    def __init__(self, chat: Chat, tools: Mapping[str, Signature]):
        self.chat, self.tools = chat, tools
        written, self._stop = _written_call(chat)
        tags = _TAG.findall(written)
        signs = [tag for tag in tags if not tag.startswith("</") or tag == tags[-1]]
        signs += [written.partition("probe")[0].lstrip() + name for name in tools]
        self._sign_of_call = re.compile("|".join(map(re.escape, signs)) or "(?!)")
        self._before_calls = re.compile(rf"(?:<think>.*?(?:</think>|\Z)|(?!{self._sign_of_call.pattern}).)*+", re.S)

        for self._form in filter(None, [*FORMS.values(), getattr(chat.tokenizer, "response_template", None)]):
            for self._all_text, value in ((False, 1), (True, "1")):
                with suppress(MalformedCall):
                    functions = [call["function"] for call in self.read(written).get("tool_calls", ())]
                    if functions == [{"name": "probe", "arguments": {"key": value}}]:
                        return
        raise UserError(
            f"The chat template's tool calls cannot be read back. Those of {', '.join(FORMS)} can. "
            "For others, give the tokenizer a response_template."
        )

    def read(self, text: str, earlier_calls: int = 0) -> Message:
        """A whole turn, without its stop token, as a message. A call within its thinking is only thought."""
        before = next(self._before_calls.finditer(text))[0]  # a </think> in an argument ends no thinking
        thinking, closed, said = before.rpartition("</think>")
        if "<think>" in said:
            return {"role": "assistant", "content": text}
        try:
            fields = parse(said + text[len(before) :] + self._stop, self._form)
            calls = [self._call(call, number) for number, call in enumerate(fields.pop("tool_calls"), earlier_calls)]
        except Exception as error:  # the parser raises what its parts do
            raise MalformedCall(str(error).partition("\n")[0].rstrip(".")) from error
        content = _joined([piece.removesuffix(self._stop) for piece in fields.pop("content")])
        if stray := self._sign_of_call.search(content) or re.search("</?think>", content):
            raise MalformedCall(f"{stray[0]} is not part of a whole call")
        if not calls:
            return {"role": "assistant", "content": text}
        thoughts = [thinking.strip().removeprefix("<think>")] if closed else []
        thoughts += [piece for pieces in fields.values() for piece in pieces]  # in a response_template's own fields
        thought = {"reasoning_content": _joined(thoughts)} if thoughts else {}
        return {"role": "assistant", "content": content, **thought, "tool_calls": calls}

    def _call(self, parsed: Any, number: int) -> dict[str, Any]:
        match parsed:
            case {"function": dict(function), **rest} if rest.keys() <= {"type", "id"}:
                parsed = rest | function
        match {"arguments": {}} | parsed if isinstance(parsed, dict) else None:
            case {"name": str(name), "arguments": dict(arguments), **rest} if rest.keys() <= {"type", "id"}:
                if name in self.tools:
                    arguments = self.tools[name].decoded(arguments, self._all_text)
                own_id = rest.get("id")
                is_valid = isinstance(own_id, str) and len(own_id) == len(call_id(0)) and own_id.isalnum()
                return _call(own_id if is_valid else call_id(number), name, arguments)
        raise ValueError("it should hold a name and an object of arguments, and nothing else")

    def results(self, messages: Sequence[Message]) -> Ids:
        """All that the template writes between the stop token of a turn with calls and the start of the next turn."""
        exchange = [_QUESTION, _calling([_call(each["tool_call_id"], each["name"], {"key": 1}) for each in messages])]
        before = self.chat.encode(self.chat.render_guarded(exchange, reply_due=False))
        whole = self.chat.encode(self.chat.render_guarded([*exchange, *messages]))
        turns = np.isin(before, self.chat.stop_ids).sum()
        return whole[np.flatnonzero(np.isin(whole, self.chat.stop_ids))[turns - 1] + 1 :]


def call_id(number: int) -> str:
    """Mistral's templates insist on nine letters and digits."""
    return f"call{number:05}"


def _written_call(chat: Chat) -> tuple[str, str]:
    """A turn that calls probe(key=1) as the template writes it, and the stop token that ends it."""
    replies = [_calling([_call(call_id(0), "probe", {"key": 1})]), {"role": "assistant", "content": "?"}]
    texts = [chat.render([_QUESTION, reply], reply_due=False) for reply in replies]
    turn = texts[0].removeprefix(os.path.commonprefix(texts))  # noqa: RUF071, since these are no paths
    stop = re.search("|".join(re.escape(chat.decode([token])) for token in chat.stop_ids), turn)
    return (turn[: stop.start()], stop[0]) if stop else (turn, "")


def _joined(pieces: Sequence[str]) -> str:
    return "\n".join(filter(None, map(str.strip, pieces)))


def _call(identity: Any, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _calling(calls: list[dict[str, Any]]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": calls}
