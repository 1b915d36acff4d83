"""New weights, from each parameter's own initialiser. They are the same on any mesh."""

from collections.abc import Mapping
from dataclasses import replace

import jax
from flax import nnx
from jaxtyping import PRNGKeyArray

from opd_jax.kernels.table import Kernels
from opd_jax.models.architecture import Architecture, Lora
from opd_jax.models.layers import Blueprint
from opd_jax.models.model import Model, Weights, WeightShapes, parameters_of


def random_weights(architecture: Architecture, deviation: float, seed: int, targets: WeightShapes) -> Weights:
    """To train from scratch, as transformers starts a model."""
    declared = parameters_of(Blueprint(architecture, None, "float32", Kernels(), deviation=deviation))
    return _draw(declared, dict(sorted(targets.items())), seed)


def add_adapter(model: Model, lora: Lora, seed: int) -> Model:
    """Adds a float32 adapter that changes nothing yet."""
    model = replace(model, lora=lora)
    return model.with_weights(_draw(model.declared, model.adapter_shapes("float32"), seed))


def _draw(declared: Mapping[str, nnx.Param], targets: WeightShapes, seed: int) -> Weights:
    def draw_all(key: PRNGKeyArray) -> Weights:
        keys = dict(zip(targets, jax.random.split(key, len(targets)), strict=True))
        return {name: declared[name].initialiser(keys[name], x.shape).astype(x.dtype) for name, x in targets.items()}

    return jax.jit(draw_all, out_shardings={name: x.sharding for name, x in targets.items()})(jax.random.key(seed))
