"""Tool calls in the model's text, and tools' results in the template's tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opd_jax.data.batch import Ids
from opd_jax.data.chat import Chat
from opd_jax.data.messages import Message, Tool
from opd_jax.errors import UserError

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
# For transformers' `parse_response`. To read another family's calls, add its form here.
_AS_JSON = {"open": _OPEN, "content": "json", "transform": {"function": "{content}"}}
_AS_XML = {
    "open_pattern": _OPEN + r"\s*<function=(?P<tool>[^>\n]+)>",
    "content": "xml-inline",
    "content_args": {
        "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        "value_parser": {"name": "text", "args": {"strip": False}},
    },
    "transform": {"function": {"name": "{tool}", "arguments": "{content}"}},
}
_FORMS = [
    {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"tool_calls": calls | {"close": _CLOSE, "repeats": True}, "content": {"content": "text"}},
    }
    for calls in (_AS_JSON, _AS_XML)
]


class MalformedCall(ValueError):
    pass


class CallFormat:
    """The one in which the chat template writes calls."""

    def __init__(self, chat: Chat, tools: Sequence[Tool]):
        self.chat, self.tools = chat, list(tools)
        exchange = [{"role": "user", "content": "?"}, _calling(["probe"])]
        written = chat.render(exchange, reply_due=False).rpartition("?")[2].removesuffix(chat.end_of_turn)
        for self._form in filter(None, [*_FORMS, getattr(chat.tokenizer, "response_template", None)]):
            try:
                if self.read(written).get("tool_calls") == exchange[1]["tool_calls"]:
                    return
            except MalformedCall:
                continue
        raise UserError("The chat template's tool calls cannot be read back. Qwen3's JSON and Qwen3.5's XML can.")

    def read(self, text: str) -> Message:
        """A whole turn as a message. A call within its thinking is only thought."""
        thinking, closed, answer = text.rpartition("</think>")
        if "<think>" in answer:
            return {"role": "assistant", "content": text}
        try:
            parsed = self.chat.tokenizer.parse_response(answer, self._form, prefix="", tools=self.tools or None)
            functions = [call["function"] for call in parsed.get("tool_calls") or ()]
            calls = [_call(function["name"], function.get("arguments", {})) for function in functions]
        except Exception as error:  # the parser raises what its parts do
            raise MalformedCall from error
        if answer.count(_OPEN) > min(len(calls), answer.count(_CLOSE)):
            raise MalformedCall
        if not calls:
            return {"role": "assistant", "content": text}
        thought = {"reasoning_content": thinking.strip().removeprefix("<think>").strip()} if closed else {}
        return {"role": "assistant", "content": parsed.get("content") or "", **thought, "tool_calls": calls}

    def results(self, messages: Sequence[Message]) -> Ids:
        """All that the template writes between the stop token of a turn with calls and the start of the next turn."""
        exchange = [{"role": "user", "content": "?"}, _calling([each["name"] for each in messages])]
        before = self.chat.encode(self.chat.render_guarded(exchange, reply_due=False))
        whole = self.chat.encode(self.chat.render_guarded([*exchange, *messages]))
        turns = np.isin(before, self.chat.stop_ids).sum()
        return whole[np.flatnonzero(np.isin(whole, self.chat.stop_ids))[turns - 1] + 1 :]


def _call(name: str, arguments: Any) -> dict[str, Any]:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise MalformedCall
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _calling(names: Sequence[str]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [_call(name, {"key": "value"}) for name in names]}
