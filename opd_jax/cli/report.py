"""Plot runs and sweeps on one HTML page, with CSV files, a LaTeX table and figures beside it."""

from argparse import ArgumentParser, Namespace

import opd_jax
from opd_jax.console import say


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run, or a folder of runs such as a sweep")
    parser.add_argument(
        "--out", default="report.html", metavar="FILE.html", help="default: report.html; the other files go beside it"
    )
    parser.add_argument("--x", default="", metavar="KEY", help="also plot the final scores against this setting")
    parser.add_argument("--figures", default="png", metavar="png,pdf,svg", help="formats to save (default: png)")
    parser.add_argument(
        "--teacher",
        action="append",
        default=[],
        metavar="FILE.json",
        help="the teacher's score from `opd eval --out`, drawn as a line; may be repeated",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace output files that exist")


def run(arguments: Namespace) -> None:
    page = opd_jax.report(
        arguments.folders, arguments.out, arguments.overwrite, arguments.x, arguments.figures, arguments.teacher
    )
    say(f"Wrote {page}. Its figures, CSV files and LaTeX table are beside it, as {page.stem}_*")
