"""Compiles the steps for real architectures from abstract shapes, on simulated devices. Prints JSON."""

import json
import math
import re
import sys
from collections import Counter

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

import opd_jax
from opd_jax.checkpoints.resolve import resolve_architecture
from opd_jax.data.batch import empty_batch
from opd_jax.models.model import Model
from opd_jax.objectives.losses import Objective
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.devices import assuming
from opd_jax.parallel.mesh import ROW_AXES, make_mesh, row_shards, sharding
from opd_jax.rollouts.decode import Queue, decode, start_decoding
from opd_jax.teachers.local import Scores, _score
from opd_jax.training.optimizer import _apply
from opd_jax.training.update import accumulate_gradients


def steps(config, plan, attention):
    """Each step, traced for the shapes that `plan` chose."""
    mesh = make_mesh(plan.mesh.data, plan.mesh.fsdp, plan.mesh.tensor)

    def model(name, storage):
        empty = Model({}, resolve_architecture(name), None, config.dtype, mesh, attention)
        return empty.with_weights(empty.shapes(storage))

    def like(tree, *axes):
        where = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), tree)

    student, teacher = model(config.student.model, "float32"), model(config.teacher.model, config.dtype)
    rows = student.architecture.vocab_rows
    vocabulary, weights = Vocabulary(rows - 200, rows, (1, 2)), student.weights
    batch = like(empty_batch(row_shards(mesh), plan.row_length), ROW_AXES)
    hidden, logprobs = like(_score.eval_shape(teacher, batch, 1.0, vocabulary, True), ROW_AXES)
    moments = optax.ScaleByAdamState(like(np.int32(0)), weights, weights)

    column = np.zeros(config.batch.prompts * config.batch.samples_per_prompt, np.int32)
    prompts = np.zeros((len(column), config.data.max_prompt_tokens), np.int32)
    queue = like(Queue(prompts, column, column > 0, column, column), ROW_AXES)
    settings = config.sampling.model_copy(update={"slots": plan.slots})
    copy = student.with_weights(student.shapes(config.dtype, ROW_AXES))
    state = start_decoding.eval_shape(copy, queue, settings)
    caches = jax.tree.map(
        lambda x: x.update(sharding=sharding(mesh, (None, "rows", "heads"), x.shape)), (state.prefilled, state.cache)
    )
    state = like(state, ROW_AXES)._replace(prefilled=caches[0], cache=caches[1])
    scores = Scores(hidden, teacher.head, logprobs)
    replicated = [
        name for each in (student, teacher) for name, x in each.weights.items() if x.sharding.is_fully_replicated
    ]
    return replicated, {
        "decode": decode.trace(state, copy, queue, jax.random.key(0), vocabulary, settings),
        "score": _score.trace(teacher, batch, 1.0, vocabulary, True),
        "update": accumulate_gradients.trace(
            weights, student, batch, scores, Objective(), vocabulary, remat=config.remat
        ),
        "apply": _apply.trace(weights, moments, weights, 1.0, 1.0, student.replace(weights={}), config.optimizer),
    }


def main(platform, devices, overrides):
    config = opd_jax.load_config("distill", json.loads(overrides))
    plan = opd_jax.plan(config, devices)
    jax.config.update("jax_num_cpu_devices", plan.chips)
    result = {"plan": plan.memory, "peak": plan.peak, "length": plan.row_length}
    with assuming("tpu" if platform == "tpu" else "gpu"):
        result["replicated"], traced = steps(config, plan, "splash" if platform == "tpu" else "blockwise")
        for name, step in traced.items():
            lowered = step.lower(lowering_platforms=(platform,))
            result[name] = {"kernels": Counter(re.findall(r"tpu_custom_call|ragged_dot", lowered.as_text()))}
            if platform == "cpu":
                compiled = lowered.compile()
                memory, text = compiled.memory_analysis(), compiled.as_text()
                shapes = {tuple(map(int, shape.split(","))) for shape in re.findall(r"f32\[([\d,]+)\]", text)}
                result[name] |= {
                    "arguments": memory.argument_size_in_bytes,
                    "temporaries": memory.temp_size_in_bytes,
                    "shapes": sorted(shapes, key=math.prod, reverse=True),
                    "gathered": re.findall(r"= f32\[([\d,]+)\]\S* all-gather", text),
                }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
