"""Runs JAX's ragged paged attention in Pallas's TPU interpreter, which simulates its copies and semaphores.

The interpreter cannot reshape or bitcast a reference, or mask a store to part of one. Those steps are done on values.
"""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pallas_tpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel

from opd_jax.kernels import paged_tpu


class Block:
    def __init__(self, values):
        self.values, self.dtype = values, values.dtype

    def reshape(self, *shape):
        return Block(self.values.reshape(shape))

    def bitcast(self, dtype):
        return pallas_tpu.bitcast(self.values, dtype)


def masked_store(reference, values, mask):
    reference[...] = jnp.where(mask, values, reference[...])


@pytest.fixture
def tpu_interpreter(monkeypatch):
    def interpreted(*arguments, **options):
        with pallas_tpu.force_tpu_interpret_mode():
            return kernel.ragged_paged_attention(*arguments, **options)

    if jax.default_backend() != "tpu":
        wait = kernel.MultiPageAsyncCopyDescriptor.wait
        monkeypatch.setattr(kernel.MultiPageAsyncCopyDescriptor, "wait", lambda self: Block(wait(self)[...]))
        monkeypatch.setattr(pallas_tpu, "store", masked_store)
        monkeypatch.setattr(paged_tpu, "ragged_paged_attention", interpreted)
