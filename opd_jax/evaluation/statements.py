"""Finds the text in which a response states its answer: its last boxes, or else a formula or number in its prose."""

import re
from collections.abc import Iterator

import sympy
from math_verify import ExprExtractionConfig, LatexExtractionConfig
from math_verify.parser import extract_match, get_extraction_regexes

from opd_jax.evaluation.units import is_known

_JOINS_BOXES = re.compile(r"(?:[\s$,;]|\\[,;()\[\] ]|\\q?quad|\\text|[{}]|and|or|[a-zA-Z](?:_\d)?\s*=)*")
_PATTERNS = get_extraction_regexes([LatexExtractionConfig(), ExprExtractionConfig()])
_LEADS_IN = re.compile(r"\b(?:negative|minus|not|than|least|most)\s+[$*]*$")
_CONTINUES = re.compile(r"(?::\d|[a-zA-Zπ√²³½^万亿\\])[^\s*,;]*| \d+/\d+| or (?:-?\d+|more|less|fewer)\b| and a half")
_NEXT_WORD = re.compile(r"\** (?!in\b|A\b)([apAP]\.[mM]\.|[a-zA-Z]+(?:/[a-z]+)?(?:\^\d)?)")


def final_boxes(response: str) -> list[str]:
    """The contents of the last box, and of those that are listed with it. Earlier ones have been taken back."""
    boxes: list[str] = []
    end = 0
    for opening in re.finditer(r"\\(?:boxed|fbox)\s*\{", response):
        closing = _closing_brace(response, opening.end()) if opening.start() >= end else None
        if closing is None or not (content := response[opening.end() : closing].strip()):
            continue
        if not _JOINS_BOXES.fullmatch(response, end, opening.start()):
            boxes = []
        boxes += [content] * (content not in boxes)
        end = closing + 1
    return boxes


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def stated_in_prose(response: str) -> str:
    """What math-verify would take for the answer, as LaTeX, with the words beside it that belong to it."""
    for match, kind in _candidates(response):
        value, text = extract_match(match, kind)
        if value is None:
            continue
        groups = [name for name, group in match.groupdict().items() if group]
        if isinstance(kind, LatexExtractionConfig):
            text, end = ", ".join(match[name] for name in groups if "latex" in name), match.end()
        else:
            text, end = sympy.latex(value) if "expr" in groups else text, max(map(match.end, groups))
        end = len(response[:end].rstrip(". \n"))
        lead = _LEADS_IN.search(response[: min(map(match.start, groups))])
        percent = r"\%" * any("percent" in name for name in groups)
        return (rf"\text{{{lead[0].split()[0]}}} " if lead else "") + text + percent + _sequel(response[end:])
    return ""


def _candidates(response: str) -> Iterator[tuple[re.Match[str], LatexExtractionConfig | ExprExtractionConfig]]:
    """In math-verify's order: by its patterns' priorities, and then from the end."""
    patterns = [(priority, pattern, kind) for listed, kind in _PATTERNS for pattern, priority in listed]
    for wanted in sorted({priority for priority, _, _ in patterns}):
        found = [
            (match, kind)
            for priority, pattern, kind in patterns
            if priority == wanted
            for match in pattern.finditer(response)
        ]
        yield from sorted(found, key=lambda each: (-each[0].end(), each[0].start()))


def _sequel(rest: str) -> str:
    """The start of `rest` that is still the answer: the t of 3t, or units, but not the sentence's next words."""
    sequel = joined[0] if (joined := _CONTINUES.match(rest)) else ""
    rest = rest[len(sequel) :]
    while (word := _NEXT_WORD.match(rest)) and is_known(re.split("[/^]", word[1].replace(".", ""))[0]):
        sequel, rest = sequel + rf" \text{{{word[1]}}}", rest[word.end() :]
    return sequel
