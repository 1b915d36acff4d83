"""The experts' padding, and experts on an axis of their own."""

import json
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from opd_jax.kernels.grouped import PRODUCTS
from opd_jax.models.experts import sort_by_expert
from tests.helpers import tiny


@pytest.mark.parametrize("kind", ["triton", "megablox"])
@pytest.mark.parametrize("length", [4096, 17408])
def test_padding_adds_little_to_the_active_experts_work(kind, length):
    chosen = np.random.default_rng(0).choice(128, (length, 8), p=np.random.default_rng(1).dirichlet(np.ones(128)))
    _, _, counts = sort_by_expert(jnp.array(chosen), 128, PRODUCTS[kind].tile_for(chosen.size, 128))
    assert counts.sum() < 1.3 * chosen.size


@pytest.mark.slow
def test_an_expert_axis_gives_one_devices_loss_and_gradients(tmp_path):
    command = [sys.executable, tiny.HELPERS / "routing.py", tmp_path]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    errors = json.loads(result.stdout)
    assert len(errors) == 6
    assert all(error < 1e-4 for error in errors.values()), errors
