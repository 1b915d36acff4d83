"""Rows from a file, a folder or a hub data set, one at a time and with their values as typed."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from opd_jax.data import text_files
from opd_jax.data.csv_files import read_csv
from opd_jax.data.folders import ROW_FORMATS, shards
from opd_jax.data.json_files import read_json, read_jsonl
from opd_jax.data.text_files import format_of
from opd_jax.errors import UserError
from opd_jax.files import is_remote, location
from opd_jax.hub import hub_error

_FORMATS = (*ROW_FORMATS, ".txt")
_ARROW_FORMATS = (".parquet", ".arrow")
_ABSENT = object()


class Row(NamedTuple):
    """A column's name may be in any letter case, and `a.b` is the field b of the column a."""

    values: dict[str, Any]
    where: str
    null_filled: bool = False  # Arrow gives each object every key that any has

    def __repr__(self) -> str:
        """Without `where`, so that a checksum does not change when a file moves."""
        return repr(self.values)

    def get(self, name: str) -> Any:
        value = _find(self.values, name)[1]
        return None if value is _ABSENT else value

    def has(self, name: str) -> bool:
        """Even if the cell is blank."""
        return _find(self.values, name)[1] is not _ABSENT

    def column(self, *names: str) -> str | None:
        """The first of `names` that this row has a value for, as the row spells it."""
        return next((_find(self.values, name)[0] for name in names if self.get(name) is not None), None)

    def require(self, *names: str, setting: str) -> Any:
        if column := self.column(*names):
            return self.get(column)
        raise self.lacks(names, setting)

    def lacks(self, names: Collection[str], setting: str) -> UserError:
        return UserError(
            f"{self.where} has no value in a column named {' or '.join(names)}. "
            f"Its columns are: {', '.join(self.values)}. {setting} names the column to use."
        )


def _find(values: Any, name: str) -> tuple[str, Any]:
    if not isinstance(values, dict):
        return name, _ABSENT
    if values.get(name) is not None:
        return name, values[name]
    if keys := [key for key in values if key.strip().lower() == name.lower()]:
        key = max(keys, key=lambda key: values[key] is not None)
        return key, values[key]
    outer, _, inner = name.partition(".")
    return name, _find(_find(values, outer)[1], inner)[1] if inner else _ABSENT


def read_rows(name: str, headings: Collection[str], subset: str = "", split: str = "") -> Iterator[Row]:
    """Blank rows are passed over. `headings` are column names by which to know a CSV file's header."""
    headings = {heading.lower() for heading in headings}
    if _is_on_hub(name):
        numbered = enumerate(_hub(name, subset, split), 1)
        rows = (Row(values, f"{name}, row {number}", null_filled=True) for number, values in numbered)
    else:
        rows = (row for file in _files(name, subset, split) for row in _file_rows(file, headings))
    empty = True
    for row in rows:
        if any(value is not None for value in row.values.values()):
            empty = False
            yield row
    if empty:
        raise UserError(f"{name} has no rows.")


def is_published(name: str) -> bool:
    """A hub data set or a folder like one, as opposed to a file that its user can mend."""
    return _is_on_hub(name) or location(name).is_dir()


def version_of_rows(name: str, subset: str, split: str) -> list[Any]:
    """Changes whenever the rows may have, and is found without reading them."""
    if not _is_on_hub(name):
        return [version_of_file(file) for file in _files(name, subset, split)]
    loaded = _hub(name, subset, split)
    return [loaded._fingerprint, *(version_of_file(Path(file["filename"])) for file in loaded.cache_files)]


def version_of_file(file: Any) -> list[Any]:
    if is_remote(file):
        return [str(file), file.fs.ukey(file.path)]
    status = file.stat()  # `cp -p` keeps the time of modification, but not that of change
    return [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _is_on_hub(name: str) -> bool:
    path = location(name)
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and format_of(path) not in _FORMATS and not path.exists()


def _files(name: str, subset: str, split: str) -> list[Path]:
    path = location(name)
    if path.is_dir():
        return shards(path, subset, split)
    if not path.exists():
        raise UserError(f"There is no file {name}.")
    if format_of(path) not in _FORMATS or not path.is_file():
        raise UserError(f"Cannot read rows from {name}. Give a file that ends in {', '.join(_FORMATS)}.")
    if subset or split:
        raise UserError(f"{name} is a local file, which has no subset or split.")
    return [path]


def _file_rows(file: Path, headings: Collection[str]) -> Iterator[Row]:
    for place, record in _records(file, headings):
        values = {"prompt": record or None} if isinstance(record, str) else record
        if not isinstance(values, Mapping):
            raise UserError(f'{file}, {place}: a row should be an object, such as {{"prompt": "..."}}.')
        yield Row(dict(values), f"{file}, {place}", null_filled=format_of(file) in _ARROW_FORMATS)


def _records(file: Path, headings: Collection[str]) -> Iterator[tuple[str, Any]]:
    match format_of(file):
        case ".jsonl" | ".ndjson":
            return read_jsonl(file)
        case ".json":
            return read_json(file, headings)
        case ".csv" | ".tsv":
            return read_csv(file, headings)
        case ".txt":
            return ((f"line {number}", line.strip()) for number, line in enumerate(text_files.lines(file), 1))
        case _:
            return ((f"row {number}", record) for number, record in enumerate(_arrow_records(file), 1))


def _arrow_records(path: Path) -> Iterator[dict[str, Any]]:
    is_parquet = format_of(path) == ".parquet"
    try:
        with path.open("rb") as file:
            if is_parquet:  # with a buffer, a row group is not read whole
                parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                batches = parquet.iter_batches(batch_size=64, use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(file)
            for batch in batches:
                for start in range(0, len(batch), 64):
                    yield from batch.slice(start, 64).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        kind = "a Parquet file" if is_parquet else "an Arrow stream"
        raise UserError(f"{path} is not {kind} that can be read: {error}") from error


def _hub(name: str, subset: str, split: str) -> Any:
    import datasets  # slow to import, and only needed here

    try:
        loaded = datasets.load_dataset(name, subset or None, split=split or None)
    except Exception as error:  # datasets, the hub client and the network each have errors of their own
        problem = f"{name} is not a local file, and loading it from the hub failed"
        raise hub_error(f"{problem}. Check the name, subset and split. {error}", error) from None
    if split:
        return loaded
    if "train" not in loaded and len(loaded) > 1:
        raise UserError(f"{name} has the splits {', '.join(loaded)}. Choose one with the split setting.")
    return loaded["train" if "train" in loaded else next(iter(loaded))]
