"""The GPU's grouped kernels, in Pallas's interpreter, against each token's own experts computed plainly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from opd_jax.models import experts
from opd_jax.models.grouped_gpu import tile_for, tiled_product


@pytest.mark.parametrize(("outputs", "dtype", "tolerance"), [(48, "float32", 1e-5), (4, "bfloat16", 0.02)])
def test_the_kernels_give_each_tokens_product_and_its_gradients(outputs, dtype, tolerance):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(40, 96)).astype("float32"), random.normal(size=(5, outputs, 96)).astype("float32")
    direction = random.normal(size=(1, 40, 2, outputs))

    def by_kernel(x, weights, chosen):
        places, sources, counts = experts._sorted(chosen, 5, 16)
        tokens = x.at[sources].get(mode="fill", fill_value=0)
        return tiled_product(tokens, weights, dtype, "float32", counts=counts, tile=16)[places]

    def plainly(x, weights, chosen):
        return jnp.einsum("ti,rtaoi->rtao", x, weights[chosen])

    def both_passes(function):
        def run(chosen):
            result, backward = jax.vjp(lambda *arrays: function(*arrays, chosen), x, weights)
            return result, *backward(direction.astype("float32"))

        return jax.jit(run)

    ours, theirs = both_passes(by_kernel), both_passes(plainly)
    for chosen in (random.choice([0, 1, 1, 1, 4], (1, 40, 2)), np.full((1, 40, 2), 3)):  # some experts get no token
        for found, expected in zip(ours(chosen), theirs(chosen), strict=True):
            np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("length", [4096, 17408])
def test_padding_adds_little_to_the_active_experts_work(length):
    chosen = np.random.default_rng(0).choice(128, (1, length, 8), p=np.random.default_rng(1).dirichlet(np.ones(128)))
    _, _, counts = experts._sorted(jnp.array(chosen), 128, tile_for(chosen.size, 128))
    assert counts.sum() < 1.3 * chosen.size
