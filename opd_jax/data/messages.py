"""Chat messages in the one form that the rest of the code knows, from the forms that data sets use.

A conversation's tools travel on its first user message, which every prompt and every prefix with a reply includes.
"""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from opd_jax.data.cells import is_blank, parsed, text_of, without_nulls
from opd_jax.data.rows import Row
from opd_jax.errors import UserError

Message = dict[str, Any]
Tool = dict[str, Any]  # a JSON schema

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}
_ALIASES = {"reasoning": "reasoning_content", "thinking": "reasoning_content", "loss": "weight", "train": "weight"}
_REPLY_FIELDS = ("tool_calls", "reasoning_content")
_FIELDS = (*_REPLY_FIELDS, "name", "tool_call_id", "tools", "weight")
# These describe a message, and change nothing that it says.
_METADATA = re.compile(
    r"(\w+_)?(id|identifier|index|ip|tokens|time|timestamp)|created(_at)?|metadata|model|source|lang(uage)?"
    r"|country|state|header|redacted|toxic|markdown|annotations|finish_reason"
)
_SAVED_MESSAGES = re.compile(
    r"""\s*\[\s*\{(?=.*["'](role|from)["']\s*:)(?=.*["'](content|value)["']\s*:)""", re.I | re.S
)
_MAX_DEPTH = 50


class Transcript(NamedTuple):
    """A rollout in an environment."""

    opening: list[Message]  # with the tools, and the environment's first text
    messages: list[Message]  # all that follow, ending with the student's last turn
    finished: bool  # on a turn with no call
    counts: dict[str, int]  # turns, tool_calls and tool_errors
    reward: float | None  # the environment's own


def read_messages(value: Any, role: str, row: Row, column: str) -> list[Message]:
    """A cell's messages. Plain text is one, from `role`."""
    if isinstance(value, str):
        in_list_column = column.strip().lower() in ("messages", "conversations", "history")
        if _SAVED_MESSAGES.match(value) or (in_list_column and value.lstrip().startswith(("[", "{"))):
            value = parsed(value)
        else:
            return [{"role": role, "content": text_of(value, row)}]
    elif not isinstance(value, list):
        return [{"role": role, "content": text_of(value, row, column)}]
    if not value or not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise UserError(f'{row.where}: {column} should be a list of {{"role": ..., "content": ...}}: {value!r:.80}')
    row = row._replace(null_filled=row.null_filled or has_null_fill(value))
    return _results_in_order([_message(message, row) for message in value])


def has_null_fill(value: Any) -> bool:
    """Whether messages passed through Arrow, which gives even a user's the key tool_calls."""
    messages = [message for message in value if isinstance(message, dict)] if isinstance(value, list) else []
    return any(message.get("role") == "user" and message.get("tool_calls", ()) is None for message in messages)


def read_tools(value: Any, row: Row) -> list[Tool]:
    listed = parsed(value)
    tools = [parsed(tool) for tool in listed] if isinstance(listed, list) else [listed]
    if not all(isinstance(tool, dict) for tool in tools):
        raise UserError(f"{row.where}: tools should be a list of JSON schemas, but is {value!r:.80}.")
    _check_json(tools, row, "tools")
    from_text = isinstance(value, str) or any(isinstance(tool, str) for tool in value if isinstance(value, list))
    return without_nulls(tools) if row.null_filled and not from_text else tools


def with_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """In place of any that the conversation had."""
    messages = [{key: item for key, item in message.items() if key != "tools"} for message in messages]
    if tools:
        next(message for message in messages if message["role"] == "user")["tools"] = list(tools)
    return messages


def tools_of(messages: Sequence[Message]) -> list[Tool]:
    return [tool for message in messages for tool in message.get("tools") or ()]


def as_columns(messages: Sequence[Message]) -> dict[str, Any]:
    """A conversation as it is written in a row."""
    tools = tools_of(messages)
    return {"messages": with_tools(messages, [])} | ({"tools": tools} if tools else {})


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def _message(message: dict[str, Any], row: Row) -> Message:
    given = {_ALIASES.get(key.lower(), key.lower()): item for key, item in message.items() if item is not None}
    speaker = str(given.pop("role", None) or given.pop("from", None))
    if speaker.lower() not in _ROLES:
        raise UserError(f"{row.where}: the role {speaker!r} is not one of {', '.join(_ROLES)}.")
    role = _ROLES[speaker.lower()]
    content = given.pop("content" if "content" in given else "value", None)
    for key, item in given.items():
        is_known = key in _FIELDS and (role == "assistant" or key not in _REPLY_FIELDS)
        if not (is_known or is_blank(item) or _METADATA.fullmatch(key) or item == content):
            raise UserError(f"{row.where}: a message from the {role} has the field {key}, which cannot be trained on.")
    if given.get("weight", 1) not in (0, 1):
        raise UserError(f"{row.where}: a turn's weight should be 0 or 1, but is {given['weight']!r:.80}.")

    if content is None and any(key in given for key in _REPLY_FIELDS):
        content = ""
    content = _content(content, role, row)
    for key in ("reasoning_content", "name"):
        if key in given:
            given[key] = text_of(given[key], row, key)
    if not is_blank(given.get("reasoning_content")) and content.lstrip().startswith("<think>"):
        raise UserError(f"{row.where}: a reply has both reasoning_content and <think> in its content. Keep one.")
    if not is_blank(given.get("tool_calls")):
        calls = parsed(given["tool_calls"])
        given["tool_calls"] = [_call(call, row) for call in (calls if isinstance(calls, list) else [calls])]
    if not is_blank(given.get("tools")):
        given["tools"] = read_tools(given["tools"], row)
    return {"role": role, "content": content, **given}


def _content(content: Any, role: str, row: Row) -> str:
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if is_parts:
        for part in content:
            if part["type"] not in ("text", "input_text", "output_text"):
                raise UserError(f"{row.where}: a message has a part of type {part['type']}. Only text can be read.")
        return "".join(text_of(part.get("text"), row, "a message's part") for part in content)
    if role == "tool" and isinstance(content, dict | list):
        _check_json(content, row, "a tool's result")
        return json.dumps(without_nulls(content) if row.null_filled else content, ensure_ascii=False)
    return text_of(content, row, "a message's content")


def _call(call: Any, row: Row) -> dict[str, Any]:
    """As transformers wants it: under "function", with its arguments as an object."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{row.where}: each of tool_calls needs a name and arguments, but found {call!r:.80}.")
    for key, item in (call | function).items():
        if key not in ("id", "index", "type", "function", "name", "arguments") and not is_blank(item):
            raise UserError(f"{row.where}: one of tool_calls has the field {key}, which cannot be trained on.")
    given = function.get("arguments")
    arguments = {} if is_blank(given) else parsed(given)
    if not isinstance(arguments, dict):
        raise UserError(f"{row.where}: the arguments of {function['name']} are not a JSON object: {given!r:.80}")
    _check_json([function["name"], arguments], row, "tool_calls")
    if row.null_filled and not isinstance(given, str):
        arguments = without_nulls(arguments)
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _check_json(value: Any, row: Row, name: str, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise UserError(f"{row.where}: {name} is nested more than {_MAX_DEPTH} deep.")
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_json(item, row, name, depth + 1)
    elif value is not None and not isinstance(value, bool):
        text_of(value, row, name)


def _results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so only its place says which call a result answers."""
    ordered: list[Message] = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result and ordered:
            ids = [call.get("id") for call in ordered[-1].get("tool_calls") or ()]
            if all(message.get("tool_call_id") in ids for message in run):
                run.sort(key=lambda message: ids.index(message.get("tool_call_id")))
        ordered += run
    return ordered
