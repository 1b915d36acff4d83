"""The sampler's own copy of a model: on its own mesh, in the computation dtype, with an array for each layer."""

import functools
from dataclasses import replace

import jax
from jax.sharding import Mesh

from opd_jax.models.model import Model, Weights
from opd_jax.parallel.storage import storage_dtype, to_storage


def abstract_copy(model: Model, mesh: Mesh) -> Model:
    """With shapes for weights. Its block is all the layers, so the same decoder runs it."""
    spec = model.architecture
    unrolled = replace(spec, block=spec.block * spec.repeats, repeats=1)
    copy = replace(model, weights={}, architecture=unrolled, mesh=mesh)
    return copy.with_weights(copy.shapes(storage_dtype(model.dtype)))


@functools.partial(jax.jit, static_argnames="mesh")
def sampling_copy(model: Model, mesh: Mesh) -> Model:
    """Made once a call, so that nothing is gathered, converted or sliced for every token."""
    period, weights = len(model.architecture.block), Weights()
    converted = model.constrain({name: to_storage(x.astype(model.dtype)) for name, x in model.weights.items()})
    for name, weight in converted.items():
        if not name.startswith("block."):
            weights[name] = weight
            continue
        _, place, rest = name.split(".", 2)
        for repeat in range(len(weight)):
            weights[f"block.{repeat * period + int(place)}.{rest}"] = weight[repeat : repeat + 1]
    copy = abstract_copy(model, mesh)
    return copy.with_weights(copy.constrain(weights))
