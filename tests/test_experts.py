"""The grouped kernels in Pallas's interpreters, and experts on an axis of their own, against plain forms."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from opd_jax.models.experts import sort_by_expert
from opd_jax.models.grouped import PRODUCTS, grouped_product


@pytest.mark.parametrize(
    ("kind", "outputs", "dtype"),
    [
        ("plain", 48, "float32"),
        ("gpu", 48, "float32"),
        ("gpu", 4, "bfloat16"),
        pytest.param("plain", 4, "bfloat16", marks=pytest.mark.slow),
        pytest.param("tpu", 4, "bfloat16", marks=pytest.mark.slow),
        pytest.param("tpu", 800, "bfloat16", marks=pytest.mark.slow),  # more than one block, and not whole ones
    ],
)
def test_the_kernels_give_each_tokens_product_and_its_gradients(kind, outputs, dtype):
    random = np.random.default_rng(0)
    x, weights, direction = (
        random.normal(size=size).astype("float32") for size in ((40, 96), (5, outputs, 96), (40, 2, outputs))
    )

    def by_kernel(x, weights, chosen):
        places, sources, counts = sort_by_expert(chosen, 5, 16)
        tokens = x.at[sources].get(mode="fill", fill_value=0)
        return grouped_product(PRODUCTS[kind], 16, counts, tokens, weights, dtype, "float32")[places]

    def plainly(x, weights, chosen):
        return jnp.einsum("ti,taoi->tao", x, weights.at[chosen].get(mode="fill", fill_value=0))

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(function, chosen, x, weights, direction):
        result, backward = jax.vjp(lambda *arrays: function(*arrays, chosen), x, weights)
        return result, *backward(direction)

    operands = [array.astype(jnp.dtype(dtype)).astype("float32") for array in (x, weights, direction)]
    # Some experts get no token, and 5 is the choice of none.
    for chosen in (random.choice([0, 1, 1, 1, 4, 5], (40, 2)), np.full((40, 2), 3), np.full((40, 2), 5)):
        ours, theirs = both_passes(by_kernel, chosen, x, weights, direction), both_passes(plainly, chosen, *operands)
        for found, expected in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("kind", ["gpu", "tpu"])
@pytest.mark.parametrize("length", [4096, 17408])
def test_padding_adds_little_to_the_active_experts_work(kind, length):
    chosen = np.random.default_rng(0).choice(128, (length, 8), p=np.random.default_rng(1).dirichlet(np.ones(128)))
    _, _, counts = sort_by_expert(jnp.array(chosen), 128, PRODUCTS[kind].tile_for(chosen.size, 128))
    assert counts.sum() < 1.3 * chosen.size


@pytest.mark.slow
def test_an_expert_axis_gives_one_devices_loss_and_gradients(tmp_path):
    command = [sys.executable, Path(__file__).with_name("routing.py"), tmp_path]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    errors = json.loads(result.stdout)
    assert len(errors) == 6
    assert all(error < 1e-4 for error in errors.values()), errors
