"""Run a grid or a list of settings, one run directory each."""

from argparse import ArgumentParser, Namespace

from rich.console import Console

import opd_jax
from opd_jax.cli import flags
from opd_jax.errors import TemporaryError, UserError


def configure(parser: ArgumentParser) -> None:
    flags.add_config_flags(parser)
    parser.add_argument("--grid", action="append", default=[], metavar="KEY=A,B,C", help="may be repeated")
    parser.add_argument(
        "--cells", metavar="FILE", help="a JSON list of settings, one object for each cell, crossed with any --grid"
    )
    parser.add_argument(
        "--gpus", nargs="+", default=[], metavar="IDS", help="run side by side, as in 0 1 2 3 or 0,1 2,3"
    )
    flags.add_host_flags(parser)


def run(arguments: Namespace) -> None:
    import jax

    from opd_jax.parallel.hosts import is_leader
    from opd_jax.studies.sweep import results_table

    if arguments.gpus:  # leaves them to the cells' own processes
        jax.config.update("jax_platforms", "cpu")
    grid: dict[str, list[str]] = {}
    for key, values in (flags.key_value(text, "--grid") for text in arguments.grid):
        grid.setdefault(key, []).extend(value.strip() for value in values.split(","))
    cells = opd_jax.sweep(
        arguments.config, flags.workdir(arguments), grid, arguments.overrides, arguments.gpus, arguments.cells
    )
    if is_leader():
        Console(markup=False, emoji=False, width=1000).print(
            results_table(cells)
        )  # so wide that no figure is cut short
    if failed := [cell.run.path.name for cell in cells if cell.failure]:
        kind = TemporaryError if any(cell.temporary for cell in cells) else UserError
        raise kind(f"These cells failed, for the reasons above: {'; '.join(failed)}")
