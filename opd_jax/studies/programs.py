"""A run's jitted programs, traced from shapes alone for the meshes that its plan chose."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from opd_jax.config import Config
from opd_jax.data.batch import empty_batch, spread
from opd_jax.objectives.inputs import FACTS
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.mesh import copies_mesh, row_shards, sharding
from opd_jax.parallel.storage import storage_dtype
from opd_jax.planning.abstract import AbstractModels
from opd_jax.rollouts.decode import abstract_cache, decode, empty_cache, fork, prefill
from opd_jax.rollouts.draw import Drawing
from opd_jax.rollouts.engine import blank_chunks, idle_slots
from opd_jax.rollouts.shape import SamplerShape
from opd_jax.rollouts.weights import abstract_copy, copy_part, layer_part, outer_part
from opd_jax.runs.parts import objective_of, optimizer_of
from opd_jax.teachers.interface import Scores
from opd_jax.teachers.local import WholeScores, forward
from opd_jax.teachers.served import ServedScores, blank_logprobs
from opd_jax.training.gradient import accumulate_gradients
from opd_jax.training.optimizer import apply_update


def _by_rows(tree: Any, mesh: Mesh) -> Any:
    def placed(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh, ("rows",), x.shape))

    return jax.tree.map(placed, tree)


def _vocabulary(models: AbstractModels) -> Vocabulary:
    """No tokenizer is read. This one has padding and two stop tokens, as real ones do."""
    rows = min(model.architecture.vocab_rows for model in models.all)
    return Vocabulary(rows - 1, rows, (0, 1))


def sampling_programs(config: Config, models: AbstractModels, shape: SamplerShape) -> dict[str, Any]:
    mesh = copies_mesh(models.student.mesh, shape.tensor)
    copy = abstract_copy(models.student, mesh)
    cache = abstract_cache(copy, shape)
    drawing = Drawing(_vocabulary(models), config.sampling.temperature, config.sampling.top_p)
    slots, seed = _by_rows(idle_slots(shape, shape.slots), mesh), np.int32(0)
    programs = {
        "copy": copy_part.trace(layer_part(models.student, 0), 0, mesh),
        "copy the rest": copy_part.trace(outer_part(models.student), 0, mesh),
        "prefill": prefill.trace(cache, copy, _by_rows(blank_chunks(shape, shape.table), mesh), shape),
        "fork": fork.trace(
            cache, copy.without_weights(), slots.tokens.update(shape=(shape.copies,)), slots.tokens, shape
        ),
        "decode": decode.trace(cache, copy, slots, seed, np.int32(1), shape, drawing),
    }
    if shape.dtype == "int8":  # which runs the model, to find its scales
        programs["empty"] = empty_cache.trace(copy, shape, drawing.vocabulary)
    if shape.tail and not config.environment.name:  # agents never use it
        few = _by_rows(idle_slots(shape, shape.tail), mesh)
        programs["tail"] = decode.trace(cache, copy, few, seed, np.int32(1), shape, drawing)
    return programs


def updating_programs(config: Config, models: AbstractModels, length: int) -> dict[str, Any]:
    student, objective, optimizer = models.student, objective_of(config), optimizer_of(config)
    on_host = empty_batch(row_shards(student.mesh), length)
    on_host = on_host._replace(facts={name: on_host.targets.astype(FACTS[name]) for name in objective.needs.facts})
    batch, programs = _by_rows(on_host, student.mesh), {}
    scores: Scores | None = None
    if models.largest_teacher and objective.needs.teacher:
        programs["score"] = forward.trace(models.largest_teacher, batch.teacher_inputs)
        scores = WholeScores(_by_rows(programs["score"].out_info, student.mesh), models.largest_teacher.head)
    elif objective.needs.teacher:
        listed = spread(on_host, [], blank_logprobs(0, config.loss.top_k, _vocabulary(models)))
        scores = ServedScores(_by_rows(listed, student.mesh))
    references = {
        name: WholeScores(_by_rows(forward.trace(model, batch.inputs).out_info, student.mesh), model.head)
        for name, model in models.references.items()
    }
    weights, narrow = student.trainable, student.shapes(storage_dtype(student.dtype))
    working = student.with_weights({name: narrow[name] for name in weights})
    programs["update"] = accumulate_gradients.trace(
        weights, working, batch, scores, objective, _vocabulary(models), remat=config.remat, references=references
    )
    changing = weights, optimizer.abstract_state(weights), weights if config.teacher.ema else None
    programs["apply"] = apply_update.trace(changing, weights, 1.0, 0.5, student.without_weights(), optimizer)
    return programs
