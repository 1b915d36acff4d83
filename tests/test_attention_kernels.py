"""The attention kernels on packed rows: their numbers, the blocks that they visit, and what the compilers make."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_pods import gpu_compiler  # noqa: F401

from opd_jax.data.batch import Episode, pack
from opd_jax.models.kernels import KernelRows
from opd_jax.studies.compiler import ENVIRONMENT

BLOCK = 128
LAYOUTS = {"splash": "packed", "triton": "shared"}


def packed(kernel, groups, length, rows=1):
    """Of (prompt length, completion lengths). The teacher's prompts are longer, which leaves gaps in the row."""
    episodes = [
        Episode(np.full(prompt, number), np.zeros(size, int), False, teacher_prompt=np.full(prompt + 9, number))
        for number, (prompt, sizes) in enumerate(groups)
        for size in sizes
    ]
    (batch,) = pack(episodes, rows, length, layout=LAYOUTS[kernel])
    return batch.inputs


def dense_mask(inputs, window):
    _, positions, segments, prefixes = inputs
    keys = segments[:, None]
    related = (segments[..., None] == keys) | (prefixes[..., None] == keys)
    behind = positions[..., None] - positions[:, None]
    return (related & (keys >= 0) & (behind >= 0) & (behind < (window or np.inf))) | np.eye(keys.shape[-1], dtype=bool)


def kernel_attention(kernel, inputs, window):
    rows = KernelRows(inputs.segments, inputs.prefixes, kernel)
    return lambda *arrays: rows.attend(*arrays, inputs.positions, window)[0]


def both_passes(attend):
    @jax.jit
    def run(queries, keys, values, cotangent):
        output, backward = jax.vjp(attend, queries, keys, values)
        return output, *backward(cotangent)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("kernel", LAYOUTS)
@pytest.mark.parametrize(
    ("dim", "window", "dtype", "tolerance"),
    [(24, 0, "float32", 1e-5), (256, 200, "float32", 1e-5), (128, 0, "bfloat16", 0.02)],
)
def test_outputs_and_gradients_equal_dense_attention(kernel, dim, window, dtype, tolerance):
    inputs = packed(kernel, [(270, [300, 1, 40]), (1, [70, 5]), (30, [150])], 896, rows=2)
    real, random = (inputs.segments >= 0)[..., None, None], np.random.default_rng(0)
    arrays = [jnp.asarray(random.normal(size=(2, 896, heads, dim)), dtype) for heads in (4, 2, 2, 4)]
    arrays[-1] *= real
    mask = dense_mask(inputs, window)[:, None]
    expected = both_passes(lambda *x: jax.nn.dot_product_attention(*x, mask=mask))(*map(jnp.float32, arrays))
    for ours, theirs in zip(both_passes(kernel_attention(kernel, inputs, window))(*arrays), expected, strict=True):
        np.testing.assert_allclose(jnp.float32(ours) * real, theirs * real, atol=tolerance * np.abs(theirs).max())


def visited_blocks(kernel, inputs, window):
    """By each of the three kernels. Head h has NaN in block h, and a product spreads it even where the weight is 0."""
    length = inputs.tokens.shape[1]
    blocks = length // BLOCK
    clean = np.ones((1, length, blocks, 16), np.float32)
    marked = np.where((np.arange(length)[:, None] // BLOCK == np.arange(blocks))[..., None], np.nan, clean)
    run = both_passes(kernel_attention(kernel, inputs, window))
    output, to_queries, _, _ = run(clean, clean, marked, clean)
    *_, to_values = run(clean, clean, clean, marked)
    found = [np.isnan(x).reshape(blocks, BLOCK, blocks, -1).any((1, 3)) for x in (output, to_queries, to_values)]
    return found[0], found[1], found[2].T


@pytest.mark.slow
@pytest.mark.parametrize("kernel", LAYOUTS)
@pytest.mark.parametrize("window", [0, 140])
def test_the_kernels_visit_only_the_blocks_that_the_sequences_need(kernel, window):
    groups = [(150, [250, 70]), (20, [260]), (5, [90, 30])]
    inputs = packed(kernel, groups, 9 * BLOCK)
    needed = dense_mask(inputs, window).reshape(9, BLOCK, 9, BLOCK).any((1, 3))
    sides = [-(-(prompt - 1 + size) // BLOCK) for prompt, sizes in groups for size in sizes]
    each_alone = sum(side * (side + 1) // 2 for side in sides)
    for visited in visited_blocks(kernel, inputs, window):
        np.testing.assert_array_equal(visited, needed)
        assert visited.sum() <= 1.5 * each_alone < 9 * 10 / 2


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
@pytest.mark.parametrize("kind", ["h100", "tpu"])
def test_long_rows_compile_with_one_forward_pass_and_no_loop_that_waits_for_the_host(kind):
    command = [sys.executable, Path(__file__).with_name("attention_programs.py"), kind]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    built = json.loads(result.stdout)
    assert built.pop("kernels") == 2 * 3  # a sliding and a full layer, each forward, to the queries and to the keys
    assert not built.get("open_loops")
