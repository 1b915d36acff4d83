"""The records of CSV and TSV files, with where each is."""

import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from opd_jax.data import text_files
from opd_jax.errors import UserError

_TITLE_LINES = 20


def read_csv(path: Path, headings: Collection[str]) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(text_files.MAX_LINE_CHARACTERS)
    skipped, delimiter = _find_header(path, headings)
    lines, same_lines = itertools.tee(itertools.islice(text_files.lines(path), skipped, None))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    read = 0
    try:
        for cells in reader:
            line = skipped + read + 1
            spanned = list(itertools.islice(same_lines, reader.line_num - read))
            read = reader.line_num
            if not header:
                header = _names(cells, path)
                continue
            if delimiter == "\t" and _are_whole_rows(spanned, len(header)):
                raise UserError(
                    f"{path}, line {line} opens a quote that joins {len(spanned)} lines, which look like rows. "
                    'Write a quote that is text as "" inside a quoted cell, or save the file as JSONL.'
                )
            if _width(cells) > len(header):
                raise UserError(
                    f"{path}, line {line} has more cells than the header. Put quotes around text with {delimiter!r}."
                )
            pairs = itertools.zip_longest(header, cells, fillvalue="")
            yield f"line {line}", {name: cell if cell.strip() else None for name, cell in pairs if name}
    except csv.Error as error:
        raise UserError(f"{path}, line {skipped + read + 1} is not valid CSV ({error}). Check its quotes.") from error


def _names(cells: list[str], path: Path) -> list[str]:
    names = [cell.strip() for cell in cells]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path} has two columns named {repeated[0]}. Rename one.")
    return names


def _are_whole_rows(lines: list[str], columns: int) -> bool:
    """Many programs write TSV without quoting, so a quote at the start of a cell may be mere text."""
    return len(lines) > 1 and all(line.count("\t") >= columns - 1 for line in (lines[0], lines[-1]))


def _width(cells: list[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _find_header(path: Path, headings: Collection[str]) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter."""
    delimiters = "\t,;|" if text_files.format_of(path) == ".tsv" else ",;\t|"
    lines = list(itertools.islice(text_files.lines(path), _TITLE_LINES))
    first = next((index for index, line in enumerate(lines) if line.strip()), 0)
    candidates = []
    for delimiter in delimiters:
        table = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
        if (index := _header_index(table, headings)) is not None:
            candidates.append((_width(table[index]) > 1, index, delimiter))
    if not candidates:
        return first, max(delimiters, key="".join(lines[first : first + 1]).count)
    _, index, delimiter = max(candidates, key=lambda candidate: candidate[0])
    return index, delimiter


def _header_index(table: list[list[str]], headings: Collection[str]) -> int | None:
    """The first line with a known heading, if all above it are titles: lines with fewer cells."""
    widths = [_width(cells) for cells in table]
    known = [{cell.strip().lower() for cell in cells}.intersection(headings) for cells in table]
    index = next((index for index, names in enumerate(known) if names), None)
    if index is None:
        return None
    below = [later for later in range(index + 1, len(table)) if widths[later]]
    if widths[index] == 1 and len(below) > 1:  # the title may itself be a heading, such as "Prompt"
        header, row = below[:2]
        if known[index] <= known[header] and min(widths[header], len(table[row])) > 1:
            index = header
    titles = [width for width in widths[:index] if width]
    if widths[index] > 1:
        return index if all(width < widths[index] for width in titles) else None
    set_apart = index < 2 or not widths[index - 1]  # in a single column, nothing else tells a title from a row
    return index if set_apart and all(width == 1 for width in titles) else None
