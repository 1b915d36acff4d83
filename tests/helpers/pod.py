"""Builds a run's programs at full size, with no weights and no accelerator, and describes them in JSON."""

import inspect
import json
import re
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import jax
from jax.experimental.pallas import tpu as pallas_tpu

import opd_jax
from opd_jax.parallel.chips import CHIPS
from opd_jax.parallel.devices import assuming
from opd_jax.parallel.mesh import make_mesh
from opd_jax.planning.abstract import abstract_models
from opd_jax.studies import compiler
from opd_jax.studies.plan import read_architectures
from opd_jax.studies.programs import sampling_programs, updating_programs

MOVES_NOTHING = ("parameter", "get-tuple-element", "tuple", "bitcast", "constant", "opt-barrier", "while")


def models_on(devices, config, plan):
    return abstract_models(config, read_architectures(config), make_mesh(**plan.mesh.model_dump(), devices=devices))


def describe(compiled):
    """The loops, the kernels, and the shape of every result that is written to memory."""
    text = compiled.as_text()
    fused = set(re.findall(r" fusion\(.*calls=%([\w.\-]+)", text))
    written, inside = set(), ""
    for line in text.splitlines():
        if header := re.match(r"(?:ENTRY )?%([\w.\-]+) \(", line):
            inside = header[1]
        found = re.match(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\(", line)
        if found and inside not in fused and found[3] not in MOVES_NOTHING:
            for sizes in re.findall(r"\w\[([\d,]+)\]", found[2]):
                written.add(("scatter" in found[1], *map(int, sizes.split(","))))
    loops = [line for line in text.splitlines() if " while(" in line]
    return {
        "open_loops": sum("known_trip_count" not in line for line in loops),
        "branches": text.count(" conditional("),
        "attention_calls": len(re.findall(r"custom-call\(.*paged_attention", text)),
        "expert_rows": [
            int(rows) for rows in re.findall(r"= \w+\[(\d+),\d+\]\S* custom-call\(.*experts\)*/pallas", text)
        ],
        "ragged_dots": text.count("ragged_dot"),
        "written": [{"in_place": scatter, "shape": shape} for scatter, *shape in written],
        "temporaries": compiled.memory_analysis().temp_size_in_bytes,
    }


def compile_sampler(config, plan, names):
    with compiler.absent_devices(plan.kind, plan.chips) as devices:
        programs = sampling_programs(config, models_on(devices, config, plan), plan.sampler.shape)
        return {name: describe(programs[name].lower().compile()) for name in names}


def compile_update(config, plan):
    """Scoring, the update and the optimizer's step, as `opd plan --compile` measures them."""
    with mock.patch.object(compiler, "program_bytes", wraps=compiler.program_bytes) as measured:
        peaks = compiler.measure(config, read_architectures(config), replace(plan, sampler=None), plan.kind, plan.chips)
    score, update, _ = (describe(*call.args) for call in measured.call_args_list)
    planned = plan.bytes_while("updating")
    return {"score": score, "update": update, "compiled": peaks["updating"], "planned": planned, "fits": plan.fits}


@contextmanager
def as_on_tpu(kind):
    """For lowering, in a process of its own. Pallas asks what chip the devices are, and they are CPUs."""
    name, info = CHIPS[kind].names[0], inspect.getmodule(pallas_tpu.TpuInfo)
    info.registry["cpu"] = lambda: pallas_tpu.get_tpu_info_for_chip(pallas_tpu.ChipVersion[f"TPU_{kind.upper()}"], 1)
    with assuming("tpu", device_kind=name):
        yield


def lower_for_tpu(config, plan):
    jax.config.update("jax_num_cpu_devices", plan.chips)
    with as_on_tpu(plan.kind):
        models = models_on(jax.devices(), config, plan)
        programs = sampling_programs(config, models, plan.sampler.shape) | updating_programs(
            config, models, plan.row_length
        )
        texts = {name: program.lower(lowering_platforms=("tpu",)).as_text() for name, program in programs.items()}
    return {
        name: sorted(set(re.findall(r"tpu_custom_call|ragged_dot|(?<=@)t?gmm|all_to_all", text)))
        for name, text in texts.items()
    }


def main(devices, overrides, *names):
    config = opd_jax.load_config("reasoning", json.loads(overrides))
    plan = opd_jax.plan(config, devices)
    if names == ("update",):
        result = compile_update(config, plan)
    else:
        result = compile_sampler(config, plan, names) if names else lower_for_tpu(config, plan)
    print(json.dumps(result | {"shape": plan.sampler.shape._asdict()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
