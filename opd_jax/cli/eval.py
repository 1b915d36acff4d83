"""Evaluate a model, every checkpoint of a run or sweep, or a file of responses."""

from argparse import ArgumentParser, Namespace

import opd_jax
from opd_jax.cli import flags
from opd_jax.console import printable
from opd_jax.errors import UserError
from opd_jax.files import output_file, write_json


def configure(parser: ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--model", help=flags.MODEL_HELP)
    subject.add_argument(
        "--responses", metavar="FILE", help="one `response` per row, with its prompt or in the data's order"
    )
    parser.add_argument(
        "--task",
        required=True,
        help="aime24, aime25, math500, gsm8k, ifeval, qa, math, exact_match, kl, loss, environment or FILE.py:NAME",
    )
    parser.add_argument("--data", default="", metavar="FILE", help="problems, in place of the task's hub data set")
    parser.add_argument("--teacher", default="", metavar="MODEL", help="for the task kl")
    flags.add_teacher_url(parser)
    parser.add_argument(
        "--all-checkpoints", action="store_true", help="of the run or sweep that --model names, into RUN/evaluations/"
    )
    parser.add_argument(
        "--watch", action="store_true", help="the same for one live run, as its checkpoints appear, until it ends"
    )
    parser.add_argument("--out", metavar="FILE.json", help="write the scores, settings and every response here")
    flags.add_inference_flags(parser)
    flags.add_host_flags(parser)


def run(arguments: Namespace) -> None:
    from opd_jax.evaluation.tasks import headline
    from opd_jax.parallel.hosts import is_leader

    out = arguments.out and output_file(arguments.out, arguments.overwrite, flags.inputs(arguments))
    task, options = (arguments.task, arguments.data), flags.inference_options(arguments)
    if arguments.responses and (
        arguments.all_checkpoints or arguments.watch or arguments.teacher or arguments.teacher_url
    ):
        raise UserError("--all-checkpoints, --watch and --teacher go with --model, not --responses.")
    if arguments.all_checkpoints or arguments.watch:
        evaluate = opd_jax.watch if arguments.watch else opd_jax.evaluate_checkpoints
        result = evaluate(
            arguments.model, *task, arguments.teacher, arguments.overwrite, arguments.teacher_url, **options
        )
    else:
        if arguments.responses:
            result = opd_jax.evaluate_responses(arguments.responses, *task, **options)
        else:
            result = opd_jax.evaluate(arguments.model, *task, arguments.teacher, arguments.teacher_url, **options)
        if is_leader():
            print(printable(headline(result)))
    if out and is_leader():
        write_json(out, result)
