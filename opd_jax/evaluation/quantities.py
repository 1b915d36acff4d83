"""Splits an answer into its mathematics and the words after it, so that no part is thrown away unread."""

import re
from typing import NamedTuple

from opd_jax.evaluation.units import SCALES, Label, is_known, singular

_WORD = r"\\text\{([^\W\d_]+)\}"
_LAST_WORDS = re.compile(rf"{_WORD}(?:{_WORD}|\^\{{?-?\d\}}?|\\cdot|[\s/()-])*$")
_BRACED = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*"  # what a pair of braces holds
_CHINESE = r"[\u4e00-\u9fff]"
_NUMBER = r"(?<![\w^.{])(?<!\\frac )\d+"  # and not an index or a power
_CURRENCIES = {"\\$": "dollar", "€": "euro", "£": "pound", "₹": "rupee", "¥": "yen"}
_SHORT_WORDS = ("am", "pm", "mm", "cm", "km", "ft", "in", "sq", "kg", "lb", "oz", "ml", "hr")
_TRIGONOMETRY_IN_DEGREES = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)[^=,]*\\circ")
# In order. Each gives one spelling to what has several, or spells out what the LaTeX parser would misread.
_RESPELLINGS = {
    "\N{MINUS SIGN}": "-",
    r"(?<!\\)\$|\\!\s*|\\displaystyle|\\(?:left|right)(?![a-z])|\*\*(?![\d(])|^\*\*": "",
    r"(?<!\\)\\[,;: ]|\\q?quad|~": " ",
    r"(?<=\d) (?=\d{3}(?!\d))": "",
    r"°|\^\s*(?:\\circ|\{\\circ\})|\\degree": r"^\\circ ",
    rf"\\(?:mathbf|boldsymbol|underline)\s*\{{({_BRACED})\}}|\\mathrm\{{([dei])\}}": r" \1\2 ",
    r"\\(?:text(?:bf|it|rm|normal)|mbox|math(?:rm|it))\b": r"\\text",
    r"(?<![a-zA-Z])([apAP])\.\s?([mM])\b\.?": r"\1\2",
    r"\b([AB])\.([DC])\.": r"\1\2",
    r"\bper ?cent(?:age)?\b": r"\\%",
    r"\binfinity\b": r"\\infty",
    r"(?<=\d)(?:\^\{?)?(?:\\text\{)?(?:(?<=1)st|(?<=2)nd|(?<=3)rd|(?<=\{)(?:st|nd|rd)|th)\b\}{0,2}(?=[ .\\]|$)": " ",
    r"(?<=[a-z]{2})'s\b|(?<=\b[A-Z])-(?=[a-z]{4})": "",
    r"(?<=\d)(?:''|\")$": r" inch",
    r"(?<=\d)'$": r" foot",
    rf"({_NUMBER}) (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
    rf"({_NUMBER}|\))\s*(?=\(-?(?:\d|\\[dt]?frac))": r"\1 \\cdot ",  # 2(3) would be a mixed number
    r"(?<=\d)\s*\\?%": r"\\%",
    r"^\s*\\approx|[\s.]+$(?<!\.\.)": "",
}


class Quantity(NamedTuple):
    latex: str  # the mathematics
    label: Label | None
    text: str  # all of it, without markup
    in_degrees: bool  # it takes a sine or the like of degrees, so that they are no unit of the whole


def read_quantity(answer: str) -> Quantity:
    for pattern, replacement in _RESPELLINGS.items():
        answer = re.sub(pattern, replacement, answer)
    in_degrees = bool(_TRIGONOMETRY_IN_DEGREES.search(answer))
    latex = _with_words_marked(answer, in_degrees)
    text = re.sub(r"(?<!\d) | (?!\d)", "", " ".join(re.sub(_WORD, r" \1 ", latex).split()))

    signs = [name for sign, name in _CURRENCIES.items() if sign in latex] + ["percent"] * ("%" in latex)
    latex, words = re.sub("|".join(map(re.escape, _CURRENCIES)), "", latex), []
    last = _LAST_WORDS.search(latex)
    if last and latex[: last.start()].strip(" (") and not _is_variable(last[1]):
        latex = latex[: last.start()].rstrip(" (/")
        ending = re.sub(r"[{}]", "", re.sub(r"\\text|\\cdot", " ", last.string[len(latex) :]))
        words = re.findall(r"[^\W\d_]+|/|\^-?\d", ending)
        while words and singular(words[0]) in SCALES:
            latex += rf" \cdot {SCALES[singular(words.pop(0))]}"
    return Quantity(latex.strip(), Label.read(words, signs), text, in_degrees)


def _is_variable(word: str) -> bool:
    """As in 3\\text{t}."""
    return len(word) == 1 and not is_known(word) and not re.match(_CHINESE, word)


def _with_words_marked(latex: str, in_degrees: bool) -> str:
    """Puts each word in a \\text of its own."""

    def mark(match: re.Match[str]) -> str:
        if match["text"] is not None:
            return " " + re.sub(r"(?<![\\\w])[^\W\d_]+\.?|(?<=\d)[^\W\d_]+", _marked, match["text"]) + " "
        return _marked(match) if _is_word(match[0], match.string[: match.start()]) else match[0]

    latex = latex if in_degrees else re.sub(r"\^\\circ\s*(?:([CF])\b|$|(?=\\text))(?=\D*$)", _degrees, latex)
    bare = rf"(?<![\\a-zA-Z{{])[a-zA-Z]{{2,}}(?![a-zA-Z(])|{_CHINESE}+"
    return re.sub(rf"\\text\s*\{{(?P<text>{_BRACED})\}}|{bare}", mark, latex)


def _is_word(letters: str, before: str) -> bool:
    """Outside \\text, letters are a product of variables unless they spell a unit or stand apart as a longer word."""
    if not letters.isascii() or letters.lower() in _SHORT_WORDS or letters in ("BC", "AD"):
        return True
    stands_apart = not before or (before[-1] == " " and before.rstrip()[-1:] not in "+-*=")
    return (len(letters) > 2 and is_known(letters)) or (len(letters) > 3 and stands_apart)


def _marked(word: re.Match[str]) -> str:
    return rf"\text{{{word[0].rstrip('.')}}}"


def _degrees(match: re.Match[str]) -> str:
    return rf"\text{{degree {match[1] or ''}}}"
