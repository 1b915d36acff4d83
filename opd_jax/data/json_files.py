"""The records of JSONL and JSON files, with where each is. Neither is read whole."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from opd_jax.data import text_files
from opd_jax.errors import UserError

_HINT = "It should be one list of rows; with one row on each line, name the file .jsonl."
_TOO_MUCH = "is nested too deeply or holds too long a number."
_NOT_SPACE = re.compile(r"\S")


def read_jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text_files.lines(path), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.rstrip())
        except json.JSONDecodeError as error:
            cause = f"{error.msg}, column {error.colno}"
            raise UserError(
                f"{path}, line {number} is not valid JSON ({cause}). Each line should be one whole row."
            ) from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {number} {_TOO_MUCH}") from error
        yield f"line {number}", record


def read_json(path: Path, headings: Collection[str]) -> Iterator[tuple[str, Any]]:
    """A list of rows, or an object that holds the one list of rows."""
    stream = _Stream(path)
    records: Iterator[Any]
    if stream.peek() == "{":
        wanted = _key_of_rows(path, headings)
        records = (item for key in stream.members() for item in stream.items() if key == wanted)
    elif stream.peek() == "[":
        records = stream.items()
    elif stream.peek():
        raise UserError(f"{path} does not hold a list. {_HINT}")
    else:
        return
    for number, record in enumerate(records, 1):
        yield f"row {number}", record
    stream.expect("")


def _key_of_rows(path: Path, headings: Collection[str]) -> str:
    stream, keys, lists = _Stream(path), [], {}
    for key in stream.members():
        is_list = stream.peek() == "["
        kinds = {type(item) for item in stream.items()}
        keys.append(key)
        if is_list and kinds:
            lists[key] = kinds
    stream.expect("")
    found = [key for key, kinds in lists.items() if dict in kinds] or list(lists)
    if len(found) != 1:
        raise UserError(f"{path} does not hold exactly one list of rows. Its keys are: {', '.join(keys):.200}. {_HINT}")
    for key in keys:
        if key != found[0] and key.lower() in headings:
            raise UserError(f"{path} has {key} beside its rows, {found[0]}. Put it in each row, or remove it.")
    return found[0]


class _Stream:
    """Walks a file's outermost lists and objects, and leaves each value in them to `json`."""

    def __init__(self, path: Path):
        self.path, self.blocks = path, text_files.blocks(path)
        self.text, self.at, self.lines_passed = "", 0, 0

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while not (match := _NOT_SPACE.search(self.text, self.at)):
            self.at = len(self.text)
            if not self._read_more():
                return ""
        self.at = match.start()
        return match[0]

    def expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._invalid(f"Expecting {mark or 'the end of the file'}", self.at)
        self.at += 1

    def members(self) -> Iterator[str]:
        """An object's keys. After each, the caller reads its `items`."""
        for _ in self._entries("{", "}"):
            key = self._value()
            self.expect(":")
            yield str(key)

    def items(self) -> Iterator[Any]:
        """A list's items, or else the one value."""
        if self.peek() == "[":
            yield from (self._value() for _ in self._entries("[", "]"))
        else:
            yield self._value()

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self.expect(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self.at += 1
                yield
        self.expect(closing)

    def _value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                if self._read_more():
                    continue
                raise self._invalid(error.msg, error.pos) from error
            except (ValueError, RecursionError) as error:
                raise UserError(f"{self.path}, line {self._line(self.at)} {_TOO_MUCH}") from error
            if end + len("e+") < len(self.text) or not self._read_more():  # a number may go on in the next block
                self.at = end
                return value

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long value is not parsed many times."""
        unread = self.text[self.at :]
        if len(unread) >= text_files.MAX_LINE_CHARACTERS:
            return False
        more = "".join(next(self.blocks, "") for _ in range(1 + len(unread) // text_files.BLOCK_CHARACTERS))
        if more:
            self.lines_passed += self.text.count("\n", 0, self.at)
            self.text, self.at = unread + more, 0
        return bool(more)

    def _line(self, position: int) -> int:
        return self.lines_passed + self.text.count("\n", 0, position) + 1

    def _invalid(self, cause: str, position: int) -> UserError:
        if len(self.text) - self.at >= text_files.MAX_LINE_CHARACTERS:
            cause += f", or a row has over {text_files.MAX_LINE_CHARACTERS:,} characters"
        return UserError(f"{self.path}, line {self._line(position)} is not valid JSON ({cause}). {_HINT}")
