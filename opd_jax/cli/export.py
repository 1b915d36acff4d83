"""Write a model as a Hugging Face folder, or as a PEFT adapter."""

from argparse import ArgumentParser, Namespace

import opd_jax
from opd_jax.cli import flags
from opd_jax.console import say


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=flags.MODEL_HELP)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--dtype", help="float32 (default), or bfloat16 or float16, which round small changes away")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter instead of merged weights")
    parser.add_argument("--base", default="", metavar="MODEL", help="where the adapter's base is, if it has moved")
    flags.add_host_flags(parser)


def run(arguments: Namespace) -> None:
    out = opd_jax.export(arguments.model, arguments.out, arguments.dtype, arguments.adapter, arguments.base)
    say(f"Wrote {out}")
