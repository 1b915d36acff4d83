"""Rotary position embeddings: plain, linear, Llama-3 and YaRN."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from opd_jax.errors import UserError

_COMMON = {"rope_type", "type", "rope_theta", "mrope_section", "mrope_interleaved"}  # on text, M-RoPE is plain
_STRETCHED = _COMMON | {"factor", "original_max_position_embeddings"}
_SETTINGS = {
    "default": _COMMON,
    "linear": _COMMON | {"factor"},
    "llama3": _STRETCHED | {"low_freq_factor", "high_freq_factor"},
    "yarn": _STRETCHED | {"attention_factor", "beta_fast", "beta_slow", "truncate"},
}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    magnitude: float

    def rotate(
        self, x: Float[Array, "rows length heads dim"], positions: Int[Array, "rows length"]
    ) -> Float[Array, "rows length heads dim"]:
        angles = positions[..., None, None] * jnp.array(self.frequencies, jnp.float32)
        cos, sin = self.magnitude * jnp.cos(angles), self.magnitude * jnp.sin(angles)
        first, second, unturned = jnp.split(x, [len(self.frequencies), 2 * len(self.frequencies)], axis=-1)
        rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin, unturned], axis=-1)
        return rotated.astype(x.dtype)


def read_rope(parameters: Mapping[str, Any], dim: int) -> Rope:
    """From the `rope_parameters` of a transformers config, for the first `dim` features of each head."""
    given = {key: value for key, value in parameters.items() if value is not None}
    if given.get("partial_rotary_factor") == 1:
        del given["partial_rotary_factor"]
    kind = given["rope_type"]
    if kind not in _SETTINGS:
        raise UserError(f"rope_type {kind!r} is not implemented. Supported: {', '.join(_SETTINGS)}.")
    if unknown := sorted(given.keys() - _SETTINGS[kind]):
        raise UserError(f"the rope setting {unknown[0]!r} is not implemented for rope_type {kind!r}.")

    frequencies = float(given["rope_theta"]) ** -(np.arange(0, dim, 2) / dim)
    if kind in ("default", "linear"):
        return Rope(tuple((frequencies / given.get("factor", 1)).tolist()), 1.0)

    # Both kinds slow the low frequencies by `factor`, keep the high ones, and blend in between.
    factor, context = given["factor"], given["original_max_position_embeddings"]
    if kind == "llama3":
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        slowed = (high - frequencies * context / math.tau) / (high - low)
        magnitude = 1.0
    else:
        first, last = (
            dim / 2 * math.log(context / (turns * math.tau), given["rope_theta"])
            for turns in (given.get("beta_fast", 32), given.get("beta_slow", 1))
        )
        if given.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dim - 1)
        slowed = (np.arange(dim // 2) - first) / ((last - first) or 1e-3)
        magnitude = given.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    frequencies *= 1 - np.clip(slowed, 0, 1) * (1 - 1 / factor)
    return Rope(tuple(frequencies.tolist()), magnitude)
