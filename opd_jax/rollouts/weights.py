"""The sampler's own copy of a model: on its own mesh, in the computation dtype, with an array for each layer."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from opd_jax.models.model import Model, Weights
from opd_jax.parallel.storage import from_storage, storage_dtype, to_storage


def abstract_copy(model: Model, mesh: Mesh) -> Model:
    """With shapes for weights. Its block is all the layers, so the same decoder runs it."""
    spec = model.architecture
    unrolled = replace(spec, block=spec.block * spec.repeats, repeats=1)
    copy = replace(model, weights={}, architecture=unrolled, mesh=mesh)
    return copy.with_weights(copy.shapes(storage_dtype(model.dtype)))


def is_own_copy(model: Model) -> bool:
    """Whether it can be sampled as it is, at no cost in memory."""
    stored = storage_dtype(model.dtype)
    converted = all(weight.dtype == stored for weight in model.weights.values())
    return converted and model.architecture.repeats == 1 and model.mesh.size == 1


@functools.partial(jax.jit, static_argnames="mesh")
def sampling_copy(model: Model, mesh: Mesh) -> Model:
    """Made once a call, so that nothing is gathered, converted or sliced for every token."""
    converted = model.constrain({name: _stored(x, model.dtype) for name, x in model.weights.items()})
    copy, weights, done = abstract_copy(model, mesh), Weights(), Weights()
    for name, stack in converted.items():
        for own, layer in _layers(model, name, stack):
            # A weight is gathered whole, then split anew. Unless each waits for the last, XLA gathers all at once.
            layer, done = jax.lax.optimization_barrier((layer, done))
            weights |= done
            done = copy.constrain({own: layer})
    return copy.with_weights(weights | done)


def into_own_copy(model: Model) -> Model:
    """Consumes a model on one device, a weight at a time, so that it is never there twice."""
    weights = Weights()
    while model.weights:
        name, weight = model.weights.popitem()
        weights.update(_layers(model, name, _stored(weight, model.dtype)))
        jax.block_until_ready(weights)
    return abstract_copy(model, model.mesh).with_weights(weights)


def _stored(weight: Array, dtype: str) -> Array:
    return to_storage(from_storage(weight).astype(dtype))


def _layers(model: Model, name: str, weight: Array) -> Iterator[tuple[str, Array]]:
    if not name.startswith("block."):
        yield name, weight
        return
    _, place, rest = name.split(".", 2)
    for repeat, layer in enumerate(jnp.split(weight, len(weight))):
        yield f"block.{repeat * len(model.architecture.block) + int(place)}.{rest}", layer
