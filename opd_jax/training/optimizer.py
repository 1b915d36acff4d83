"""Optimizers and their schedule. The built-in ones are written as a user's would be: rate and options in, optax out."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

from opd_jax import extensions
from opd_jax.config import Optimizer
from opd_jax.errors import UserError
from opd_jax.models.model import Weights, is_matrix


def adamw(
    learning_rate: float, beta1: float = 0.9, beta2: float = 0.95, epsilon: float = 1e-8, weight_decay: float = 0.0
) -> optax.GradientTransformation:
    return optax.adamw(learning_rate, beta1, beta2, epsilon, weight_decay=weight_decay, mask=_matrices)


def muon(
    learning_rate: float,
    momentum: float = 0.95,
    beta1: float = 0.9,
    beta2: float = 0.95,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> optax.GradientTransformation:
    """Orthogonalises each layer's and expert's matrix on its own. Embeddings, heads and norms get Adam."""

    def axes(weights: Weights) -> dict[str, Any]:
        last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
        return {name: last_two if name.startswith("block.") and is_matrix(name) else None for name in weights}

    # Updates of about the size of Adam's, so that one rate suits both parts.
    direction = optax.contrib.muon(
        1.0,
        beta=momentum,
        eps=epsilon,
        adam_b1=beta1,
        adam_b2=beta2,
        muon_weight_dimension_numbers=axes,
        consistent_rms=0.2,
    )
    return optax.chain(direction, optax.add_decayed_weights(-weight_decay, _matrices), optax.scale(learning_rate))


def adafactor(learning_rate: float, decay_rate: float = 0.8, weight_decay: float = 0.0) -> optax.GradientTransformation:
    """Not scaled by the weights' size, which for a new adapter is zero."""
    return optax.adafactor(
        learning_rate,
        decay_rate=decay_rate,
        multiply_by_parameter_scale=False,
        weight_decay_rate=learning_rate * weight_decay,
        weight_decay_mask=_matrices,
    )


def _matrices(weights: Weights) -> dict[str, bool]:
    return {name: is_matrix(name) for name in weights}


OPTIMIZERS: dict[str, Any] = {"adamw": adamw, "muon": muon, "adafactor": adafactor}
SHORTHANDS = ("beta1", "beta2", "epsilon", "weight_decay")  # options of the built-in ones that are settings too


@dataclass(frozen=True)
class Recipe:
    """Makes the transformation for a given rate. The rate is traced, so that all rates share a program."""

    maker: extensions.Extension
    options: str  # as JSON, which can be hashed
    clip_norm: float

    @classmethod
    def of(cls, settings: Optimizer) -> Self:
        maker = extensions.find(settings.name, "optimizer", OPTIMIZERS)
        options = maker.check_options("optimizer", settings.options, settings.changed(*SHORTHANDS))
        recipe = cls(maker, json.dumps(options), settings.clip_norm)
        with extensions.reporting(f"The optimizer {settings.name} cannot be used"):
            if not maker.parameters:
                raise UserError("its first parameter should be the learning rate.")
            jax.eval_shape(lambda rate: recipe(rate) and None, 1.0)
        return recipe

    def __call__(self, rate: Any) -> optax.GradientTransformation:
        options = json.loads(self.options)
        if self.maker.takes("learning_rate"):
            transformation = self.maker.function(learning_rate=rate, **options)
        else:
            transformation = self.maker.function(rate, **options)
        if not isinstance(transformation, optax.GradientTransformation):
            raise UserError(f"it should return an optax transformation, not {transformation!r:.80}.")
        clip = optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity()
        return optax.chain(clip, transformation)

    def abstract_state(self, trainable: Mapping[str, Any]) -> Any:
        """Whatever is kept for a weight, in that weight's shape, is sharded as it is. The rest is replicated."""
        mesh = next(iter(trainable.values())).sharding.mesh

        def place(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            owners = [trainable[key.key] for key in path if getattr(key, "key", None) in trainable]
            like = [weight.sharding for weight in owners if weight.shape == leaf.shape]
            where = like[0] if like else NamedSharding(mesh, PartitionSpec())
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where)

        shapes = {name: jax.ShapeDtypeStruct(weight.shape, weight.dtype) for name, weight in trainable.items()}
        return jax.tree.map_with_path(place, jax.eval_shape(self(1.0).init, shapes))


def abstract_state(settings: Optimizer, trainable: Mapping[str, Any]) -> Any:
    return Recipe.of(settings).abstract_state(trainable)


def learning_rate(settings: Optimizer, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1. No step has a rate of zero."""
    warmup, rest = settings.warmup_steps, max(1, steps - settings.warmup_steps)
    decay = {
        "constant": optax.constant_schedule(1.0),
        "linear": optax.linear_schedule(1.0, 0.0, rest),
        "cosine": optax.cosine_decay_schedule(1.0, rest),
    }[settings.schedule]
    share = step / warmup if step <= warmup else float(decay(step - 1 - warmup))
    return settings.learning_rate * share
