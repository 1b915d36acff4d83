"""The token view: the student's answers, each token shaded red by the teacher's penalty."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from rich.color import Color, blend_rgb
from rich.color_triplet import ColorTriplet
from rich.console import Console
from rich.style import Style
from rich.text import Text

from opd_jax.console import printable
from opd_jax.errors import UserError
from opd_jax.reports.templates import render

FULL_PENALTY = 5  # nats. The scale is fixed, so that two views can be compared.

_RED, _WHITE = ColorTriplet(235, 50, 40), ColorTriplet(255, 255, 255)
_GREY = "#8888884d"
Strength = float | None  # of a shade, from 0 to 1. None is for a token that the teacher could not score
_FULL_OPACITY = 0.8
_LETTER_INCHES = 0.602 * 10 / 72  # of matplotlib's monospace font at 10 points
_LEGEND = [({0: "≤0", FULL_PENALTY: f"≥{n}"}.get(n, str(n)), n / FULL_PENALTY) for n in range(FULL_PENALTY + 1)]
_NUMBERS = ("student_logprobs", "teacher_logprobs", "penalty", "reverse_kl")
_PER_TOKEN = ("tokens", *_NUMBERS, "teacher_top")


class TokenView:
    """Shows the rows that `opd_jax.score` returns: as a page, in a notebook, or in the terminal."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], title: str = ""):
        self.answers = [_answer(row, number) for number, row in enumerate(rows, 1)]
        self.title = title
        unscored = any(span.strength is None for answer in self.answers for span in answer.spans)
        self.legend: list[tuple[str, Strength]] = [*_LEGEND, ("unscored", None)] if unscored else [*_LEGEND]

    def html(self) -> str:
        """A whole page, which needs no other file."""
        return self._render("tokens_page.html")

    def _repr_html_(self) -> str:
        return self._render("tokens.html")

    def _render(self, template: str) -> str:
        return render(template, title=self.title, answers=self.answers, legend=self.legend, shade=_css_shade)

    def figure(self, columns: int = 100) -> Figure:
        """For a paper or a page that takes only images. Lines break between tokens."""
        lines: list[list[tuple[str, Strength]]] = [[(self.title, 0)]] if self.title else []
        lines += [[("Teacher's penalty, in nats: ", 0), *((f" {label} ", strength) for label, strength in self.legend)]]
        for answer in self.answers:
            asked = [(word, 0.0) for word in re.findall(r"\s*\S+", printable(answer.prompt[-1]["content"]))]
            shaded = [(span.shown, span.strength) for span in answer.spans]
            lines += [[], *_wrapped([("user: ", 0), *asked], columns), *_wrapped([("student: ", 0), *shaded], columns)]
        figure = Figure(figsize=((columns + 2) * _LETTER_INCHES, len(lines) * 0.22), dpi=150)
        axes = figure.add_axes((0, 0, 1, 1), xlim=(-1, columns + 1), ylim=(len(lines), 0))
        axes.set_axis_off()
        for row, line in enumerate(lines):
            column = 0
            for text, strength in line:
                axes.barh(row + 0.5, len(text), 0.9, column, color=_css_shade(strength))
                axes.text(column, row + 0.75, text, family="monospace", size=10, parse_math=False)
                column += len(text)
        return figure

    def print(self) -> None:
        console = Console(soft_wrap=True)
        if self.title:
            console.print(Text(printable(self.title), "bold"))
        scale = [(f" {label} ", _terminal_shade(strength)) for label, strength in self.legend]
        console.print(Text.assemble("Teacher's penalty, in nats: ", *scale))
        for answer in self.answers:
            console.print()
            for message in answer.prompt:
                console.print(Text.assemble((printable(f"{message['role']}: "), "bold"), printable(message["content"])))
            shaded = [(span.shown, _terminal_shade(span.strength)) for span in answer.spans]
            console.print(Text.assemble(("student: ", "bold"), *shaded))
            console.print(Text(answer.summary, "dim"))


class Span(NamedTuple):
    """One token, or the several that spell one character, with their numbers summed."""

    text: str
    tokens: int
    student_logprob: float
    teacher_logprob: float | None  # None where the teacher, with another tokenizer, scored none of them
    penalty: float | None
    reverse_kl: float | None
    teacher_top: list[dict[str, Any]]  # in place of the first token
    is_stop: bool
    kl_name: str

    @property
    def strength(self) -> Strength:
        if self.penalty is None:
            return None
        return min(self.penalty / FULL_PENALTY, 1) if self.penalty > 0 else 0

    @property
    def shown(self) -> str:
        return printable(self.text).replace("\n", "↵\n") or "∅"

    @property
    def details(self) -> str:
        lines = [
            _quoted(self.text) + (f" ({self.tokens} tokens, summed)" if self.tokens > 1 else ""),
            f"student log p {self.student_logprob:8.3f}",
            f"teacher log p {_number(self.teacher_logprob)}",
            f"penalty       {_number(self.penalty)}" + (" (to stop at all)" if self.is_stop else ""),
            f"{self.kl_name:14}{_number(self.reverse_kl)}",
            "",
            "The teacher would write" if self.teacher_top else "No token of the teacher's starts here",
            *(f"{math.exp(choice['logprob']):6.1%}  {_quoted(choice['token'])}" for choice in self.teacher_top),
        ]
        return "\n".join(lines)


class Given(NamedTuple):
    """What an environment wrote between two turns. It is shown unshaded."""

    text: str
    strength: float = 0.0

    @property
    def shown(self) -> str:
        return printable(self.text)


class Answer(NamedTuple):
    prompt: list[dict[str, Any]]
    spans: list[Span | Given]
    summary: str


def _answer(row: Mapping[str, Any], number: int) -> Answer:
    fix = "Give a list of the rows that opd_jax.score returns."
    for key in ("messages", "finished", *_PER_TOKEN):
        if not isinstance(row, Mapping) or key not in row:
            raise UserError(f"Row {number} has no {key}. {fix}")
    length = len(row["tokens"])
    if not length or any(len(row[key]) != length for key in _PER_TOKEN):
        raise UserError(f"Row {number} has no tokens, or not one score for each. {fix}")

    kl_name = f"top-{row['kl_top_k']} KL" if "kl_top_k" in row else "exact KL"
    spans: list[Span | Given] = []
    start, given = 0, row.get("from_environment") or [False] * length
    for end, text in enumerate(row["tokens"], 1):
        last_of_its_kind = end == length or given[end] != given[end - 1]
        if given[end - 1]:
            if last_of_its_kind:
                spans.append(Given("".join(row["tokens"][start:end])))
                start = end
        elif text or last_of_its_kind:  # "" begins a character that a later token finishes
            student = sum(row["student_logprobs"][start:end])
            teacher, penalty, kl = (_sum(row[key][start:end]) for key in _NUMBERS[1:])
            is_stop = row["finished"] if end == length else given[end]
            spans.append(
                Span(text, end - start, student, teacher, penalty, kl, row["teacher_top"][start], is_stop, kl_name)
            )
            start = end
    known = [value for value in row["reverse_kl"] if value is not None]
    summary = (
        f"mean KL {sum(known) / len(known):.3f} over {len(known)} token{'s' * (len(known) > 1)}" if known else "no KL"
    )
    if unaligned := length - sum(given) - len(known):
        summary += f", {unaligned} not aligned"
    results = sum(isinstance(span, Given) for span in spans)
    replies = [index for index, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    prompt = row["messages"][: replies[-1 - results] if results else -1]
    return Answer(prompt, spans, summary + ("" if row["finished"] else ", cut off"))


def _sum(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _number(value: float | None) -> str:
    return "unscored" if value is None else f"{value:8.3f}"


def _wrapped(pieces: list[tuple[str, Strength]], columns: int) -> list[list[tuple[str, Strength]]]:
    lines: list[list[tuple[str, Strength]]] = [[]]
    for piece, strength in pieces:
        for number, text in enumerate(piece.split("\n")):
            if number or sum(len(earlier) for earlier, _ in lines[-1]) + len(text) > columns:
                lines.append([])
            lines[-1].append((text, strength))
    return lines


def _quoted(text: str) -> str:
    return printable(json.dumps(text, ensure_ascii=False))


def _css_shade(strength: Strength) -> str:
    if strength is None:
        return _GREY
    return f"{_RED.hex}{round(255 * _FULL_OPACITY * strength):02x}"


def _terminal_shade(strength: Strength) -> Style:
    """Sets the text's colour too, since the terminal's own is unknown."""
    if strength is None:
        return Style(color="#000000", bgcolor="#c6c6c6")
    return Style(color="#000000", bgcolor=Color.from_triplet(blend_rgb(_WHITE, _RED, _FULL_OPACITY * strength)))
