"""`opd sample`: a model's completions, as rows that `opd train` and `opd score` read."""

import functools
import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax

from opd_jax.checkpoints.compatibility import common_chat
from opd_jax.checkpoints.lock import locked_output
from opd_jax.checkpoints.usage import as_trained, check_environment
from opd_jax.config import ChatFormat, Inference, Source
from opd_jax.console import say
from opd_jax.data.batch import Episode
from opd_jax.data.conversations import (
    PROMPT_COLUMNS,
    TOOL_COLUMNS,
    Conversation,
    source_rows,
    to_conversation,
    without_blanks,
)
from opd_jax.data.hidden import hidden_columns
from opd_jax.data.messages import as_columns
from opd_jax.data.rows import Row
from opd_jax.data.transcripts import TOKENS_COLUMN, tokens_column
from opd_jax.errors import UserError
from opd_jax.files import append, json_line, location, output_file
from opd_jax.fingerprints import checksum
from opd_jax.models.flops import Work, flops
from opd_jax.parallel import hosts
from opd_jax.rollouts.generate import Generator, loader_for, messages_of, resolve_for_inference

Data = str | Path | Sequence[str | dict[str, Any]]


def given_rows(data: Data, options: Inference) -> Iterator[Row]:
    """From a file or hub data set, or a list of prompts or rows."""
    if isinstance(data, str | Path):
        return source_rows(options.part(Source, path=data))
    if not data:
        raise UserError("The list of prompts is empty.")
    items = enumerate(data[: options.max_rows or None], 1)
    return (Row({"prompt": item} if isinstance(item, str) else item, f"prompt {number}") for number, item in items)


def sample(model: str | Path, data: Data, **options: Any) -> list[dict[str, Any]]:
    """One row per completion. `options` are the fields of `config.Inference`."""
    return [row for rows in Completions(model, data, Inference.read(options)).rows() for row in rows]


def sample_to_file(model: str | Path, data: Data, out: str | Path, overwrite: bool = False, **options: Any) -> Path:
    """Writes the rows of `sample` as JSONL, in bounded memory. The same call again carries on after an interruption."""
    path = output_file(out, overwrite=True)
    if isinstance(data, str | Path) and location(data).resolve() == path.resolve():
        raise UserError(f"{path} is the input. Choose another --out.")
    with ExitStack() as stack:
        hosts.on_leader(lambda: stack.enter_context(locked_output(path)))
        _write_missing(Completions(model, data, Inference.read(options)), path, overwrite)
    return path


def _write_missing(completions: "Completions", path: Path, overwrite: bool) -> None:
    done, size = hosts.on_leader(lambda: completions.written_to(path) if path.exists() and not overwrite else (0, 0))
    if done:
        say(f"{path} already has {done} of the {completions.generator.count} rows.")
    if done < completions.generator.count:
        writer = _Writer(path, size)
        for rows in completions.rows(done):
            hosts.on_leader(functools.partial(writer.add, rows))
        hosts.on_leader(writer.flush)


class _Writer:
    """Spends at most a tenth of the time writing, since adding to an object in a bucket rewrites all of it."""

    def __init__(self, path: Path, keep: int):
        self.path, self.due = path, 0.0
        self.keep: int | None = keep  # bytes of the existing file
        self.lines: list[str] = []

    def add(self, rows: list[dict[str, Any]]) -> None:
        self.lines += map(json_line, rows)
        if time.monotonic() >= self.due:
            self.flush()

    def flush(self) -> None:
        start = time.monotonic()
        if self.lines:
            append(self.path, "".join(self.lines), self.keep)
        self.lines, self.keep, self.due = [], None, start + 10 * (time.monotonic() - start)


class Completions:
    def __init__(self, model: str | Path, data: Data, options: Inference):
        self.stored = resolve_for_inference(model, options)
        clip, options = "max_new_tokens" not in options.model_fields_set, as_trained(options, self.stored.usage)
        check_environment(options, self.stored.usage)
        self.data, self.options = data, options
        self.hidden = hidden_columns(self.stored.usage.get("teachers_column", ""), options.environment)
        self.counts: Counter[str] = Counter()
        self.chat = common_chat(self.stored, [], options.part(ChatFormat))
        self.generator = Generator(self.conversations(), self.chat, options, self.stored.architecture.context, clip)
        for what, count in self.counts.items():
            say(f"{data}: {count} {what}.")
        settings = options.model_dump(include={"samples", "seed", "temperature", "top_p", "dtype", "yarn_factor"})
        settings |= {"cache_dtype": options.cache_dtype, "limit": self.generator.sampling.max_new_tokens}
        if self.generator.agent:
            settings["environment"] = self.generator.agent.identity
        self.sampler_id = checksum([self.stored.identity, self.chat.template, self.chat.tokens_fingerprint, settings])
        hosts.check_agreement({"the model with its settings": self.sampler_id, "the data": self._checksum()})

    def _checksum(self) -> str:
        return checksum(map(_input_id, self.conversations())) if jax.process_count() > 1 else ""

    def conversations(self) -> Iterator[Conversation]:
        rows = given_rows(self.data, self.options)
        read = functools.partial(to_conversation, reading=self.options, hidden=self.hidden)
        if not isinstance(self.data, str | Path):
            return map(read, rows)
        return (item for _, item in without_blanks(rows, read, str(self.data), self.counts))

    def rows(self, done: int = 0) -> Iterator[list[dict[str, Any]]]:
        model = loader_for([self.stored], self.options).frozen(self.stored)
        replaced = {*PROMPT_COLUMNS, *TOOL_COLUMNS, "completion", "response", TOKENS_COLUMN}

        def row(item: Conversation, episode: Episode) -> dict[str, Any]:
            messages = messages_of(item, episode, self.chat)
            row = {key: value for key, value in item.row.values.items() if key.lower() not in replaced}
            row |= as_columns(messages) | {"finished": episode.finished}
            if transcript := episode.transcript:
                row |= {"rollout": transcript.counts | {"reward": transcript.reward}}
                row |= tokens_column(episode, messages, self.chat)
            row["sampling_flops"] = flops(model, Work.of([episode]))
            return row | {"sampler_id": self.sampler_id, "input_id": _input_id(item)}

        return self.generator(
            model, self.conversations(), lambda items, episodes: list(map(row, items, episodes)), done
        )

    def written_to(self, path: Path) -> tuple[int, int]:
        """The rows and bytes of this job that `path` holds whole. Anything else there is refused."""
        expected = (_input_id(item) for item in self.conversations() for _ in range(self.options.samples))
        rows = size = 0
        with path.open("rb") as file:
            for line in file:
                if rows and not line.endswith(b"\n"):
                    break
                try:
                    row = json.loads(line)
                    ours = row["sampler_id"] == self.sampler_id and row["input_id"] == next(expected, None)
                except (ValueError, KeyError, TypeError):
                    ours = False
                if not ours:
                    raise UserError(
                        f"{path} exists, and its line {rows + 1} is not from this model, data and settings. "
                        "Choose another name, or pass --overwrite."
                    )
                if line.endswith(b"\n"):
                    rows, size = rows + 1, size + len(line)
        return rows, size


def _input_id(item: Conversation) -> str:
    """Of the whole row, since its other columns are copied, and an environment reads them."""
    return checksum([item.prompt, item.row.values])
