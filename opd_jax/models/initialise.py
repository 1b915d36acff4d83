"""Random weights, to train from scratch."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from opd_jax.models.architecture import Architecture
from opd_jax.models.model import Weights, WeightShapes


def random_weights(architecture: Architecture, deviation: float, seed: int, targets: WeightShapes) -> Weights:
    """As transformers starts a model: normal matrices, norms that scale by 1, and no bias. The same on any mesh."""

    def draw(key: PRNGKeyArray, name: str, shape: tuple[int, ...]) -> Array:
        if name.endswith(("linear_attn.norm.weight", "dt_bias")):
            return jnp.ones(shape)
        if name.endswith("norm.weight"):
            return jnp.full(shape, 1.0 - architecture.family.norm_offset)
        if name.endswith("bias"):
            return jnp.zeros(shape)
        if name.endswith("A_log"):
            return jnp.log(jax.random.uniform(key, shape, minval=0.01, maxval=16))
        return deviation * jax.random.normal(key, shape)

    def draw_all(key: PRNGKeyArray) -> Weights:
        keys = dict(zip(sorted(targets), jax.random.split(key, len(targets)), strict=True))
        return {name: draw(keys[name], name, like.shape).astype(like.dtype) for name, like in targets.items()}

    shardings = {name: like.sharding for name, like in targets.items()}
    return jax.jit(draw_all, out_shardings=shardings)(jax.random.key(seed))
