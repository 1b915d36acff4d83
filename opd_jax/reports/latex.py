"""The final scores as a booktabs table, to \\input into a paper."""

import math
import re

from opd_jax.console import printable
from opd_jax.reports.curves import Chart, Point, is_final
from opd_jax.reports.groups import RunGroup
from opd_jax.reports.labels import identifying_keys, short_key, short_values

_MOST_SETTINGS = 4  # with more, only those that tell the groups apart get a column
_LONGEST_LINE = 30  # characters
_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # at the start of a row, these two would be arguments of the \\ before it
    "*": "{*}",
}
_IN_EVERY_FONT = re.compile("[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")


def escape(text: str) -> str:
    """So that it prints as it was typed."""

    def escaped(character: str) -> str:
        if _IN_EVERY_FONT.match(character):
            return _ESCAPES.get(character, character)
        # pdfLaTeX stops at a character that it has no font for. Only XeLaTeX and LuaLaTeX define \Umathcode.
        return rf"\ifdefined\Umathcode {character}\else{{[}}U+{ord(character):04X}]\fi{{}}"

    one_line = printable(" ".join(text.split())).encode(errors="replace").decode()
    return re.sub(r"([-,])(?=\1)", r"\1{}", "".join(map(escaped, one_line)))  # -- would become a dash


def latex_table(groups: list[RunGroup], charts: list[Chart], teacher: dict[str, Point]) -> str:
    """One row for each group. `teacher` holds its scores by the measure's name."""
    settings = _settings_columns(groups)
    columns = [[escape(text) for text in (name, *values)] for name, values in settings]
    columns.append(["runs", *(str(len(group.runs)) for group in groups)])
    scores = [_score_column(chart, groups, teacher.get(chart.measure.name)) for chart in charts]
    header, *body = zip(*columns, *(column[:-1] for column in scores), strict=True)
    layout = "".join(_column_type(values) for _, values in settings) + "r" * (1 + len(charts))

    def row(*cells: str) -> str:
        return " & ".join(cells) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}. Final values: mean and sample standard deviation over seeds."]
    lines += [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", row(*header), r"\midrule", *(row(*each) for each in body)]
    if teacher:
        lines += [r"\midrule", row("Teacher", *[""] * len(settings), *(column[-1] for column in scores))]
    lines.append(r"\bottomrule")
    pairs = [pair for chart in charts for pair in zip(chart.curves, groups, strict=True)]
    if any(curve and not is_final(curve[-1], group) for curve, group in pairs):
        note = r"\footnotesize $^\dagger$ Before the last step, or without every run."
        lines.append(row(rf"\multicolumn{{{len(header)}}}{{l}}{{{note}}}"))
    return "\n".join([*lines, r"\end{tabular}", ""])


def _settings_columns(groups: list[RunGroup]) -> list[tuple[str, list[str]]]:
    settings = [group.settings for group in groups]
    keys = list(settings[0])
    if len(keys) > _MOST_SETTINGS:
        keys = identifying_keys(settings, keys)
    columns = [(short_key(key, keys), short_values(settings, key)) for key in keys]
    return columns or [("", [group.label for group in groups])]


def _column_type(values: list[str]) -> str:
    """Long text is wrapped, in a column that has room for its longest word."""
    if max(map(len, values)) <= _LONGEST_LINE or not any(" " in value for value in values):
        return "l"
    longest_word = max((len(word) for value in values for word in value.split()), default=0)
    return f"p{{{0.6 * max(longest_word, _LONGEST_LINE):.0f}em}}"


def _score_column(chart: Chart, groups: list[RunGroup], teacher: Point | None) -> list[str]:
    """The header, each group's value, and the teacher's. All have the same number of decimals."""
    points = [curve[-1] if curve else None for curve in chart.curves]
    if chart.measure.is_share:
        scale, decimals = 100, 1
    else:  # three digits of the smallest
        smallest = min((abs(point.mean) for point in points if point and point.mean), default=1)
        scale, decimals = 1, min(6, max(0, 2 - math.floor(math.log10(smallest))))

    def cell(point: Point | None, group: RunGroup | None = None) -> str:
        if not point:
            return "--"
        text = r"\geq " * point.lower_bound + f"{point.mean * scale:.{decimals}f}"
        text += rf" \pm {point.deviation * scale:.{decimals}f}" * (point.runs > 1)
        return "$" + text + r"^\dagger" * bool(group and not is_final(point, group)) + "$"

    header = escape(chart.measure.short_title + " (%)" * chart.measure.is_share)
    return [header, *map(cell, points, groups), cell(teacher)]
