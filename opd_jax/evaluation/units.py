"""The words after a number: some multiply it, some say what it measures, and some make it another answer."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self


def _by_spelling(table: str) -> dict[str, str]:
    """Each entry is a name, and then its other spellings."""
    return {spelling: entry.split()[0] for entry in table.split(",") for spelling in entry.split()}


SCALES = {"dozen": 12, "hundred": 10**2, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
SCALES |= {"billion": 10**9, "trillion": 10**12, "万": 10**4, "亿": 10**8}
_UNITS = _by_spelling("""
    mm millimeter millimetre, cm centimeter centimetre, dm decimeter, m meter metre, km kilometer kilometre,
    inch inches in, foot feet ft, yard yd, mile mi, acre, hectare ha, ml milliliter millilitre, liter litre l L,
    gallon gal, quart qt, pint, cup, mg milligram, g gram, kg kilogram, ounce oz, pound lb, ton, tonne,
    ms millisecond, second sec s, minute min, hour hr h, day, week, month, year yr, degree deg, radian rad, percent,
    dollar usd, cent, euro, rupee rs, yen, newton N, joule J, kj, watt W, kw, volt V, ampere amp A, ohm, kelvin K, hz
""")
_NOUNS = _by_spelling("celsius C, fahrenheit F, men man, toy, way, egg, box, bag, car, boy, dog, cat, pen, pie")
_RATES = {"mph": "mile per hour", "kph": "km per hour", "kmph": "km per hour", "cc": "cubic cm"}
_POWERS_BEFORE, _POWERS_AFTER = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}, {"squared": 2, "cubed": 3}
_DIRECTIONS = _by_spelling("""
    am, pm, noon, midnight, bc bce, ad ce, north, south, east, west, northeast, northwest, southeast, southwest,
    clockwise, counterclockwise anticlockwise, up upward, down downward, above, below,
    more increase gain profit higher greater, less fewer decrease loss lower smaller
""")
_CHANGE_THE_VALUE = _by_spelling("""
    or, not, nor, if, except, least, most, plus, minus, negative, below, bc, factorial, pi, root, power, repeating,
    half halves, third, fourth, fifth, sixth, seventh, eighth, ninth, tenth, hundredth, thousandth, millionth,
    ten, point, over, divided, multiplied, grand, mil, mn, bn, quadrillion, quintillion, mod modulo, 十, 百, 千
""")
_KNOWN = {*SCALES, *_UNITS, *_NOUNS, *_RATES, *_POWERS_BEFORE, *_POWERS_AFTER, *_DIRECTIONS, "per"}


def singular(word: str) -> str:
    """In lower case too, except for symbols: 5 m is a length and 5 M is not, and mW is not MW."""
    if len(word) == 1 or (len(word) == 2 and word.lower() not in _KNOWN | _CHANGE_THE_VALUE.keys()):
        return word
    word = word.lower()
    return word if word in _KNOWN or word in _CHANGE_THE_VALUE else word.removesuffix("s")


def is_known(word: str) -> bool:
    return singular(word) in _KNOWN


class Label(NamedTuple):
    """What a number counts or measures."""

    units: dict[str, int]  # with their powers
    directions: set[str]
    nouns: set[str]

    @classmethod
    def read(cls, words: Sequence[str], signs: Sequence[str]) -> Self | None:
        """None if the words make the number another one, as "or more" does.

        `words` may hold "/" and powers such as "^2". `signs` are the units that were written as $, % and the like.
        """
        if signs and words and len(words[0]) == 1 and words[0] in _UNITS:  # $5 m are millions, not metres
            return None
        powers: Counter[str] = Counter()
        directions, nouns, last, sign, power = set(), set(), "", 1, 1
        for word in " ".join(_RATES.get(singular(word), singular(word)) for word in words).split():
            if word in ("per", "/"):
                sign = -1
            elif word in _POWERS_BEFORE:
                power = _POWERS_BEFORE[word]
            elif word in _POWERS_AFTER or word.startswith("^"):
                if not last:
                    return None
                powers[last] = (powers[last] or 1) * (_POWERS_AFTER.get(word) or int(word[1:]))
            elif word in _UNITS and not (word == "in" and last):  # as in "apples in total"
                last = _UNITS[word]
                powers[last] += sign * power
                power = 1
            elif word in _DIRECTIONS:
                directions.add(_DIRECTIONS[word])
            elif word in _CHANGE_THE_VALUE or word in SCALES:
                return None
            else:
                nouns.add(last := _NOUNS.get(word, word))
        return cls(dict.fromkeys(signs, 1) | dict(powers), directions, nouns)

    def fits(self, gold: Self) -> bool:
        """Either may leave out a unit or a noun, which the question then gives. A direction in the gold is needed."""
        if self.directions != gold.directions and (gold.directions or self.directions & _CHANGE_THE_VALUE.keys()):
            return False
        if not (self.nouns <= gold.nouns or gold.nouns <= self.nouns):
            return False
        if self.units and gold.units:
            return self.units == gold.units
        both_have_words = (self.units or self.nouns) and (gold.units or gold.nouns)
        return not both_have_words or bool(self.nouns & gold.nouns)
