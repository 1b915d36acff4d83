"""All that training changes, as one pytree: making it, applying a gradient to it, and restoring it."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from opd_jax.checkpoints import store
from opd_jax.models.model import Model, Weights, model_jit
from opd_jax.training.optimizer import Recipe


class State(NamedTuple):
    student: Model
    optimizer: optax.OptState
    follower: Model | None = None  # with `teacher.ema`, the teacher

    @property
    def items(self) -> dict[str, Weights]:
        """What a checkpoint holds."""
        items = {"weights": self.student.trainable, "optimizer": _named(self.optimizer)}
        return items | ({"teacher": self.follower.trainable} if self.follower else {})

    @property
    def consumed(self) -> bool:
        """Whether an update has taken its arrays."""
        return any(weight.is_deleted() for weight in self.student.trainable.values())


def initial_state(student: Model, optimizer: Recipe, follower: Model | None = None) -> State:
    def start(weights: Weights) -> optax.OptState:
        return _like(optimizer(1.0).init(weights), targets)

    targets = optimizer.abstract_state(student.trainable)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, targets)
    return State(student, jax.jit(start, out_shardings=shardings)(student.trainable), follower)


def apply_gradients(state: State, gradients: Weights, optimizer: Recipe, rate: float, ema: float = 0.0) -> State:
    """One optimizer step. Consumes `state` and `gradients`."""
    shell = state.student.without_weights()  # knows the shardings, and holds no donated array
    changing = state.student.trainable, state.optimizer, state.follower and state.follower.trainable
    weights, moments, average = _apply(changing, gradients, rate, ema, shell, optimizer)
    return State(state.student.with_weights(weights), moments, state.follower and state.follower.with_weights(average))


@functools.partial(model_jit, static_argnames="optimizer", donate_argnames="changing")
def _apply(changing: Any, gradients: Weights, rate: float, ema: float, shell: Model, optimizer: Recipe) -> Any:
    weights, moments, average = changing
    shapes = shell.shapes("float32")
    targets = optimizer.abstract_state({name: shapes[name] for name in weights})
    moments = jax.tree.map(_at_this_rate, moments, optimizer(rate).init(weights), is_leaf=_keeps_hyperparameters)
    updates, moments = optimizer(rate).update(gradients, moments, weights)
    weights = shell.constrain(optax.apply_updates(weights, updates))
    if average:
        average = shell.constrain(optax.incremental_update(weights, average, 1 - ema))
    return weights, _like(moments, targets), average


def _keeps_hyperparameters(node: Any) -> bool:
    return hasattr(node, "hyperparams")


def _at_this_rate(old: Any, fresh: Any) -> Any:
    """`optax.inject_hyperparams` reads the rate from its state, where it would stay as it was at the start."""
    return old._replace(hyperparams=fresh.hyperparams) if _keeps_hyperparameters(old) else old


def _like(tree: Any, targets: Any) -> Any:
    """With the same dtypes and shardings at every step, nothing compiles twice."""
    return jax.tree.map(
        lambda x, like: jax.lax.with_sharding_constraint(x.astype(like.dtype), like.sharding), tree, targets
    )


def restore_state(state: State, run: Path, step: int) -> State:
    """Frees each part of `state` before reading its saved form, so that resuming needs no more memory than training."""

    def read(item: str, like: Any) -> Any:
        return store.restore(run, step, item, store.released(like))

    student = state.student.with_weights(read("weights", state.student.trainable))
    follower = state.follower and state.follower.with_weights(read("teacher", state.follower.trainable))
    if store.read_metadata(run, step)["format_version"] == 1:  # it holds Adam's moments alone
        adam = read("optimizer", optax.tree.get(state.optimizer, "ScaleByAdamState"))
        return State(student, optax.tree.set(state.optimizer, ScaleByAdamState=adam), follower)
    named, saved = _named(state.optimizer), {}
    if named:  # plain SGD keeps nothing
        saved = read("optimizer", named)
    leaves, structure = jax.tree.flatten(state.optimizer)
    restored = [
        jax.random.wrap_key_data(saved[name], impl=jax.random.key_impl(leaf)) if _is_key(leaf) else saved[name]
        for name, leaf in zip(named, leaves, strict=True)
    ]
    return State(student, jax.tree.unflatten(structure, restored), follower)


def _named(tree: Any) -> Weights:
    """Any optimizer's state as a flat dict of plain arrays, in the order of its leaves."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
