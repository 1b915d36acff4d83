"""The built-in optimizers and schedules. Optimizers are written as a user's are: rate and options in, optax out."""

from typing import Any

import optax

from opd_jax.models.model import Weights, is_matrix


def adamw(
    learning_rate: float, beta1: float = 0.9, beta2: float = 0.95, epsilon: float = 1e-8, weight_decay: float = 0.0
) -> optax.GradientTransformation:
    return optax.adamw(learning_rate, beta1, beta2, epsilon, weight_decay=weight_decay, mask=_matrices)


def muon(
    learning_rate: float,
    momentum: float = 0.95,
    beta1: float = 0.9,
    beta2: float = 0.95,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> optax.GradientTransformation:
    """Orthogonalises each layer's and expert's matrix on its own. Embeddings, heads and norms get Adam."""

    def axes(weights: Weights) -> dict[str, Any]:
        last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
        return {name: last_two if name.startswith("block.") and is_matrix(name) else None for name in weights}

    # Updates of about the size of Adam's, so that one rate suits both parts.
    direction = optax.contrib.muon(
        1.0,
        beta=momentum,
        eps=epsilon,
        adam_b1=beta1,
        adam_b2=beta2,
        muon_weight_dimension_numbers=axes,
        consistent_rms=0.2,
    )
    return optax.chain(direction, optax.add_decayed_weights(-weight_decay, _matrices), optax.scale(learning_rate))


def adafactor(learning_rate: float, decay_rate: float = 0.8, weight_decay: float = 0.0) -> optax.GradientTransformation:
    """Not scaled by the weights' size, which for a new adapter is zero."""
    return optax.adafactor(
        learning_rate,
        decay_rate=decay_rate,
        multiply_by_parameter_scale=False,
        weight_decay_rate=learning_rate * weight_decay,
        weight_decay_mask=_matrices,
    )


def _matrices(weights: Weights) -> dict[str, bool]:
    return {name: is_matrix(name) for name in weights}


OPTIMIZERS: dict[str, Any] = {"adamw": adamw, "muon": muon, "adafactor": adafactor}
SHORTHANDS = ("beta1", "beta2", "epsilon", "weight_decay")  # options of the built-in ones that are settings too


def learning_rate(step: int, peak: float, schedule: str, warmup: int, steps: int) -> float:
    """The rate of `step`, counted from 1. No step has a rate of zero."""
    rest = max(1, steps - warmup)
    decay = {
        "constant": optax.constant_schedule(1.0),
        "linear": optax.linear_schedule(1.0, 0.0, rest),
        "cosine": optax.cosine_decay_schedule(1.0, rest),
    }[schedule]
    return peak * (step / warmup if step <= warmup else float(decay(step - 1 - warmup)))
