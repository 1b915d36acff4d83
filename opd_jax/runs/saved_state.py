"""The training state, as a checkpoint holds it."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from opd_jax.checkpoints import store
from opd_jax.models.model import Weights
from opd_jax.training.examples import SamplingState, Unfinished
from opd_jax.training.optimizer import State


def to_checkpoint(state: State) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its items, and what it adds to the metadata."""
    items: dict[str, Any] = {"weights": state.student.trainable, "optimizer": _named(state.optimizer)}
    if state.ema_teacher:
        items["teacher"] = state.ema_teacher.trainable
    sampling, shapes = state.sampling, {}
    if sampling.in_flight:
        items["rollouts"] = _joined(sampling)
        shapes = {name: [array.shape, array.dtype.name] for name, array in items["rollouts"].items()}
    described = {"batches_read": sampling.batches_read, "mean_length": sampling.mean_length, "rollouts": shapes}
    return items, {"sampling": described}


def _joined(sampling: SamplingState) -> dict[str, np.ndarray]:
    """The rollouts in flight, end to end. Padded to a power of two, as their checksum is compiled for each size."""
    arrays = {"index": np.array([[*key, len(each.tokens)] for key, each in sampling.in_flight.items()], np.int32)}
    for name, parts in zip(Unfinished._fields, zip(*sampling.in_flight.values(), strict=True), strict=True):
        joined = np.concatenate(parts)
        arrays[name] = np.pad(joined, (0, (1 << len(joined).bit_length()) - len(joined)))
    return arrays


def _restore_sampling(state: State, run: Path, step: int) -> SamplingState:
    described = store.read_metadata(run, step).get("sampling")
    if described is None:  # earlier releases handed nothing on
        return state.sampling
    in_flight = {}
    if described["rollouts"]:
        whole = NamedSharding(state.student.mesh, PartitionSpec())
        targets = {name: jax.ShapeDtypeStruct(*like, sharding=whole) for name, like in described["rollouts"].items()}
        arrays = jax.device_get(store.restore(run, step, "rollouts", targets))
        for (batch, number, length), end in zip(arrays["index"].tolist(), arrays["index"][:, 2].cumsum(), strict=True):
            in_flight[batch, number] = Unfinished(*(arrays[name][end - length : end] for name in Unfinished._fields))
    return SamplingState(in_flight, described["batches_read"], described["mean_length"])


def restore_state(state: State, run: Path, step: int) -> State:
    """Frees each part of `state` before reading its saved form, so that resuming needs no more memory than training."""

    def read(item: str, like: Any) -> Any:
        return store.restore(run, step, item, store.released(like))

    student = state.student.with_weights(read("weights", state.student.trainable))
    ema_teacher = state.ema_teacher and state.ema_teacher.with_weights(read("teacher", state.ema_teacher.trainable))
    sampling = _restore_sampling(state, run, step)
    if store.read_metadata(run, step)["format_version"] == 1:  # it holds Adam's moments alone
        adam = read("optimizer", optax.tree.get(state.optimizer, "ScaleByAdamState"))
        return State(student, optax.tree.set(state.optimizer, ScaleByAdamState=adam), ema_teacher, sampling)
    named, saved = _named(state.optimizer), {}
    if named:  # plain SGD keeps nothing
        saved = read("optimizer", named)
    leaves, structure = jax.tree.flatten(state.optimizer)
    restored = [
        jax.random.wrap_key_data(saved[name], impl=jax.random.key_impl(leaf)) if _is_key(leaf) else saved[name]
        for name, leaf in zip(named, leaves, strict=True)
    ]
    return State(student, jax.tree.unflatten(structure, restored), ema_teacher, sampling)


def _named(tree: Any) -> Weights:
    """Any optimizer's state as a flat dict of plain arrays, in the order of its leaves."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
