"""From messages to text, by a chat template. What the template would leave out is put back or refused."""

import copy
import functools
import itertools
import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from opd_jax.data.cells import is_blank
from opd_jax.data.messages import Message, tools_of
from opd_jax.errors import UserError

OPEN_THINKING = re.compile(r"<think>\s*\Z")
_THINKING_START = re.compile(r"\A\s*<think>\s*")
_NO_THINKING = re.compile(r"\A\s*<think>\s*</think>\s*")
_QUESTION = {"role": "user", "content": "?"}
_CALL_ID = "123456789"  # Mistral's templates insist on nine characters

_DATE = datetime(2024, 7, 26)  # what Llama 3's templates say when they have no clock
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_STOPPED_CLOCK = re.compile(r"""\("[^"]*" or (strftime_now\(\s*(["']).*?\2\s*\))\)""")


def with_fixed_date(template: str) -> str:
    """A template that renders the same on every day. The call stays in it, so that this can be undone."""
    return _CLOCK.sub(lambda call: f'("{_DATE.strftime(call[2])}" or {call[0]})', without_fixed_date(template))


def without_fixed_date(template: str) -> str:
    return _STOPPED_CLOCK.sub(r"\1", template)


def written(reply: Message) -> str:
    """A reply's text, with its thinking in it."""
    if is_blank(reply.get("reasoning_content")):
        return reply["content"]
    return f"<think>\n{reply['reasoning_content'].strip()}\n</think>\n\n{reply['content']}"


def is_cut_mid_thought(reply: Message) -> bool:
    return bool(_THINKING_START.match(reply["content"])) and "</think>" not in reply["content"]


class _Form(NamedTuple):
    """All about a message that decides which of its fields a template shows."""

    role: str
    has_content: bool
    has_name: bool
    calls: int
    tools: int


class _CallStyle(NamedTuple):
    has_content: bool  # DeepSeek's templates show a call only where the content is None
    as_json: bool  # and want the arguments as text


class Template:
    def __init__(self, text: str, variables: dict[str, str]):
        """`variables` are the tokenizer's bos_token and the like."""
        self.text, self.variables = text, variables
        self.exchange = self._apply([_QUESTION, {"role": "assistant", "content": "<the reply>"}], [], reply_due=False)
        self.end_of_turn = self.exchange.rpartition("<the reply>")[2]
        # Mistral's templates write a space before each reply, which belongs to the reply's first token.
        before_reply = self.exchange.rpartition("<the reply>")[0]
        before_reply = before_reply.removeprefix(self._apply([_QUESTION], [], reply_due=True))
        self.space_before_reply = before_reply if before_reply.isspace() else ""
        self._check_forms = functools.lru_cache(maxsize=1024)(self._check_shown)

    def render(self, messages: Sequence[Message], reply_due: bool = True) -> str:
        text = self._render(messages, reply_due)
        self._check_forms(tuple(map(_form, messages)), reply_due)
        return text

    def reply(self, messages: Sequence[Message], prompt: str) -> str:
        """What follows `prompt` when the last message is written to its end."""
        reply, text = messages[-1], written(messages[-1])
        if reply.get("tool_calls") or reply.get("name"):  # its text is looked for below
            self._check_forms(tuple(map(_form, messages)), False)
        whole = self._render(messages, reply_due=False)
        if whole.startswith(prompt) and _holds(whole[len(prompt) :], text):
            return whole[len(prompt) :]
        # The template may rewrite what precedes a reply, as Mistral's drops the system message. So ask it without that.
        bare = self._render([_QUESTION], reply_due=True)
        if not whole.startswith(prompt) and prompt != bare and prompt.endswith(bare.rpartition("?")[2]):
            return self.reply([_QUESTION, reply], bare)

        ending = self.end_of_turn
        if reply.get("tool_calls"):
            only_calls = {"role": "assistant", "content": "", "tool_calls": reply["tool_calls"]}
            whole = self.render([*messages[:-1], only_calls], reply_due=False)
            header = re.sub(r"<think>\s*(</think>\s*)?\Z", "", prompt)
            if not whole.startswith(header):
                raise UserError("The chat template does not write these tool_calls as a reply to what precedes them.")
            ending = _NO_THINKING.sub("", whole[len(header) :])
        if OPEN_THINKING.search(prompt) and "</think>" not in text:
            text = "\n</think>\n\n" + text  # or the answer would be trained as thinking
        return self.continuing(prompt, text) + ending

    def continuing(self, prompt: str, text: str) -> str:
        """A reply's `text` as it follows `prompt`, which may already have opened its <think>."""
        if OPEN_THINKING.search(prompt):
            return _THINKING_START.sub("", text)
        return text and self.space_before_reply + text.removeprefix(self.space_before_reply)

    def _render(self, messages: Sequence[Message], reply_due: bool) -> str:
        return self._apply([self._adapted(message) for message in messages], tools_of(messages), reply_due)

    def _apply(self, messages: list[Message], tools: list[Any], reply_due: bool) -> str:
        try:  # not by apply_chat_template, which removes a content of None
            texts, _ = render_jinja_template(
                [messages], tools or None, chat_template=self.text, add_generation_prompt=reply_due, **self.variables
            )
            return texts[0]
        except Exception as error:  # a template can raise anything
            raise UserError(f"The chat template fails on {messages!r:.200}: {error}") from error

    def _adapted(self, message: Message) -> Message:
        """The message as this template expects it."""
        adapted = {key: item for key, item in message.items() if key != "tools" and not is_blank(item)}
        adapted["content"] = message["content"]
        if "reasoning_content" in adapted and "reasoning_content" not in self.text:
            adapted["content"] = written(message)
            del adapted["reasoning_content"]
        return _styled(adapted, self._call_style) if "tool_calls" in adapted else adapted

    @functools.cached_property
    def _call_style(self) -> _CallStyle:
        styles = [_CallStyle(*choices) for choices in itertools.product((True, False), (False, True))]
        reply = {"role": "assistant", "content": "", "tool_calls": [_example_call("probed", "argued")]}
        for style in styles:
            try:
                text = self._apply([_QUESTION, _styled(reply, style)], [], reply_due=False)
            except UserError:
                continue
            if "argued" in text and "{'argued'" not in text:  # not as Python prints an object
                return style
        return styles[0]

    def _check_shown(self, forms: tuple[_Form, ...], reply_due: bool) -> None:
        """Renders a conversation of the same form with a label in each field, and looks for the labels."""
        fields: list[str] = []

        def label(field: str) -> str:
            fields.append(field)
            return f"field{len(fields)}x"

        messages = []
        for number, form in enumerate(forms, 1):
            place = f"of message {number} ({form.role}{', with tool_calls' * bool(form.calls)})"
            calls = f"the tool_calls of message {number}"
            message: Message = {
                "role": form.role,
                "content": label(f"the content {place}") if form.has_content else "",
                "name": label(f"the name {place}") if form.has_name else "",
                "tool_calls": [_example_call(label(calls), label(calls)) for _ in range(form.calls)],
                "tools": [_example_tool(label("the tools")) for _ in range(form.tools)],
            }
            if form.role == "tool":
                message |= {"name": "tool", "tool_call_id": _CALL_ID}
            messages.append(message)
        text = self._render(messages, reply_due)
        for number, field in enumerate(fields, 1):
            if f"field{number}x" not in text:
                raise UserError(f"The chat template leaves out {field}. Choose another with chat.template.")


def _form(message: Message) -> _Form:
    # Thinking is left aside: a template may drop it from earlier turns, and `reply` restores it in the last.
    is_reply = message["role"] == "assistant"
    content = message["content"].rpartition("</think>")[2] if is_reply else message["content"]
    has_name = bool(message.get("name")) and message["role"] != "tool"  # a result's name only repeats its call's
    calls, tools = (len(message.get(key) or ()) for key in ("tool_calls", "tools"))
    return _Form(message["role"], not is_blank(content), has_name, calls, tools)


def _styled(reply: Message, style: _CallStyle) -> Message:
    calls = copy.deepcopy(reply["tool_calls"])
    if style.as_json:
        for call in calls:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return reply | {"content": reply["content"] if style.has_content else None, "tool_calls": calls}


def _example_call(name: str, argument: str) -> dict[str, Any]:
    return {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": {argument: 1}}}


def _example_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": "?", "parameters": parameters}}


def _holds(rendered: str, reply: str) -> bool:
    """Whether every part of the reply is there, in order. Templates set the spaces and tags between them."""
    at = 0
    for part in re.split("</?think>", reply):
        at = rendered.find(part.strip(), at)
        if at < 0:
            return False
        at += len(part.strip())
    return True
