"""Flags that several commands share."""

import os
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opd_jax.config import Inference, split_variant
from opd_jax.errors import UserError
from opd_jax.files import location, model_files

MODEL_HELP = "a hub id, Hugging Face folder, PEFT adapter, run directory, RUN@STEP or RUN@best"


def split_overrides(argv: Sequence[str] | None) -> tuple[list[str], dict[str, str]]:
    """Takes out --config.KEY=VALUE and --config.KEY VALUE, whose keys argparse cannot know in advance."""
    rest, overrides = [], {}
    words = iter(sys.argv[1:] if argv is None else argv)
    for word in words:
        if not word.startswith("--config."):
            rest.append(word)
            continue
        key, equals, value = word.removeprefix("--config.").partition("=")
        if not equals and (value := next(words, "--")).startswith("--"):
            raise UserError(f"{word} needs a value, as in {word}=VALUE.")
        overrides[key] = value
    return rest, overrides


def key_value(text: str, flag: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise UserError(f"{flag} takes KEY=VALUE, not {text}.")
    return key, value


def add_config_flags(parser: ArgumentParser, workdir: bool = True) -> None:
    parser.add_argument("--config", required=True, metavar="NAME|FILE", help="a built-in config, or a .py file")
    if workdir:
        parser.add_argument("--workdir", metavar="DIR", help="default: runs/NAME. The same command again resumes")
    parser.epilog = "--config.KEY=VALUE overrides any setting; docs/configuration.md lists them."


def workdir(arguments: Namespace) -> str:
    name, variant = split_variant(arguments.config)
    return arguments.workdir or "runs/" + "-".join([Path(name).stem, *variant])


def add_inference_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace output files that exist")
    group = parser.add_argument_group("sampling, data and model options")
    for name, field in reversed(Inference.model_fields.items()):
        if field.description:
            text = field.description + (f" (default: {field.default})" if field.default else "")
            group.add_argument(f"--{name.replace('_', '-')}", default=SUPPRESS, help=text, metavar="X")
    group.add_argument(
        "--template-arg", action="append", default=[], metavar="KEY=VALUE", help="such as enable_thinking=false"
    )


def inference_options(arguments: Namespace) -> dict[str, Any]:
    options = {name: value for name, value in vars(arguments).items() if name in Inference.model_fields}
    return options | {"template_args": dict(key_value(text, "--template-arg") for text in arguments.template_arg)}


def add_host_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts (found without flags on Cloud TPU and under Slurm)")
    for flag, kind, metavar, variable in (
        ("--coordinator", str, "HOST:PORT", "JAX_COORDINATOR_ADDRESS"),
        ("--processes", int, "N", "JAX_NUM_PROCESSES"),
        ("--process-id", int, "I", "JAX_PROCESS_ID"),
    ):
        group.add_argument(flag, type=kind, metavar=metavar, default=os.environ.get(variable), help=f"or ${variable}")


def add_teacher_url(parser: ArgumentParser) -> None:
    text = "a vLLM or SGLang server; --teacher then supplies only the tokenizer and template"
    parser.add_argument("--teacher-url", default="", metavar="URL", help=text)


def add_prompt_flags(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    source.add_argument("--data", metavar="FILE", help="a JSONL, JSON, Parquet, CSV or text file, or a hub data set")


def inputs(arguments: Namespace) -> list[str | Path]:
    """The files that a command reads, which its outputs must not replace."""
    given = {name: value for name, value in vars(arguments).items() if value}
    files: list[str | Path] = [given[name] for name in ("data", "responses") if name in given]
    files += [given[name].rpartition(":")[0] for name in ("task", "environment") if ".py:" in given.get(name, "")]
    for model in (given[name] for name in ("model", "base", "student", "teacher", "template") if name in given):
        files += [model] if location(model).is_file() else model_files(model)
    return files
