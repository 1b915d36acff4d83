"""How noisy a loss's gradient is from one batch to the next."""

from pathlib import Path
from typing import NamedTuple

import optax
from ml_collections import ConfigDict

from opd_jax.config import Config, load_config
from opd_jax.errors import UserError
from opd_jax.models.model import Weights
from opd_jax.runs.setup import assemble, set_up


class GradientNoise(NamedTuple):
    """Both are unbiased, so a `signal` that is lost in the noise can come out negative."""

    variance: float  # of one batch's gradient, summed over the trained weights
    signal: float  # the squared norm of the expected gradient


def gradient_variance(config: Config | ConfigDict | str | Path, batches: int = 8) -> GradientNoise:
    """Over the run's first `batches` batches, all at the student's initial weights."""
    if batches < 2:
        raise UserError("A variance needs at least 2 batches.")
    step, state = assemble(set_up(load_config(config, {"optimizer.updates_per_batch": 1, "sampling.carry_over": 0})))

    def gradient(number: int) -> Weights:
        return step.gradient(state, step.sample(state, number).examples, number).values

    mean, squares = gradient(1), 0.0
    for count in range(2, batches + 1):  # Welford's method
        deviation = optax.tree.sub(gradient(count), mean)
        squares += float(optax.tree.norm(deviation, squared=True)) * (count - 1) / count
        mean = optax.tree.add_scale(mean, 1 / count, deviation)
    variance = squares / (batches - 1)
    return GradientNoise(variance, float(optax.tree.norm(mean, squared=True)) - variance / batches)
