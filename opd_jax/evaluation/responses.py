"""`opd eval --responses`: grades responses that were written elsewhere."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from opd_jax.config import Inference
from opd_jax.console import say
from opd_jax.data.conversations import PROMPT_COLUMNS, Conversation, text_of, to_conversation
from opd_jax.data.hidden import hidden_columns
from opd_jax.data.rows import Row, read_rows
from opd_jax.errors import UserError
from opd_jax.evaluation.tasks import Task

_REWORDED_SHARE = 0.01  # of rows, that may go by their place if all the others are in the data's order


def evaluate_responses(responses: str | Path, task: str, data: str | Path = "", **options: Any) -> dict[str, Any]:
    """Rows that carry their prompts may come in any order. Others have `samples` rows for each problem in turn."""
    if task in ("kl", "loss"):
        raise UserError(f"The task {task} needs a model. `opd score` scores given responses.")
    settings = Inference.read(options)
    problems = Task(task, str(data), settings)
    rows = list(read_rows(str(responses), ["response"]))
    if len(rows) != len(problems.problems) * settings.samples:
        raise UserError(
            f"{responses} has {len(rows)} responses, but there are {len(problems.problems)} problems with "
            f"{settings.samples} samples each. Check --data, --samples and --max-rows."
        )
    columns = [*filter(None, [settings.column]), *PROMPT_COLUMNS]
    if any(row.column(*columns) for row in rows):
        questions = [
            _question(item).removesuffix(problems.settings.prompt_suffix.rstrip()) for item in problems.problems
        ]
        hidden = hidden_columns("", settings.environment)
        readings = (Inference(column=row.column(*columns) or "") for row in rows)
        asked = [_question(to_conversation(*pair, hidden=hidden)) for pair in zip(rows, readings, strict=True)]
        rows = _in_order(rows, asked, [question.strip() for question in questions])
    head = {"responses": str(responses), "settings": problems.settings.model_dump()}
    return head | problems.result([_response(row) for row in rows])


def _question(conversation: Conversation) -> str:
    return next(each["content"] for each in reversed(conversation.prompt) if each["role"] == "user").strip()


def _response(row: Row) -> dict[str, Any]:
    known = {
        key: row.values[key] for key, kind in (("finished", bool), ("length", int)) if type(row.values.get(key)) is kind
    }
    if column := row.column("response"):
        return {"response": text_of(row.values[column], row)} | known
    if row.column("messages") and (last := to_conversation(row, Inference()).messages[-1])["role"] == "assistant":
        return {"response": last["content"]} | known
    raise UserError(f'{row.where} has no response. A row should be like {{"response": "..."}}.')


def _in_order(rows: list[Row], asked: list[str], questions: list[str]) -> list[Row]:
    samples = len(rows) // len(questions)
    free: dict[str, list[int]] = defaultdict(list)
    for place in reversed(range(len(rows))):
        free[questions[place // samples]].append(place)

    places: list[int] = []
    strays: list[Row] = []
    wrappers = {("", "")}
    for row, prompt in zip(rows, asked, strict=True):
        question = _question_in(prompt, free, wrappers)
        if question is None:
            strays.append(row)
        elif not free[question]:
            raise UserError(f"{row.where} is one response too many to {question!r:.100}. Check --samples.")
        places.append(len(places) if question is None else free[question].pop())
        if len(strays) > _REWORDED_SHARE * len(rows):
            break
    if len(strays) > _REWORDED_SHARE * len(rows) or (strays and places != list(range(len(rows)))):
        raise UserError(f"{strays[0].where} has a prompt that is none of the task's problems. Check --data.")
    for row in strays:
        say(f"The prompt of {row.where} is worded differently. The others are in order, so it is paired by its place.")
    by_place = dict(zip(places, rows, strict=True))
    return [by_place[place] for place in range(len(rows))]


def _question_in(prompt: str, questions: dict[str, Any], wrappers: set[tuple[str, str]]) -> str | None:
    """The longest question that the prompt holds. `wrappers` keeps the texts found around one, to spare the search."""
    found = [prompt.removeprefix(before).removesuffix(after) for before, after in wrappers]
    found = [text for text in found if text in questions] or [text for text in questions if _holds(prompt, text)]
    question = max(found, key=len, default=None)
    if question is not None:
        before, _, after = prompt.rpartition(question)
        wrappers.add((before, after))
    return question


def _holds(prompt: str, question: str) -> bool:
    """As whole words, so that "1+1?" is not found in "11+1?"."""
    before, found, after = prompt.rpartition(question)
    return bool(found) and not before[-1:].isalnum() and not after[:1].isalnum()
