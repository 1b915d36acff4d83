"""Estimates scoring and the update on an H100, with XLA's compiler for it and no GPU.

make estimate [ARGS="small lora --largest 20"]
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
from hlo_time import estimate, largest
from random_models import MODELS, with_layers

from opd_jax import load_config
from opd_jax.files import write_json
from opd_jax.models.architecture import normalise_config, read_architecture
from opd_jax.parallel.devices import divide_up, tiles
from opd_jax.parallel.mesh import make_mesh
from opd_jax.planning.abstract import Architectures, Named, abstract_models
from opd_jax.studies.compiler import absent_devices
from opd_jax.studies.programs import updating_programs


class Case(NamedTuple):
    student: str
    teacher: str
    rank: int = 0
    layers: int = 0  # 0 is all
    tokens: int = 4096
    remat: bool = False
    program: str = "update"


CASES = {
    "score": Case("8B", "8B", program="score"),
    "lora": Case("8B", "8B", rank=32),
    "small": Case("0.6B", "8B"),
    "long": Case("8B", "8B", layers=8, tokens=16384, remat=True),
    "hybrid": Case("3.5-9B", "3.5-9B", rank=32, layers=8),
    "experts": Case("30B-A3B", "30B-A3B", layers=4),
}


def compiled_text(case: Case) -> tuple[str, int]:
    """And the number of chunks that the head takes."""
    student, teacher = (
        read_architecture(normalise_config(with_layers(MODELS[name], case.layers))) for name in case[:2]
    )
    config = load_config("distill", {"lora.rank": case.rank, "remat": case.remat})
    with absent_devices("h100", 1) as devices:
        models = abstract_models(
            config,
            Architectures(Named("student", student), [Named("teacher", teacher)], {}),
            make_mesh(devices=devices),
        )
        program = updating_programs(config, models, case.tokens)[case.program]
        return program.lower().compile().as_text(), divide_up(case.tokens, tiles().head)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default, all")
    parser.add_argument("--largest", type=int, default=0, help="list so many of the largest items of the rest")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    arguments, results = parser.parse_args(), {}
    for name in arguments.cases or CASES:
        text, turns = compiled_text(CASES[name])
        results[name] = {key: round(value, 1) for key, value in estimate(text, turns).items()}
        print(f"{name}: {results[name]}", *largest(text, turns, arguments.largest), sep="\n", flush=True)
    if arguments.out:
        write_json(arguments.out, {"jax": jax.__version__, "milliseconds": results})


if __name__ == "__main__":
    main()
