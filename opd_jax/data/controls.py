"""Keeps text that spells a control token, such as <|im_end|>, from becoming that token.

A `Guard` puts a mark inside the spelling, where it survives a chat template. A tokenizer looks for its added tokens
before it normalises, so one that deletes the mark while normalising reads the spelling as ordinary text.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

MARK = "\ufdd0\ufdef"  # noncharacters, which Unicode reserves for a program's own use
_BARRED = re.compile("<[|\uff5c].*[|\uff5c]>")  # DeepSeek does not flag its role tokens as special


def control_tokens(tokenizer: Any) -> set[str]:
    """Tags that a model writes and reads as text, such as Qwen's <think>, are not among them."""
    added = tokenizer.added_tokens_decoder.values()
    return {token.content for token in added if token.special or _BARRED.fullmatch(token.content)}


class Guard:
    def __init__(self, tokens: Iterable[str]):
        self.spellings = re.compile("|".join(map(re.escape, sorted(tokens))) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """Marks text, and the text inside lists and objects."""
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, str):
            return self.spellings.sub(lambda match: match[0][0] + MARK + match[0][1:], value)
        return value


def reader_of_marks(tokenizer: Any, controls: set[str]) -> Tokenizer:
    """A copy of the tokenizer for marked text."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    steps = [{"type": "Replace", "pattern": {"String": MARK}, "content": ""}, description["normalizer"]]
    description["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
    for token in description["added_tokens"]:
        if token["content"] in controls:
            token["normalized"] = False
    return Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))
