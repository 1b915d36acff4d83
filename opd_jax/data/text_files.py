"""UTF-8 text from a file, gzipped or not, a bounded piece at a time."""

import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from opd_jax.errors import UserError

MAX_LINE_CHARACTERS = 1 << 26
BLOCK_CHARACTERS = 1 << 16


def format_of(path: Path) -> str:
    """The suffix, in lower case and without any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path) -> str:
    return "".join(blocks(path))


def blocks(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        while block := file.read(BLOCK_CHARACTERS):
            yield _checked(block)


def lines(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        for number in itertools.count(1):
            line = file.readline(MAX_LINE_CHARACTERS)
            if not line:
                return
            if len(line) >= MAX_LINE_CHARACTERS:
                limit = f"{MAX_LINE_CHARACTERS:,} characters"
                raise UserError(f"{path}, line {number} is longer than the limit of {limit}.")
            yield _checked(line)


def _checked(text: str) -> str:
    if "\0" in text:  # UTF-16 can pass for UTF-8
        raise UnicodeError
    return text


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    with path.open("rb") as file:
        unzipped = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
        try:
            yield io.TextIOWrapper(unzipped, encoding="utf-8-sig")
        except UnicodeError as error:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is not a whole gzip file: {error}") from error
