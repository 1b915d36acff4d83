"""Score answers token by token with a teacher."""

from argparse import ArgumentParser, Namespace

import opd_jax
from opd_jax.cli import flags
from opd_jax.config import Inference
from opd_jax.errors import UserError
from opd_jax.files import json_line, output_file, replacing


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--student", required=True, help=flags.MODEL_HELP)
    parser.add_argument("--teacher", required=True, help="likewise")
    flags.add_teacher_url(parser)
    flags.add_prompt_flags(parser)
    parser.add_argument("--out", metavar="FILE.jsonl", help="write each token's scores here")
    parser.add_argument("--html", metavar="FILE", help="write the token view here; with neither, it is printed")
    flags.add_inference_flags(parser)
    flags.add_host_flags(parser)


def run(arguments: Namespace) -> None:
    from opd_jax.evaluation.score import scored_rows
    from opd_jax.parallel.hosts import is_leader

    inputs = flags.inputs(arguments)
    out, html = (name and output_file(name, arguments.overwrite, inputs) for name in (arguments.out, arguments.html))
    if out and html and out.resolve() == html.resolve():
        raise UserError(f"--out and --html are both {out}. Give each a name of its own.")
    data, options = arguments.prompt or arguments.data, flags.inference_options(arguments)
    scored = scored_rows(arguments.student, arguments.teacher, data, Inference.read(options), arguments.teacher_url)
    if not is_leader():
        for _ in scored:  # the other hosts do their part
            pass
        return
    rows = list(scored) if html or not out else []  # the JSONL alone is written as it comes
    if out:
        with replacing(out) as file:
            file.writelines(map(json_line, rows or scored))
    if html:
        with replacing(html) as file:
            file.write(opd_jax.TokenView(rows, f"{arguments.student}, scored by {arguments.teacher}").html())
    if not out and not html:
        opd_jax.TokenView(rows).print()
