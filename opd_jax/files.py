"""Local and gs:// paths, and writing to them without losing anything."""

import errno
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, cast

from upath import UPath

from opd_jax.errors import UserError


def location(name: str | Path) -> Path:
    """A path on this machine or in Cloud Storage."""
    if not is_remote(name):
        return Path(name).expanduser()
    if not str(name).startswith("gs://"):
        raise UserError(f"{name}: only local and gs:// paths are supported.")
    return cast(Path, UPath(str(name), use_listings_cache=False))  # other hosts write there too


def is_remote(path: str | Path) -> bool:
    """An object store cannot append, lock or rename, but an object appears whole or not at all."""
    return "://" in str(path)


def make_folder(path: Path) -> None:
    if not is_remote(path):  # where it would mean making a bucket
        path.mkdir(parents=True, exist_ok=True)


def remove_folder(path: Path) -> None:
    if is_remote(path):
        cast(UPath, path).fs.rm(cast(UPath, path).path, recursive=True)
    else:
        shutil.rmtree(path)


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 1 << 24)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The error of a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.filename = str(path)
        raise


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A local file that takes the place of `path` if all goes well."""
    if is_remote(path):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, path.name)
            copy_file(Path(folder, path.name), path)
        return
    make_folder(path.parent)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # two writers at once must not share it
    try:
        with writing(path):
            yield partial
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def append(path: Path, text: str, keep: int | None = None) -> None:
    """Adds `text` durably, after the first `keep` bytes if given."""
    if is_remote(path):
        with staged(path) as local:
            if path.exists():
                copy_file(path, local)
            append(local, text, keep)
        return
    with writing(path), path.open("ab") as file:
        if keep is not None:
            file.truncate(keep)
        file.write(text.encode(errors="backslashreplace"))
        file.flush()
        os.fsync(file.fileno())


def output_file(name: str | Path, overwrite: bool, inputs: Iterable[str | Path] = ()) -> Path:
    """Checks, before the work is done, that its result can be written without replacing any of its `inputs`."""
    path = location(name)
    for given in inputs:
        if path.exists() and _is_part_of(path, location(given)):
            raise UserError(f"{path} is the input {given}, or a part of it. Choose another name for the output.")
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Choose another name, or pass --overwrite.")
    make_folder(path.parent)
    return path


def _is_part_of(file: Path, given: Path) -> bool:
    if is_remote(file) or is_remote(given):
        return f"{file}/".startswith(f"{str(given).rstrip('/')}/")
    return given.exists() and any(given.samefile(each) for each in (file, *file.resolve().parents))


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A text file that takes the place of `path` only once it is complete."""
    with staged(path) as local, local.open("w", encoding="utf-8", errors="backslashreplace") as file:
        yield file


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opd_jax")


def json_line(value: Any) -> str:
    return _as_json(value) + "\n"


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(_as_json(value, indent=2) + "\n")


def _as_json(value: Any, indent: int | None = None) -> str:
    """Of the values that JSON lacks, NaN and infinity are written as null, and the likes of dates as text."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=str)
    if "NaN" not in text and "Infinity" not in text:
        return text
    return json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False, indent=indent)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value


def model_files(model: str | Path) -> list[Path]:
    """What makes a folder a model or a run. Results may go beside these, but not in their place."""
    folder = location(model) if location(model).exists() else location(str(model).rpartition("@")[0] or model)
    patterns = ["*config.json", "token*.json", "*tokens*.json", "vocab.json", "merges.txt", "*.jinja", "*.safetensors*"]
    patterns += ["tokenizer.model", "metrics.jsonl", "checkpoints"]
    return [file for file in folder.iterdir() if any(map(file.match, patterns))] if folder.is_dir() else []
