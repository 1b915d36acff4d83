"""The training state, as a checkpoint holds it."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

from opd_jax.checkpoints import store
from opd_jax.models.model import Weights
from opd_jax.training.optimizer import State


def items_of(state: State) -> dict[str, Weights]:
    items = {"weights": state.student.trainable, "optimizer": _named(state.optimizer)}
    return items | ({"teacher": state.ema_teacher.trainable} if state.ema_teacher else {})


def restore_state(state: State, run: Path, step: int) -> State:
    """Frees each part of `state` before reading its saved form, so that resuming needs no more memory than training."""

    def read(item: str, like: Any) -> Any:
        return store.restore(run, step, item, store.released(like))

    student = state.student.with_weights(read("weights", state.student.trainable))
    ema_teacher = state.ema_teacher and state.ema_teacher.with_weights(read("teacher", state.ema_teacher.trainable))
    if store.read_metadata(run, step)["format_version"] == 1:  # it holds Adam's moments alone
        adam = read("optimizer", optax.tree.get(state.optimizer, "ScaleByAdamState"))
        return State(student, optax.tree.set(state.optimizer, ScaleByAdamState=adam), ema_teacher)
    named, saved = _named(state.optimizer), {}
    if named:  # plain SGD keeps nothing
        saved = read("optimizer", named)
    leaves, structure = jax.tree.flatten(state.optimizer)
    restored = [
        jax.random.wrap_key_data(saved[name], impl=jax.random.key_impl(leaf)) if _is_key(leaf) else saved[name]
        for name, leaf in zip(named, leaves, strict=True)
    ]
    return State(student, jax.tree.unflatten(structure, restored), ema_teacher)


def _named(tree: Any) -> Weights:
    """Any optimizer's state as a flat dict of plain arrays, in the order of its leaves."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
