"""The variance of the exact loss's gradient at a discount, with each baseline for the discounted sum.

python experiments/benchmark/baselines.py BATCHES KEY=VALUE ...
"""

import sys

import jax
import jax.numpy as jnp

import opd_jax
from opd_jax.objectives.divergences import PerToken, kl
from opd_jax.objectives.tokens import Tokens

BASELINES = {
    "none": {},
    "the mean so far": {"earlier": 1.0},
    "with this token": {"both": 1.0},
    "this token": {"own": 1.0},
}


def loss(tokens: Tokens, earlier: float = 0.0, both: float = 0.0, own: float = 0.0) -> PerToken:
    """Each baseline is the horizon times a guess at the KL of a token to come."""
    divergence = kl(tokens.student, tokens.teacher)
    here, past, count = jax.lax.stop_gradient(divergence), tokens.past(divergence), tokens.position
    guess = earlier * past / jnp.maximum(count, 1) + both * (past + here) / (count + 1) + own * here
    return divergence + tokens.ratio * (tokens.future(divergence) - tokens.horizon * guess)


def main(batches: str, *words: str) -> None:
    settings = {"loss.name": f"{__file__}:loss", "loss.discount": 0.9} | dict(word.split("=", 1) for word in words)
    for label, chosen in BASELINES.items():
        options = {f"loss.options.{name}": chosen.get(name, 0.0) for name in ("earlier", "both", "own")}
        noise = opd_jax.gradient_variance(opd_jax.load_config("distill", settings | options), int(batches))
        print(f"{label}: {noise.variance:.3g}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
