"""Raw documents for mid-training, cut into windows. No document is tokenised whole."""

import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import regex

from opd_jax.config import Source
from opd_jax.console import say
from opd_jax.data.batch import Episode, Ids
from opd_jax.data.cache import Summary, Writer
from opd_jax.data.cells import text_of
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import COMPLETION_COLUMNS, PROMPT_COLUMNS, source_rows
from opd_jax.data.folders import DOCUMENT_FORMATS, document_files, files_in
from opd_jax.data.text_files import BLOCK_CHARACTERS, blocks, format_of
from opd_jax.errors import UserError
from opd_jax.files import location

Document = Callable[[], Iterable[str]]  # gives its text in blocks, as often as it is called
_LAST_WORD_END = regex.compile(r"(?r)(?<=[\p{L}\p{N}])[ \n\uff0c\u3002]")  # no token spans it
_CHARACTERS_AT_ONCE = 1 << 19


def holds_documents(source: Source) -> bool:
    """A folder of text files, one such file, or rows with a `text` column and no prompt."""
    if source.text_column or text_files_of(source):
        return True
    first = next(source_rows(source))
    if source.column or not first.has("text") or first.column(*PROMPT_COLUMNS):
        return False
    reply = first.column(*COMPLETION_COLUMNS)
    if reply and str(first.get(reply)).strip() not in str(first.get("text")):
        raise UserError(
            f"{first.where} has both text and {reply}. If text is the prompt, set data.column=text; "
            "if it is a document, set data.text_column=text."
        )
    return True


def text_files_of(source: Source) -> list[Path]:
    path = location(source.path)
    if path.is_dir():
        return document_files(path)
    return [path] if path.is_file() and format_of(path) in DOCUMENT_FORMATS else []


def count_skipped(folder: Path, documents: list[Path]) -> dict[str, int]:
    if not documents or not folder.is_dir():
        return {}
    skipped = [str(file.relative_to(folder)) for file in sorted(set(files_in(folder)) - set(documents))]
    if skipped:
        listed = ", ".join(skipped[:50]) + (", ..." if len(skipped) > 50 else "")
        say(f"Skipped the files in {folder} that are hidden or not {' or '.join(DOCUMENT_FORMATS)}: {listed}")
    return {"files skipped": len(skipped)}


def _documents(source: Source, files: list[Path]) -> Iterator[Document]:
    if files:
        yield from (functools.partial(blocks, file) for file in files[: source.max_rows or None])
        return
    column = source.text_column or "text"
    for row in source_rows(source):
        value = row.get(column)
        if value is None and (not row.has(column) or row.column(*PROMPT_COLUMNS)):
            raise row.lacks([column], "data.text_column")
        yield functools.partial(_blocks_of, "" if value is None else text_of(value, row, column))


def _blocks_of(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK_CHARACTERS] for start in range(0, len(text), BLOCK_CHARACTERS))


def write_windows(source: Source, files: list[Path], chat: Chat, size: int, writer: Writer) -> Summary:
    counts = Counter({"documents": 0, "empty documents dropped": 0, "windows": 0})
    crc = tokens = longest = 0

    def pieces() -> Iterator[tuple[int, str, str]]:
        nonlocal crc
        for number, document in enumerate(_documents(source, files)):
            if not any(block.strip() for block in document()):
                counts["empty documents dropped"] += 1
                continue
            counts["documents"] += 1
            for text in _repr_in_blocks(document):
                crc = zlib.crc32(text.encode(), crc)
            yield from ((number, before, piece) for before, piece in _pieces(document()))

    for _, encoded in itertools.groupby(_encoded(pieces(), chat), lambda pair: pair[0]):
        for window in _windows((ids for _, ids in encoded), chat, size):
            writer.add(
                np.concatenate([[len(window.prompt)], window.prompt, window.completion], dtype=np.int32).tobytes()
            )
            counts["windows"] += 1
            tokens += len(window.completion)
            longest = max(longest, window.columns)
    if not tokens:
        raise UserError(f"{source.path} holds no text. Documents are {' or '.join(DOCUMENT_FORMATS)} files.")
    return {"checksum": f"{crc:08x}", "counts": dict(counts), "tokens": tokens, "longest": longest}


def read_window(record: bytes) -> Episode:
    ids = np.frombuffer(record, np.int32)
    prompt, completion = np.split(ids[1:], ids[:1])
    return Episode(prompt, completion, finished=True)


def _repr_in_blocks(document: Document) -> Iterator[str]:
    """The `repr` of the whole text, which is what `fingerprints.checksum` sums."""
    found = {quote for block in document() for quote in "'\"" if quote in block}
    quote, other = ('"', "'") if found == {"'"} else ("'", '"')
    yield quote
    yield from (repr(block + other)[1:-2] for block in document())  # `other` makes repr choose `quote`
    yield quote


def _pieces(text_blocks: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Pieces that end where a word does, each after the character that precedes it."""
    before = text = ""
    for block in text_blocks:
        if len(text) >= BLOCK_CHARACTERS:
            word_end = _LAST_WORD_END.search(text)
            end = word_end.start() if word_end else len(text)
            yield before, text[:end]
            before, text = text[end - 1] if word_end else "", text[end:]
        text += block
    yield before, text


def _encoded(pieces: Iterator[tuple[int, str, str]], chat: Chat) -> Iterator[tuple[int, Ids]]:
    """A piece is read after the character before it, since some tokenizers add a space at the start of a text."""
    while True:
        batch, characters = [], 0
        for number, before, piece in pieces:
            batch.append((number, before, chat.guard(before + piece)))
            characters += len(piece)
            if characters >= _CHARACTERS_AT_ONCE:
                break
        if not batch:
            return
        for (number, before, _), ids in zip(batch, chat.encode_all([text for *_, text in batch]), strict=True):
            yield number, ids[len(chat.encode(before)) :] if before else ids


def _windows(pieces: Iterable[Ids], chat: Chat, size: int) -> Iterator[Episode]:
    """Of one document, with each token a target once. Each starts with BOS, then the last token of the one before."""
    end = chat.stop_ids[0] if chat.tokenizer.eos_token_id is None else chat.tokenizer.eos_token_id
    bos = np.array([chat.tokenizer.bos_token_id] if chat.starts_with_bos else [], np.int32)
    prompt, ids = bos, bos[:0]
    for piece in itertools.chain(pieces, [np.array([end], np.int32)]):
        ids = np.concatenate([ids, piece])
        if not len(prompt):  # without BOS, nothing predicts the first token
            prompt, ids = ids[:1], ids[1:]
        while len(ids) >= (targets := max(1, size + 1 - len(prompt))):
            yield Episode(prompt, ids[:targets], finished=True)
            prompt, ids = np.append(bos, ids[targets - 1]), ids[targets:]
    if len(ids):
        yield Episode(prompt, ids, finished=True)
