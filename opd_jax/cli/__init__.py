"""The `opd` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import Sequence

import opd_jax
from opd_jax.caches import pruned_cache, replace_damaged_programs
from opd_jax.cli.flags import split_overrides, workdir
from opd_jax.console import console, say
from opd_jax.errors import FAILED, USER_ERROR, Interrupted, UserError, is_temporary
from opd_jax.files import location

COMMANDS = ("train", "sample", "score", "eval", "export", "sweep", "report", "plan")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="opd", description="On-policy distillation of language models in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"opd_jax.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.configure(command)
    return execute(parser, argv)


def execute(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> int:
    """Calls the `run` that the arguments name, and returns the exit status."""
    try:
        rest, overrides = split_overrides(argv)
        arguments = parser.parse_args(rest)
        if overrides and "config" not in arguments:
            raise UserError(f"This command takes no --config.{next(iter(overrides))}.")
        arguments.overrides = overrides
        if "coordinator" in arguments:
            opd_jax.connect(arguments.coordinator, arguments.processes, arguments.process_id)
        _keep_compiled_programs(arguments)
        arguments.run(arguments)
    except Interrupted as stop:
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return _leave("Interrupted.", 130)
    except (UserError, OSError) as error:
        return _leave(f"error: {error}", FAILED if is_temporary(error) else USER_ERROR)
    except Exception:
        return _leave(traceback.format_exc(), FAILED)
    return 0


def _keep_compiled_programs(arguments: argparse.Namespace) -> None:
    """Only the first host writes the cache, so several hosts need it where all of them can read it."""
    import jax

    replace_damaged_programs()
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    if not jax.distributed.is_initialized():
        jax.config.update("jax_compilation_cache_dir", str(pruned_cache("compiled")))
    elif "workdir" in arguments and "config" in arguments:
        jax.config.update("jax_compilation_cache_dir", str(location(workdir(arguments)) / "compiled"))


def _leave(message: str, status: int) -> int:
    console.quiet = False
    say(message)
    # On the way out JAX waits for the other hosts, which may be waiting for this one, or gone.
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(status)
    return status
