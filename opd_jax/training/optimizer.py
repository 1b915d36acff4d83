"""AdamW on float32 master weights, with its learning-rate schedule."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from opd_jax.config import Optimizer
from opd_jax.models.model import Model, Weights, is_matrix
from opd_jax.parallel.mesh import sharding

_DECAYS = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


class Applied(NamedTuple):
    weights: Weights
    state: optax.ScaleByAdamState
    zeros: Weights  # the gradients' buffers, cleared for the next update
    grad_norm: float
    finite: bool


def learning_rate(settings: Optimizer, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1. No step has a rate of zero."""
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    return settings.learning_rate * _DECAYS[settings.schedule](progress)


def initial_state(student: Model) -> optax.ScaleByAdamState:
    state = optax.scale_by_adam().init(student.trainable)
    return state._replace(count=jnp.zeros((), jnp.int32, device=sharding(student.mesh, (), ())))


def apply_gradients(
    student: Model, state: optax.ScaleByAdamState, gradients: Weights, loss: float, rate: float, settings: Optimizer
) -> Applied:
    """One AdamW step, or none if the loss or gradient is not finite. Consumes its array arguments."""
    norm = float(_norm(gradients))
    shell = replace(student, weights={})  # knows the shardings, and holds no donated array
    if not (math.isfinite(norm) and math.isfinite(loss)):
        return Applied(student.trainable, state, _cleared(gradients, shell), norm, False)
    scale = settings.clip_norm / norm if 0 < settings.clip_norm < norm else 1.0
    without_rate = settings.model_copy(update={"learning_rate": 1.0})  # so that all rates share a program
    weights, state = _apply(student.trainable, state, gradients, scale, rate, shell, without_rate)
    return Applied(weights, state, _cleared(gradients, shell), norm, True)


_norm = jax.jit(optax.tree.norm)


@functools.partial(jax.jit, static_argnames="settings", donate_argnames=("weights", "state"))
def _apply(
    weights: Weights,
    state: optax.ScaleByAdamState,
    gradients: Weights,
    scale: float,
    rate: float,
    shell: Model,
    settings: Optimizer,
) -> tuple[Weights, optax.ScaleByAdamState]:
    adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon)
    updates, state = adam.update(optax.tree.scale(scale, gradients), state)
    weights = {
        name: weight - rate * (updates[name] + settings.weight_decay * is_matrix(name) * weight)
        for name, weight in weights.items()
    }
    state = state._replace(mu=shell.constrain(state.mu), nu=shell.constrain(state.nu))
    return shell.constrain(weights), state


@functools.partial(jax.jit, donate_argnames="gradients", keep_unused=True)
def _cleared(gradients: Weights, shell: Model) -> Weights:
    return shell.constrain(optax.tree.zeros_like(gradients))
