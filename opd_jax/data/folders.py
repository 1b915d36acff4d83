"""Which files of a folder are its data: the shards of a data set's split, or documents."""

import re
from collections import defaultdict
from pathlib import Path

from opd_jax.data.text_files import format_of
from opd_jax.errors import UserError

ROW_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
DOCUMENT_FORMATS = (".txt", ".md")
_ABOUT = re.compile(r"(readme|licen[cs]e|notice|changelog|citation|requirements)([._-].*)?", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow")  # written by `datasets`
_SHARD = re.compile(r"(?!data-)(\w+)-\d{5}-of-\d{5}\b.*")
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


def files_in(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.rglob("*")) if file.is_file() or file.is_symlink()]


def _visible(folder: Path, formats: tuple[str, ...] | None = None) -> list[Path]:
    files = [file for file in files_in(folder) if formats is None or format_of(file) in formats]
    return [file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts)]


def _row_files(folder: Path) -> list[Path]:
    return [file for file in _visible(folder, ROW_FORMATS) if not _BOOKKEEPING.fullmatch(file.name)]


def document_files(folder: Path) -> list[Path]:
    """None in a data set's folder, whose README is about the data and no part of it."""
    documents = [file for file in _visible(folder, DOCUMENT_FORMATS) if file.is_file()]
    only_about = all(_ABOUT.fullmatch(file.name) for file in documents)
    if only_about and len(documents) < len(_visible(folder)):
        return []
    if any(_place(file, folder)[1].startswith("train") for file in _row_files(folder)):
        return []
    return documents


def shards(folder: Path, subset: str, split: str) -> list[Path]:
    """The files of one split of one subset, in order."""
    subsets: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in _row_files(folder):
        its_subset, its_split = _place(file, folder)
        subsets[its_subset][its_split].append(file)
    if not subsets:
        others = ", ".join(file.name for file in _visible(folder)[:5]) or "nothing"
        raise UserError(f"{folder} holds no rows: no file ends in {', '.join(ROW_FORMATS)}. It holds {others}.")

    unsplit = [file for splits in subsets.values() for file in splits.pop("", [])]
    named = {name: splits for name, splits in subsets.items() if splits}
    if not named:
        if split:
            raise UserError(f"{folder} has no split {split}: its files are not named after splits.")
        files = shards(folder / subset, "", "") if subset else unsplit
    else:
        splits = named[_choose("subset", subset, "default", list(named), folder)]
        files = splits[_choose("split", split, "train", list(splits), folder)]
        strays = [file for file in unsplit if format_of(file) == format_of(files[0])]
        if strays and not split:
            raise UserError(f"{strays[0]} belongs to no split. Name it after one, or set split to leave it out.")
    formats = sorted({format_of(file) for file in files})
    if len(formats) > 1:
        raise UserError(f"{folder} holds both {' and '.join(formats)} files, which may be copies. Name one file.")
    return files


def _choose(setting: str, given: str, default: str, names: list[str], folder: Path) -> str:
    chosen = given or (names[0] if len(names) == 1 else default)
    if chosen not in names:
        raise UserError(f"{folder} has the {setting}s {', '.join(names)}. Choose one with the {setting} setting.")
    return chosen


def _place(file: Path, folder: Path) -> tuple[str, str]:
    """Subset and split, from names such as main/train-00000-of-00002.parquet, train/0.jsonl or gsm_test.csv."""
    parts = file.relative_to(folder).parts
    for depth, part in enumerate(parts):
        is_saved_split = depth < len(parts) - 1 and folder.joinpath(*parts[:depth], "dataset_dict.json").exists()
        match = _SHARD.fullmatch(part) or _SPLIT.search(part.lower())
        if is_saved_split or match:
            subset = "/".join(name for name in parts[:depth] if name != "data") or "default"
            return subset, match[1] if match and not is_saved_split else part
    return "", ""
