"""The time that devices spend sending each other weights and activations."""

import math

import numpy as np

from opd_jax.models.model import Model
from opd_jax.parallel.chips import Chip
from opd_jax.parallel.exchange import ROUND_SHARE
from opd_jax.parallel.mesh import device_bytes_of
from opd_jax.planning.footprint import gathered_shapes


def exchange_seconds(model: Model, length: int, chip: Chip) -> tuple[float, float]:
    """In one pass over a micro-batch: of weights, which hides behind arithmetic, and of activations, which does not."""
    spec, shape = model.architecture, model.mesh.shape
    fsdp, expert, tensor = shape["fsdp"], shape["expert"], shape["tensor"]
    experts, others = gathered_shapes(model, model.dtype)
    weights = chip.exchange_seconds(device_bytes_of(experts), fsdp, expert * tensor)
    weights += chip.exchange_seconds(device_bytes_of(others), fsdp * expert, tensor)
    per_layer = 4 * chip.exchange_seconds(length * model.exchanged_bytes, tensor)  # around attention, and the MLP
    return weights, spec.repeats * len(spec.block) * (per_layer + _routing_seconds(model, length, chip))


def _routing_seconds(model: Model, length: int, chip: Chip) -> float:
    """In one layer: for tokens to go to their experts and back, and to wait for the busiest shard."""
    spec, expert, tensor = model.architecture, model.mesh.shape["expert"], model.mesh.shape["tensor"]
    if not spec.experts or expert == 1:
        return 0.0
    # An expert's load is taken to vary by as much as its mean, so a shard with more of them is nearer the mean.
    excess = (spec.experts.total / expert) ** -0.5
    choices, rounds = length * spec.experts.active, math.ceil((1 + excess) / ROUND_SHARE)
    one_way = ROUND_SHARE * choices * spec.width * np.dtype(model.dtype).itemsize
    waiting = excess * choices * 6 * spec.width * spec.mlp_width / tensor / chip.flops
    return 2 * rounds * chip.all_to_all_seconds(one_way, expert, tensor) + waiting
