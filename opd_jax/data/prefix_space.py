"""SentencePiece puts a space before a text. A text that continues another must be read without it."""

import copy
from typing import Any

Description = dict[str, Any]  # tokenizer.json, or a part of it


def without_prefix_space(description: Description) -> Description:
    description = description | {part: copy.deepcopy(description[part]) for part in ("normalizer", "pre_tokenizer")}
    steps = [*steps_of(description["normalizer"]), *steps_of(description["pre_tokenizer"])]
    if any(
        step["type"] == "WhitespaceSplit" for step in steps
    ):  # there, the space put before each word is its only one
        return description
    for step in steps:
        if step["type"] == "Metaspace":
            step["prepend_scheme"] = "never"
        elif step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
    kept = [step for step in steps_of(description["normalizer"]) if step["type"] != "Prepend"]
    return description | {"normalizer": {"type": "Sequence", "normalizers": kept}}


def steps_of(part: Description | None) -> list[Description]:
    """Of a normaliser, pre-tokenizer or decoder."""
    if not part or part["type"] != "Sequence":
        return [part] if part else []
    (inner,) = (value for key, value in part.items() if key != "type")
    return [step for each in inner for step in steps_of(each)]
