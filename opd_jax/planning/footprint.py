"""Estimates the memory that scoring and the update need on each device, by factors fitted to XLA's H100 programs."""

import math

import numpy as np

from opd_jax.data.batch import FEW
from opd_jax.kernels.attention_cudnn import workspace_bytes
from opd_jax.kernels.attention_splash import gradient_copies
from opd_jax.kernels.grouped import PRODUCTS
from opd_jax.models.model import Model, WeightShapes
from opd_jax.parallel.devices import divide_up, tiles
from opd_jax.parallel.exchange import ROUND_SHARE
from opd_jax.parallel.mesh import ROW_AXES, device_bytes_of
from opd_jax.planning.abstract import AbstractModels


def gathered_shapes(model: Model, dtype: str) -> tuple[WeightShapes, WeightShapes]:
    """The experts' weights and the others, as a device has them when it multiplies."""
    experts = {name: x for name, x in model.shapes(dtype, skip=("fsdp",)).items() if ".experts." in name}
    others = {name: x for name, x in model.shapes(dtype, skip=ROW_AXES).items() if name not in experts}
    return experts, others


def updating_bytes(models: AbstractModels, length: int, remat: bool) -> dict[str, int]:
    """By part, with rows of `length`."""
    student = models.student
    gradients, spec, tensor = device_bytes_of(student.trainable), student.architecture, student.mesh.shape["tensor"]
    parts = {"gradients": gradients, "activations": _activation_bytes(models, length, remat)}
    if student.dtype != "float32":
        parts["working copy"] = gradients // 2
    if student.kernels.long_attention:
        parts["cuDNN"] = workspace_bytes(FEW, length, divide_up(spec.heads, tensor), spec.head_dim)
    return parts


def _activation_bytes(models: AbstractModels, length: int, remat: bool) -> int:
    """The temporaries of one micro-batch with `length` tokens on each row shard, while it is scored or learnt from."""
    scoring = [_copied_bytes(model) + _layer_bytes(model, length, backward=False) for model in models.all[1:]]
    return int(max([*scoring, _update_bytes(models, length, remat)]))


def _update_bytes(models: AbstractModels, length: int, remat: bool) -> float:
    student = models.student
    spec, tensor, size = student.architecture, student.mesh.shape["tensor"], np.dtype(student.dtype).itemsize
    frozen_width = max((teacher.architecture.width for teacher in models.teachers), default=0)
    frozen_width += sum(reference.architecture.width for reference in models.references.values())

    # Kept for the backward pass: each layer's input and, without remat, the results of its products.
    per_layer = spec.width / tensor
    if not remat:
        per_layer += spec.width / tensor + _attention_width(student)
        if not spec.experts:
            per_layer += 2 * spec.mlp_width / tensor
        elif student.mesh.shape["expert"] == 1:
            per_layer += _expert_rows(student, length) / length * 2 * spec.mlp_width / tensor
    kept = length * size * (spec.repeats * len(spec.block) * per_layer + frozen_width)

    # For each row of the head: three copies of a chunk's logits, one more for each reference, and the matrices.
    per_row = (3 + len(models.references)) * 4 * min(length, tiles().head) + size * spec.width
    if not student.lora:
        per_row += 4 * spec.width  # the sum of the chunks' gradients
    if _gathers(student):
        per_row += size * frozen_width + (0 if student.lora else 4 * spec.width)
    head = per_row * spec.vocab_rows / tensor
    at_work = max(_layer_bytes(student, length, backward=True), head)
    return _copied_bytes(student) + kept + at_work + _second_gradient_bytes(student)


def _second_gradient_bytes(student: Model) -> float:
    """With replicas, XLA collects the layers' gradients apart from their running sum, to add them up across those."""
    if student.mesh.shape["data"] == 1:
        return 0
    return device_bytes_of([x for name, x in student.trainable.items() if name.startswith("block.")])


def _layer_bytes(model: Model, length: int, backward: bool) -> float:
    """One layer at work, with its weights gathered and their gradient not yet scattered."""
    spec, tensor, size = model.architecture, model.mesh.shape["tensor"], np.dtype(model.dtype).itemsize
    experts, others = gathered_shapes(model, "float32" if backward and not model.lora else model.dtype)
    block = [x for name, x in (experts | others).items() if name.startswith("block.")]
    weights = device_bytes_of(block) / (spec.repeats * len(spec.block))

    rows, inner = (_expert_rows(model, length) if spec.experts else length), spec.mlp_width / tensor
    routed = rows * spec.width if spec.experts else 0
    if not backward:
        return weights + size * (length * 2 * spec.width + 2 * routed + 2 * rows * inner)
    numbers = length * (12 * spec.width + 2 * _attention_width(model)) + 2 * routed + 8 * rows * inner
    if model.kernels.attention == "splash":
        numbers += length * gradient_copies(length) * spec.heads * spec.head_dim / tensor
    recurrent = length * 4 * 12 * spec.recurrence.channels / tensor if spec.recurrence else 0
    return 2 * weights + size * numbers + recurrent


def _gathers(model: Model) -> bool:
    return model.mesh.shape["fsdp"] * model.mesh.shape["expert"] > 1


def _attention_width(model: Model) -> float:
    spec = model.architecture
    return (2 * spec.heads + 2 * spec.kv_heads) * spec.head_dim / model.mesh.shape["tensor"]


def _expert_rows(model: Model, length: int) -> float:
    """The tokens that a device's experts take at once, with room for their padding."""
    assert model.architecture.experts
    sizes, shards = model.architecture.experts, model.mesh.shape["expert"]
    choices = math.ceil(length * sizes.active * (ROUND_SHARE if shards > 1 else 1))
    own = sizes.total // shards
    return choices + own * PRODUCTS[model.kernels.grouped].tile_for(choices, own)


def _copied_bytes(model: Model) -> float:
    """Before it gathers any, XLA transposes all layers' matrices whose inputs are split: about two in three."""
    if not _gathers(model):
        return 0
    stacks = {name: x for name, x in model.shapes(model.dtype).items() if name.startswith("block.")}
    experts = {name: x for name, x in stacks.items() if ".experts." in name}
    others = [x for name, x in stacks.items() if name not in experts]
    sizes, shape = model.architecture.experts, model.mesh.shape
    whole = not sizes or sizes.total % (shape["fsdp"] * shape["expert"]) == 0  # unless shards outnumber the experts
    return 2 / 3 * device_bytes_of(others) + (0 if whole else device_bytes_of(experts))
