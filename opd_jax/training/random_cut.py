"""Random cuts: each rollout stops at a limit of its own, and its tokens are weighted to make up for that.

Limits are uniform over the multiples of a stride. Token t is sampled only if the limit is above t, so its weight is one
over that chance.
"""

import numpy as np
from jaxtyping import Float, Int

from opd_jax.parallel.devices import divide_up

_PAGE = 64  # tokens. It is the same on every device, so that the cuts are too
_FEWEST_CUTS = 8
_STREAM = 1  # keeps these draws apart from others with the same seed and step


def draw_limits(seed: int, step: int, rollouts: int, most: int) -> Int[np.ndarray, " rollouts"]:
    stride, choices = _cuts(most)
    random = np.random.default_rng(np.random.SeedSequence([seed, step], spawn_key=[_STREAM]))
    return np.minimum(stride * random.integers(1, choices + 1, rollouts), most)


def token_weights(length: int, most: int) -> Float[np.ndarray, " length"]:
    stride, choices = _cuts(most)
    return choices / (choices - np.arange(length) // stride)


def _cuts(most: int) -> tuple[int, int]:
    """Their stride, and how many there are."""
    stride = min(_PAGE, divide_up(most, _FEWEST_CUTS))
    return stride, divide_up(most, stride)
