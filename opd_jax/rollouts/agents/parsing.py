"""A turn's text in pieces, by transformers' response parser. What that parser would drop from a call is refused."""

import json
from typing import Any, NoReturn

import regex
from transformers.utils.chat_parsing import ResponseParser

Form = dict[str, Any]  # a response template, as transformers defines it

_NAMED = {"function": {"name": "{tool}", "arguments": "{content}"}}
# To read another family's calls, add its form here.
_CALLS: dict[str, dict[str, Any]] = {
    "Qwen3": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    "Qwen3.5": {
        "open_pattern": r"<tool_call>\s*<function=(?P<tool>[^>\n]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": _NAMED,
    },
    "Llama 3": {
        "open_pattern": r'(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<tool>[^"]+)",\s*'
        r'"parameters":',
        "close_pattern": r"\}\s*<\|eo[tm]_id\|>",
        "content": "json",
        "transform": _NAMED,
    },
    "Mistral v0.3": {"open": "[TOOL_CALLS]", "close": "</s>", "content": "json"},
}
FORMS: dict[str, Form] = {
    family: {"start_anchor": "assistant", "fields": {"tool_calls": calls | {"repeats": True}, "content": {}}}
    for family, calls in _CALLS.items()
}


def parse(text: str, form: Form) -> dict[str, list[Any]]:
    """Every value of each field, in order. The parser's own result keeps only the last piece of text."""
    parser, body = ResponseParser(form, prefix=""), ""
    fields: dict[str, list[Any]] = {"content": [], "tool_calls": []}
    for event in [*parser.feed(text), *parser.finalize()[1]]:
        if event["type"] == "region_chunk":
            body += event["text"]
        elif event["type"] == "region_close":
            if event["field"] == "tool_calls":
                _check_all_read(body, form["fields"]["tool_calls"])
            value, body = event["value"], ""
            fields.setdefault(event["field"], []).extend(value if isinstance(value, list) and value else [value])
    return fields


def _check_all_read(body: str, field: dict[str, Any]) -> None:
    options = field.get("content_args", {})
    if field["content"] == "json" and not options:
        strict_json(body)
    elif field["content"] == "xml-inline":
        tag = regex.compile(options["tag_pattern"], regex.DOTALL)
        arguments = list(tag.finditer(body))
        _without_repeats([(each["key"], each["value"]) for each in arguments])
        swallows_another = any(tag.search(body, each.start("value"), each.end()) for each in arguments)
        if swallows_another or tag.sub("", body).replace(",", "").strip():
            raise ValueError("the tags around its arguments do not match")


def strict_json(text: str) -> Any:
    """`json.loads` would keep only the last value of a repeated key, and take NaN."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, object_pairs_hook=_without_repeats, parse_constant=refuse)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return dict(pairs)
