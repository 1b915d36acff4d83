"""Whether a response states a gold answer: math-verify, with what it misreads put right. Only workers import this."""

import re
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from latex2sympy2_extended.sets import FiniteSet
from math_verify import grader, verify

from opd_jax.evaluation.quantities import Quantity, read_quantity
from opd_jax.evaluation.statements import final_boxes, stated_in_prose

_TRUTH_VALUES = {"yes": True, "true": True, "no": False, "false": False}
_MARKUP = re.compile(r"\\(?:text\w*|math\w+|boxed)|[{}$*]")
_TRUTH_WORD = rf"({'|'.join(_TRUTH_VALUES)})\b(?! \w)"  # "no solution" does not say no
_SCIENTIFIC = re.compile(r"(?<![\w.\\])(\d+(?:\.\d*)?)[eE]\+?(-?\d+)(?![\w.]\d)")
_EULER = re.compile(r"(?<![a-zA-Z\\])e(?![a-zA-Z])")
_CHOICE = re.compile(r"\(?([A-J])(?:\)|[.:](?!\d)|$)")
_SEVERAL_STATEMENTS = re.compile(r"[,;<>]|!=|\b(?:or|and)\b|\\[lgn]eq?\b")
_NEXT_UNKNOWN = re.compile(r"[\d})]\s*\\(?:q?quad|land|wedge|\\)\s*([a-zA-Z])\s*")

_KEEPS_UNITS = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_KEEPS_CASE = ConversionConfig(lowercase_symbols=False)
_WORDS = re.compile(r"(?:\\text\{\w+\}|[\s()-])+")
_CLOCK = re.compile(r"0?(\d\d?)(?::00|(:[0-5]\d))?")
# The parser would drop an ellipsis, add up "1 2", and multiply out "3 hours 20".
_NO_FORMULA = re.compile(r"\\[lc]?dots|\.\.\.|(?<![\w^.])(?<!frac )\d+(?:\s|\\text\{(?!and\}|or\})\w+\})+\d")
# What else it drops. Primes and the order of a figure's corners must be the same in both answers.
_ALWAYS_NEEDED = re.compile(r"\w'+|(?<![a-zA-Z{])[A-Z]{3,}")
# These must be the same if both answers have them: a number's base, what joins inequalities, and a set's brackets.
_NEVER_CONTRADICTED = (
    re.compile(r"\d_\{?(\d+)"),
    re.compile(r"(?:[<>]|\\[lg]e).*?\b(and|or)\b"),
    re.compile(r"^(\(|\\\{).*,"),
)


def is_correct(response: str, gold: str) -> bool:
    gold = " ".join(gold.rpartition("####")[2].split())
    gold = ", ".join(final_boxes(gold)) or gold
    word, boxes = _MARKUP.sub("", gold).strip(" ."), final_boxes(response)
    # math-verify reads a bare word as a product of letters, and misses one in prose.
    if word.lower() in _TRUTH_VALUES:
        return _stated_truth(boxes[-1] if boxes else response) == _TRUTH_VALUES[word.lower()]
    if (choice := _CHOICE.fullmatch(word)) and boxes:
        return _stated_choices(boxes) == {choice[1]}

    if re.fullmatch(rf"-?{_SCIENTIFIC.pattern}", gold):
        gold = _powers_of_ten(gold)
    stated = " ".join((", ".join(boxes) or stated_in_prose(response)).split())
    stated = stated if "=" in gold else _conclusion(stated)
    return _equal(read_quantity(stated if _EULER.search(gold) else _powers_of_ten(stated)), read_quantity(gold))


def _equal(ours: Quantity, gold: Quantity) -> bool:
    if ours.text == gold.text:
        return bool(gold.text)
    if _WORDS.fullmatch(ours.latex) or _WORDS.fullmatch(gold.latex):  # as products of letters, east would be seat
        return ours.text.strip("()").lower() == gold.text.strip("()").lower()
    if not (ours.label and gold.label and ours.label.fits(gold.label)) or _differ_in_notation(ours.latex, gold.latex):
        return False
    first, second = _CLOCK.fullmatch(ours.latex), _CLOCK.fullmatch(gold.latex)
    if first and second and ":" in ours.latex + gold.latex:  # as ratios, 2:15 would be 4:30
        return first.groups() == second.groups()
    if ours.latex.split() == gold.latex.split():
        return True
    value, wanted = _value(ours), _value(gold)
    return (
        value is not None
        and wanted is not None
        and _repeats(ours.latex, value) == _repeats(gold.latex, wanted)
        and verify(wanted, value, timeout_seconds=0)
    )


def _differ_in_notation(first: str, second: str) -> bool:
    if sorted(_ALWAYS_NEEDED.findall(first)) != sorted(_ALWAYS_NEEDED.findall(second)):
        return True
    found = ((set(pattern.findall(first)), set(pattern.findall(second))) for pattern in _NEVER_CONTRADICTED)
    return any(ours and theirs and ours != theirs for ours, theirs in found)


def _value(answer: Quantity) -> Any:
    """None unless all of it is understood. math-verify's own `parse` would settle for a number within it."""
    if _NO_FORMULA.search(answer.latex):
        return None
    try:
        is_real = not grader.should_treat_as_complex(answer.latex)
        return latex2sympy(answer.latex, None, is_real, answer.in_degrees, _KEEPS_UNITS, _KEEPS_CASE)
    except Exception:  # the parser raises bare ones
        return None


def _repeats(latex: str, value: Any) -> int:
    """In a list of numbers such as 1, 1, 2, which is read as a set."""
    is_list = isinstance(value, FiniteSet) and not re.search(r"[(\[]", latex)
    items = latex.replace(" ", "").split(",") if is_list else []
    return len(items) - len(set(items))


def _conclusion(stated: str) -> str:
    """The value that an equation gives its left side, unless it is yet to be solved, as 2x + 1 = 5 is."""
    *sides, value = stated.split("=")
    if not sides or _SEVERAL_STATEMENTS.search(stated) or value.count("{") != value.count("}"):
        return stated
    left = sides[-1]
    if len(sides) > 1 and (unknown := _NEXT_UNKNOWN.search(left)) and unknown[1] not in sides[0]:
        return ""  # as x = 3 \quad y = 5, which is two answers
    unsolved = re.fullmatch(r"[a-z\d\s+^{}-]+", left) and len(set(re.findall("[a-z]", left))) == 1
    return "" if unsolved and len(sides) == 1 and re.search(r"\d", left) else value


def _powers_of_ten(text: str) -> str:
    """As LaTeX, 1e-5 is Euler's number minus five."""
    return _SCIENTIFIC.sub(lambda number: rf"{number[1]} \times 10^{{{int(number[2])}}}", text)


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
