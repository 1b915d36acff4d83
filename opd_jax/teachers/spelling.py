"""From token ids to bytes, and from any bytes to token ids."""

import bisect
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Int
from tokenizers import Tokenizer

from opd_jax.data.controls import control_tokens
from opd_jax.data.prefix_space import steps_of, without_prefix_space
from opd_jax.errors import UserError

ELSEWHERE = -1  # the start of a token whose bytes the text does not have
_SPACE_MARK = "\u2581"
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_INVALID_BYTE = re.compile("([\udc80-\udcff])")  # as Python's surrogateescape writes one


class Spelling:
    """Tokens are never decoded one by one: that loses a leading space, and any part of a character."""

    def __init__(self, tokenizer: Any, size: int):
        """`size` leaves out tokens for which the model has no row."""
        self._description = description = json.loads(tokenizer.backend_tokenizer.to_str())
        steps = [step for part in ("normalizer", "pre_tokenizer", "decoder") for step in steps_of(description[part])]
        self._kinds = {step["type"] for step in steps}
        self._added = tokenizer.get_added_vocab()
        if "ByteLevel" not in self._kinds and _SPACE_MARK not in json.dumps(steps, ensure_ascii=False):
            raise UserError("Only byte-level and SentencePiece tokenizers can be aligned with another.")

        self.table = [b""] * size
        self.ids: dict[bytes, int] = {}
        # <0x41> and A have the same bytes. The tokenizer writes the second, so that comes last.
        for token, index in sorted(tokenizer.get_vocab().items(), key=lambda item: (not self._is_byte(item[0]), item)):
            if index < size:
                self.table[index] = self._spell(token)
                self.ids[self.table[index]] = index
        self._controls = control_tokens(tokenizer) - {"<think>", "</think>"}
        self.control_ids = {self._added[token] for token in self._controls if self._added[token] < size}
        self._alphabetical = sorted(range(size), key=self.table.__getitem__)

    @property
    def ranks(self) -> Int[np.ndarray, " size"]:
        """Each token's place when they are sorted by their bytes."""
        return np.argsort(self._alphabetical)

    def beginning_with(self, prefix: bytes) -> tuple[int, int]:
        """The range of `ranks` that holds the tokens with this prefix."""

        def start_of(token: int) -> bytes:
            return self.table[token][: len(prefix)]

        tokens = self._alphabetical
        return bisect.bisect_left(tokens, prefix, key=start_of), bisect.bisect_right(tokens, prefix, key=start_of)

    def first_tokens(self, texts: list[bytes]) -> list[int | None]:
        """Of each text, when it is read alone."""
        whole = [_INVALID_BYTE.split(text.decode(errors="surrogateescape"))[0] for text in texts]
        encodings = self._reader.encode_batch_fast(whole, add_special_tokens=False)
        return [
            next((token for token in encoding.ids if token < len(self.table)), self.ids.get(text[:1]))
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def _is_byte(self, token: str) -> bool:
        return "ByteFallback" in self._kinds and bool(_BYTE_PIECE.fullmatch(token))

    def _spell(self, token: str) -> bytes:
        if self._is_byte(token):
            return bytes.fromhex(token[3:5])
        if "ByteLevel" not in self._kinds:
            return token.replace(_SPACE_MARK, " ").encode()
        if token in self._added or not _letters().keys() >= set(token):
            return token.encode()
        return bytes(_letters()[letter] for letter in token)

    def read(self, data: bytes, start: int = 0) -> Iterator[tuple[int, int]]:
        """The tokens that continue a text at byte `start`, each with its own start. No control token is among them."""
        for piece in _INVALID_BYTE.split(data.decode(errors="surrogateescape")):
            raw = piece.encode(errors="surrogateescape")
            if not _INVALID_BYTE.fullmatch(piece):
                yield from ((token, at if at == ELSEWHERE else start + at) for token, at in self._read_text(piece))
            elif raw in self.ids:
                yield self.ids[raw], start
            else:
                yield from ((token, ELSEWHERE) for token, _ in self._read_text("\ufffd"))
            start += len(raw)

    def _read_text(self, text: str) -> Iterator[tuple[int, int]]:
        """Follows the bytes. Where a normaliser has changed them, the tokenizer's offsets say where to go on."""
        data, encoding = text.encode(), self._reader.encode_batch([text], add_special_tokens=False)[0]
        byte_of = [index for index, byte in enumerate(data) if byte & 0xC0 != 0x80] + [len(data)]
        end = 0
        for token, (character, _) in zip(encoding.ids, encoding.offsets, strict=True):
            if token >= len(self.table):
                continue
            spelt, start = self.table[token], max(end, byte_of[character])
            if start > end and spelt.startswith(b" ") and data.startswith(spelt, start - 1):
                start -= 1  # some tokenizers leave a word's space out of its offsets
            if data.startswith(spelt, start):
                yield token, start
                end = start + len(spelt)
            else:
                yield token, ELSEWHERE

    @functools.cached_property
    def _reader(self) -> Tokenizer:
        """A copy that reads control tokens as text, and puts no space before a text."""
        description = self._description | {"post_processor": None, "truncation": None, "padding": None}
        for token in description["added_tokens"]:
            token["special"] = token["content"] in self._controls
        reader = Tokenizer.from_str(json.dumps(without_prefix_space(description)))
        reader.encode_special_tokens = True
        return reader


@functools.cache
def _letters() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as its Latin-1 letter, and the others as the letters from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + number): byte for number, byte in enumerate(others)}
