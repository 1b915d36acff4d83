"""Estimates of the memory that the update step needs on each device."""

from collections.abc import Sequence

import numpy as np

from opd_jax.models.model import Model
from opd_jax.parallel.devices import tiles
from opd_jax.parallel.mesh import ROW_AXES, device_bytes_of


def activation_bytes(student: Model, teachers: Sequence[Model], length: int, remat: bool) -> int:
    """The temporaries of one micro-batch with `length` tokens on each row shard."""
    spec, tensor, size = student.architecture, student.mesh.shape["tensor"], np.dtype(student.dtype).itemsize
    inner = spec.mlp_width * (spec.experts.active if spec.experts else 1) / tensor
    attention = (2 * spec.heads + 2 * spec.kv_heads) * spec.head_dim / tensor

    # Kept for the backward pass: each layer's input and, without remat, the results of its products.
    per_layer = spec.width / tensor + (0 if remat else spec.width / tensor + attention + 2 * inner)
    kept = length * size * spec.repeats * len(spec.block) * per_layer

    # One layer at work, with its weights gathered and their gradient not yet scattered.
    gathered = student.shapes("float32", ROW_AXES)
    layer = (
        device_bytes_of([x for name, x in gathered.items() if name.startswith("block.")])
        / spec.repeats
        / len(spec.block)
    )
    working = (
        length * size * (6 * spec.width + 2 * attention + 5 * inner) + 2 * layer + device_bytes_of(student.trainable)
    )

    # The head at work: several copies of a chunk's logits, the gathered heads, and the hidden states.
    widest = max((teacher.architecture.width for teacher in teachers), default=0)
    rows = spec.vocab_rows / tensor
    head = 4 * 5 * min(length, tiles().head) * rows + rows * (size * widest + 8 * spec.width)
    head += length * (2 * size * (widest + spec.width) + 4 * spec.width)
    return int(kept + max(working, head) + length * size * widest)
