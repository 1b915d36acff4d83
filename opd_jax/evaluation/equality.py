"""Whether a response states a gold answer: math-verify, with what it misreads put right. Only workers import this."""

import re
from typing import Any

import sympy
from math_verify import grader, parse, verify

_TRUTH_VALUES = {"yes": True, "true": True, "no": False, "false": False}
_MARKUP = re.compile(r"\\(?:text\w*|math\w+|boxed)|[{}$*]")
_TRUTH_WORD = rf"({'|'.join(_TRUTH_VALUES)})\b(?! \w)"  # "no solution" does not say no
_SCIENTIFIC = re.compile(r"(?<![\w.\\])(\d+(?:\.\d*)?)[eE]\+?(-?\d+)(?![\w.]\d)")
_JOINS_BOXES = re.compile(r"(?:[\s$,;]|\\[,;()\[\] ]|\\q?quad|\\text|[{}]|and|or|[a-zA-Z](?:_\d)?\s*=)*")
_EULER = re.compile(r"(?<![a-zA-Z\\])e(?![a-zA-Z])")
_CHOICE = re.compile(r"\(?([A-J])(?:\)|[.:](?!\d)|$)")


def is_correct(response: str, gold: str) -> bool:
    # On one line, as math-verify reads `$...$` no further than a line's end.
    gold = " ".join(gold.rpartition("####")[2].split())
    word, boxes = _MARKUP.sub("", gold).strip(" ."), _final_boxes(response)
    # math-verify reads a bare word as a product of letters, and misses one in prose.
    if word.lower() in _TRUTH_VALUES:
        return _stated_truth(boxes[-1] if boxes else response) == _TRUTH_VALUES[word.lower()]
    if (choice := _CHOICE.fullmatch(word)) and boxes:
        return _stated_choices(boxes) == {choice[1]}

    if re.fullmatch(rf"-?{_SCIENTIFIC.pattern}", gold):
        gold = _powers_of_ten(gold)
    if boxes:
        response = ", ".join(rf"\boxed{{{box if _EULER.search(gold) else _powers_of_ten(box)}}}" for box in boxes)
    # Bare LaTeX is not recognised as maths, hence the dollars.
    return verify(parse(f"${gold}$", parsing_timeout=0), parse(response, parsing_timeout=0), timeout_seconds=0)


def _powers_of_ten(text: str) -> str:
    """As LaTeX, 1e-5 is Euler's number minus five."""
    return _SCIENTIFIC.sub(lambda number: rf"{number[1]} \times 10^{{{int(number[2])}}}", text)


def _final_boxes(response: str) -> list[str]:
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


def _stated_truth(text: str) -> bool | None:
    """The last yes or no after "answer", or else the opening word."""
    words = re.findall(rf"(?:^|\banswer(?: is)?:?\s*){_TRUTH_WORD}", _MARKUP.sub("", text).strip().lower())
    return _TRUTH_VALUES[words[-1]] if words else None


def _stated_choices(boxes: list[str]) -> set[str]:
    """A box may give a choice's text after its letter, as in "B. 0". One that goes on to another letter hedges."""
    letters = set()
    for box in boxes:
        text = _MARKUP.sub("", box).strip()
        first = _CHOICE.match(text)
        letters |= {first[1] if first else "", *re.findall(r"(?:\bor|\band|,)\s+\(?([A-J])(?:[).:]|$)", text)}
    return letters


_close_enough = grader.sympy_numeric_eq


def _equal_numbers(first: Any, second: Any, *precision: int) -> bool:
    """math-verify's tolerances are absolute: any two tiny numbers are equal, and a huge decimal equals nothing."""
    verdict = _close_enough(first, second, *precision)
    if not all(isinstance(each, sympy.Expr) and each.is_number for each in (first, second)):
        return verdict
    if first.has(sympy.UnevaluatedExpr) or second.has(sympy.UnevaluatedExpr):  # a percentage, where 9% may be 9
        return verdict
    ours, theirs = first.doit().evalf(60, chop=False), second.doit().evalf(60, chop=False)
    size = max(abs(ours), abs(theirs))
    if not (size.is_finite and size.is_positive) or 0 in (first, second):
        return verdict and not (first.is_Number and second.is_Number and (first - second).is_nonzero)
    error = abs(ours - theirs) / size
    if first.has(sympy.Float) or second.has(sympy.Float):  # which may have been rounded
        return bool(error < (1e-3 if verdict else 1e-14))
    return bool(verdict and error < 1e-45)


grader.sympy_numeric_eq = _equal_numbers  # it has no hook, and calls this for the parts of sets and tuples too
