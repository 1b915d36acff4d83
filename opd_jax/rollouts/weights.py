"""The sampler's copy of a model: on its own mesh, in the computation dtype, with an array for each layer.

Its q, k and v are one matrix, and so are gate and up.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from opd_jax.models.layers import JOINED, joined_parts
from opd_jax.models.model import Model, Weights
from opd_jax.parallel.storage import storage_dtype, stored_as


def abstract_copy(model: Model, mesh: Mesh, joined: bool = True) -> Model:
    """With shapes for weights. Its block is all the layers, so the same decoder runs it."""
    spec = model.architecture
    unrolled = replace(spec, block=spec.block * spec.repeats, repeats=1)
    copy = replace(model.without_weights(), architecture=unrolled, mesh=mesh, joined=joined * mesh.shape["tensor"])
    return copy.with_weights(copy.shapes(storage_dtype(model.dtype)))


def lends_frozen(model: Model) -> bool:
    """On one device the frozen weights move into the copy and back, so that they are in memory once."""
    return model.mesh.size == 1 and bool(model.frozen) and model.own.keys() <= model.adapter_shapes(model.dtype).keys()


@contextmanager
def sampling_copy(model: Model, mesh: Mesh) -> Iterator[Model]:
    """Made once a call, so that nothing is gathered, converted or sliced for every token.

    Meanwhile, no model that stands on the same frozen weights can be used.
    """
    if not lends_frozen(model):
        yield copy_weights(model, mesh)
        return
    adapter = copy_weights(replace(model, frozen={}), mesh)
    stacks, lent = [name for name in model.frozen if name.startswith("block.")], Weights()
    groups = _groups(model, mesh, [layer for name in stacks for layer in _layer_names(model, name)])
    shapes = abstract_copy(model, mesh, joined=False).weights
    try:
        for name in stacks:
            _exchange(model.frozen, [name], lent, _layer_names(model, name), _unstack)
        for name, members in groups.items():
            if members != [name]:
                _exchange(lent, members, lent, [name], _concatenate)
        yield replace(adapter, own=adapter.own | model.frozen, frozen=lent)
    finally:
        for name, members in groups.items():
            if members != [name] and name in lent:
                sizes = tuple(shapes[member].shape[1] for member in members)
                _exchange(lent, [name], lent, members, functools.partial(_split, sizes=sizes))
        for name in stacks:
            if name not in model.frozen:
                _exchange(lent, _layer_names(model, name), model.frozen, [name], _stack)


def _exchange(source: Weights, old: list[str], target: Weights, new: list[str], convert: Callable) -> None:
    """Replaces some arrays with those that are made of them. It waits, or many would be in memory twice."""
    target.update(zip(new, jax.block_until_ready(convert(*(source[name] for name in old))), strict=True))
    for name in old:
        del source[name]


@jax.jit
def _unstack(stack: Array) -> list[Array]:
    return jnp.split(stack, len(stack))


@jax.jit
def _stack(*layers: Array) -> list[Array]:
    return [jnp.concatenate(layers)]


@jax.jit
def _concatenate(*members: Array) -> list[Array]:
    return [jnp.concatenate(members, axis=1)]


@functools.partial(jax.jit, static_argnames="sizes")
def _split(joined: Array, sizes: tuple[int, ...]) -> list[Array]:
    return jnp.split(joined, np.cumsum(sizes[:-1]), axis=1)


def copy_weights(model: Model, mesh: Mesh) -> Model:
    """A layer at a time. On its way to the other mesh a weight is gathered whole, and one program would gather many."""
    spec = model.architecture
    weights = copy_part(outer_part(model), 0, mesh)
    for place in range(len(spec.block)):
        stacks = layer_part(model, place)
        for repeat in range(spec.repeats):
            own = f"block.{repeat * len(spec.block) + place}."
            weights |= {name.replace("block.0.", own): x for name, x in copy_part(stacks, repeat, mesh).items()}
    return abstract_copy(model, mesh).without_weights().with_weights(weights)


def outer_part(model: Model) -> Model:
    """With only the weights outside the layers."""
    outer = {name: x for name, x in model.weights.items() if not name.startswith("block.")}
    return layer_part(model, 0).without_weights().with_weights(outer)


def layer_part(model: Model, place: int) -> Model:
    """With only the stacks at this place of its block, as if that were the whole block."""
    spec, own = model.architecture, f"block.{place}."
    stacks = {name.replace(own, "block.0."): x for name, x in model.weights.items() if name.startswith(own)}
    return replace(model, own=stacks, frozen={}, architecture=replace(spec, block=(spec.block[place],), repeats=1))


@functools.partial(jax.jit, static_argnames="mesh")
def copy_part(part: Model, repeat: int, mesh: Mesh) -> Weights:
    def converted(name: str, x: Array) -> Array:
        return stored_as(jax.lax.dynamic_slice_in_dim(x, repeat, 1) if name.startswith("block.") else x, part.dtype)

    apart = abstract_copy(part, mesh, joined=False)
    pieces = apart.constrain(part.constrain({name: converted(name, x) for name, x in part.weights.items()}))
    groups = _groups(part, mesh, list(pieces))
    joined = {name: pieces[name] if [name] == groups[name] else _join(name, pieces, apart) for name in groups}
    return abstract_copy(part, mesh).constrain(joined)


def _layer_names(model: Model, stack: str) -> list[str]:
    _, place, rest = stack.split(".", 2)
    period = len(model.architecture.block)
    return [f"block.{repeat * period + int(place)}.{rest}" for repeat in range(model.architecture.repeats)]


def _members(name: str) -> list[str]:
    """The weights that a joined one stands for."""
    for joined, members in JOINED.items():
        if f".{joined}." in name:
            return [name.replace(joined, member) for member in members]
    return [name]


def _groups(model: Model, mesh: Mesh, names: list[str]) -> dict[str, list[str]]:
    """Each of the copy's weights that is made of some of these."""
    present = set(names)
    groups = {name: [each for each in _members(name) if each in present] for name in abstract_copy(model, mesh).weights}
    return {name: members for name, members in groups.items() if members}


def _join(name: str, pieces: Weights, apart: Model) -> Array:
    """Joined adapters are one of a higher rank, whose B is zero outside each member's own block."""
    members = _members(name)
    present = [member for member in members if member in pieces]
    if name.endswith("lora_A"):
        return jnp.concatenate([pieces[member] for member in present], axis=1)
    sizes = [apart.own[member.rpartition(".")[0] + ".weight"].shape[1] for member in members]
    if name.endswith("lora_B"):
        like = pieces[present[0]]

        def block(row: str, size: int, column: str) -> Array:
            return pieces[row] if row == column else jnp.zeros((1, size, like.shape[2]), like.dtype)

        rows = zip(members, sizes, strict=True)
        pieces = {row: jnp.concatenate([block(row, size, column) for column in present], 2) for row, size in rows}
    parts = joined_parts(sizes, apart.mesh.shape["tensor"])
    shares = [pieces[member].reshape(1, parts, -1, *pieces[member].shape[2:]) for member in members]
    return jnp.concatenate(shares, axis=2).reshape(1, sum(sizes), *shares[0].shape[3:])
