"""Sample completions from a model."""

from argparse import ArgumentParser, Namespace

import opd_jax
from opd_jax.cli import flags
from opd_jax.console import printable
from opd_jax.files import output_file


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=flags.MODEL_HELP)
    flags.add_prompt_flags(parser)
    parser.add_argument("--out", metavar="FILE.jsonl", help="write rows here; the same command again carries on")
    flags.add_inference_flags(parser)
    flags.add_host_flags(parser)


def run(arguments: Namespace) -> None:
    from opd_jax.parallel.hosts import is_leader

    data, options = arguments.prompt or arguments.data, flags.inference_options(arguments)
    if arguments.out:
        output_file(arguments.out, overwrite=True, inputs=flags.inputs(arguments))
        opd_jax.sample_to_file(arguments.model, data, arguments.out, arguments.overwrite, **options)
        return
    rows = opd_jax.sample(arguments.model, data, **options)
    for row in rows if is_leader() else ():
        *_, question, reply = (message["content"] for message in row["messages"])
        print(printable(reply if len(rows) == 1 else f"> {question}\n{reply}\n"))
