"""The optimizer's update, and the state that it changes."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

from opd_jax import extensions
from opd_jax.errors import UserError
from opd_jax.models.model import Model, Weights, model_jit
from opd_jax.training.built_in_optimizers import OPTIMIZERS
from opd_jax.training.examples import SamplingState


@dataclass(frozen=True)
class OptimizerSpec:
    """Makes the transformation for a given rate. The rate is traced, so that all rates share a program."""

    maker: extensions.Extension
    options: str  # as JSON, which can be hashed
    clip_norm: float

    @classmethod
    def of(cls, name: str, options: dict[str, Any], shorthands: dict[str, Any], clip_norm: float) -> Self:
        """`shorthands` are the options that were given as settings of their own."""
        maker = extensions.find(name, "optimizer", OPTIMIZERS)
        spec = cls(maker, json.dumps(maker.check_options("optimizer", options, shorthands)), clip_norm)
        with extensions.reporting(f"The optimizer {name} cannot be used"):
            if not maker.parameters:
                raise UserError("its first parameter should be the learning rate.")
            jax.eval_shape(lambda rate: spec(rate) and None, 1.0)
        return spec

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


class State(NamedTuple):
    """All that training changes."""

    student: Model
    optimizer: optax.OptState
    ema_teacher: Model | None = None  # with `teacher.ema`, the teacher
    sampling: SamplingState = SamplingState()

    @property
    def consumed(self) -> bool:
        """Whether an update has taken its arrays."""
        return any(weight.is_deleted() for weight in self.student.trainable.values())


def initial_state(student: Model, optimizer: OptimizerSpec, ema_teacher: Model | None = None) -> State:
    def start(weights: Weights) -> optax.OptState:
        return _cast_and_shard(optimizer(1.0).init(weights), targets)

    targets = optimizer.abstract_state(student.trainable)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, targets)
    return State(student, jax.jit(start, out_shardings=shardings)(student.trainable), ema_teacher)


def apply_gradients(state: State, gradients: Weights, optimizer: OptimizerSpec, rate: float, ema: float = 0.0) -> State:
    """One optimizer step. Consumes `state` and `gradients`."""
    weightless = state.student.without_weights()  # knows the shardings, and holds no donated array
    donated = state.student.trainable, state.optimizer, state.ema_teacher and state.ema_teacher.trainable
    weights, moments, average = apply_update(donated, gradients, rate, ema, weightless, optimizer)
    ema_teacher = state.ema_teacher and state.ema_teacher.with_weights(average)
    return State(state.student.with_weights(weights), moments, ema_teacher, state.sampling)


@functools.partial(model_jit, static_argnames="optimizer", donate_argnames="donated")
def apply_update(
    donated: Any, gradients: Weights, rate: float, ema: float, weightless: Model, optimizer: OptimizerSpec
) -> Any:
    weights, moments, average = donated
    shapes = weightless.shapes("float32")
    targets = optimizer.abstract_state({name: shapes[name] for name in weights})
    moments = jax.tree.map(_at_this_rate, moments, optimizer(rate).init(weights), is_leaf=_keeps_hyperparameters)
    updates, moments = optimizer(rate).update(gradients, moments, weights)
    weights = weightless.constrain(optax.apply_updates(weights, updates))
    if average:
        average = weightless.constrain(optax.incremental_update(weights, average, 1 - ema))
    return weights, _cast_and_shard(moments, targets), average


def _keeps_hyperparameters(node: Any) -> bool:
    return hasattr(node, "hyperparams")


def _at_this_rate(old: Any, fresh: Any) -> Any:
    """`optax.inject_hyperparams` reads the rate from its state, where it would stay as it was at the start."""
    return old._replace(hyperparams=fresh.hyperparams) if _keeps_hyperparameters(old) else old


def _cast_and_shard(tree: Any, targets: Any) -> Any:
    """With the same dtypes and shardings at every step, nothing compiles twice."""
    return jax.tree.map(
        lambda x, like: jax.lax.with_sharding_constraint(x.astype(like.dtype), like.sharding), tree, targets
    )


norm_of = jax.jit(optax.tree.norm)
