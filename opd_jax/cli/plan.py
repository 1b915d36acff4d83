"""Say whether a run fits some chips, and what it costs there."""

from argparse import ArgumentParser, Namespace

import opd_jax
from opd_jax.cli import flags
from opd_jax.errors import UserError
from opd_jax.files import output_file, write_json


def configure(parser: ArgumentParser) -> None:
    flags.add_config_flags(parser, workdir=False)
    parser.add_argument("--devices", required=True, metavar="KIND:COUNT", help="in chips, as in v5p:32 or h100:8")
    parser.add_argument(
        "--lengths", default="", metavar="MEDIAN[,SIGMA]|RUN", help="of the completions (default: the limit)"
    )
    parser.add_argument("--compile", action="store_true", help="also ask the chips' real compiler; it needs no chip")
    parser.add_argument("--out", metavar="FILE.json", help="write the plan here")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")


def run(arguments: Namespace) -> None:
    out = arguments.out and output_file(arguments.out, arguments.overwrite)
    config = opd_jax.load_config(arguments.config, arguments.overrides)
    plan = opd_jax.plan(config, arguments.devices, arguments.compile, arguments.lengths)
    print(plan)
    if out:
        write_json(out, plan.as_dict())
    if not plan.fits:
        raise UserError(f"The run does not fit {arguments.devices}.")
