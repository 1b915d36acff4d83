"""Estimates the memory that the update step needs on each device. The factors are fitted to XLA's H100 programs."""

from collections.abc import Sequence

import numpy as np

from opd_jax.models.model import Model
from opd_jax.parallel.devices import tiles
from opd_jax.parallel.mesh import ROW_AXES, device_bytes_of


def activation_bytes(student: Model, teachers: Sequence[Model], length: int, remat: bool) -> int:
    """The temporaries of one micro-batch with `length` tokens on each row shard, its own gradient among them."""
    spec, tensor, size = student.architecture, student.mesh.shape["tensor"], np.dtype(student.dtype).itemsize
    layers = spec.repeats * len(spec.block)
    inner = spec.mlp_width * (spec.experts.active if spec.experts else 1) / tensor
    attention = (2 * spec.heads + 2 * spec.kv_heads) * spec.head_dim / tensor
    teacher_width = max((teacher.architecture.width for teacher in teachers), default=0)

    # Kept for the backward pass: each layer's input and, without remat, the results of its products.
    per_layer = spec.width / tensor + (0 if remat else spec.width / tensor + attention + 2 * inner)
    kept = length * size * (layers * per_layer + teacher_width)

    # One layer at work, with its weights gathered and their gradient not yet scattered.
    gathered = [x for name, x in student.shapes("float32", ROW_AXES).items() if name.startswith("block.")]
    layer = 2 * device_bytes_of(gathered) / layers + length * size * (12 * spec.width + 2 * attention + 8 * inner)
    if sizes := spec.recurrence:
        layer += length * 4 * 12 * sizes.channels / tensor

    # The head at work, for each of its rows: four copies of a chunk's logits, and the matrices.
    per_row = 4 * 4 * min(length, tiles().head) + size * spec.width
    if not student.lora:
        per_row += 2 * 4 * spec.width  # a chunk's gradient, and their sum
    if student.mesh.shape["fsdp"] > 1:
        per_row += size * teacher_width + (0 if student.lora else 4 * spec.width)
    head = per_row * spec.vocab_rows / tensor
    return int(device_bytes_of(student.trainable) + kept + max(layer, head))
