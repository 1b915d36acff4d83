"""Declaring a parameter: its shape, logical axes, initialiser and kind, in one place."""

import enum
import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer

from opd_jax.parallel.mesh import Axes


class Kind(enum.Enum):
    MATRIX = enum.auto()  # tokens are multiplied by it, so it counts in FLOPs and takes weight decay
    ADAPTER = enum.auto()  # a LoRA matrix. With an adapter, only these are trained
    VECTOR = enum.auto()  # a norm, a bias or the like


def declare(shape: tuple[int, ...], kind: Kind, initialiser: Initializer, axes: Axes = ()) -> nnx.Param:
    """It holds only a shape. `Model` supplies the array, which `initialise.py` draws or a checkpoint holds."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), kind=kind, initialiser=initialiser, axes=axes)


# Equal initialisers must be one object, or equal layers would each be traced.
normal = functools.cache(jax.nn.initializers.normal)
constant = functools.cache(jax.nn.initializers.constant)
