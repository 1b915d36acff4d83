"""Times each form of attention that the device has, forward and backward, and checks it against the blockwise form.

python experiments/benchmark/attention_kernels.py [LENGTH]
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from timing import best_seconds

from opd_jax.data.batch import FEW, Episode, Inputs, Layout, pack
from opd_jax.kernels.attention import rows_for
from opd_jax.kernels.table import Job, Kernels, best_kernels

HEADS, KEY_HEADS = 16, 8


def row_of(layout: Layout, length: int, sequences: int) -> Inputs:
    """Samples of one prompt, with a little padding after them."""
    columns = length // sequences - 3
    episodes = [Episode(np.zeros(columns // 8, int), np.zeros(columns - columns // 8, int), False)] * sequences
    (batch,) = pack(episodes, 1, length, layout=layout)
    return jax.tree.map(jnp.asarray, batch.inputs)


def compare(kernels: Kernels, inputs: Inputs, dim: int, window: int) -> dict[str, float]:
    """The seconds of each form, if they agree."""
    real, random = (inputs.segments >= 0)[..., None, None], np.random.default_rng(0)
    shapes = [(*inputs.tokens.shape, heads, dim) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
    arrays = [jnp.asarray(random.normal(size=shape), jnp.bfloat16) for shape in shapes]

    def both_passes(rows, *arrays):
        attend = functools.partial(rows.attend, positions=inputs.positions, window=window)
        output, backward = jax.vjp(lambda *x: attend(*x) * real, *arrays)
        return output, *backward(output)

    name = kernels.attention if inputs.offsets is None else kernels.long_attention
    contexts = {"blockwise": rows_for(Kernels(), inputs, dim, [window]), name: rows_for(kernels, inputs, dim, [window])}
    options = {"compiler_options": kernels.compiler_options}  # a TPU's large blocks need them
    for expected, found in zip(
        *(jax.jit(both_passes, **options)(rows, *arrays) for rows in contexts.values()), strict=True
    ):
        expected, found = np.asarray(expected, np.float32), np.asarray(found, np.float32)
        np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())
    return {name: best_seconds(both_passes, rows, *arrays, **options) for name, rows in contexts.items()}


def main(length: str = "16384") -> None:
    kernels, columns = best_kernels(Job("bfloat16", 256)), int(length)
    if kernels.attention == "blockwise":
        sys.exit("This device has no attention kernel of its own to time.")
    for sequences, dim, window in ((1, 128, 0), (5, 128, 0), (16, 128, 0), (2, 256, columns // 16)):
        for layout in [kernels.layout, "few"] if kernels.long_attention and sequences < FEW else [kernels.layout]:
            seconds = compare(kernels, row_of(layout, columns, sequences), dim, window)
            times = ", ".join(f"{name} {1e3 * each:.2f} ms" for name, each in seconds.items())
            print(f"They agree on {sequences} in a row, heads of {dim}, window {window or 'none'}: {times}")


if __name__ == "__main__":
    main(*sys.argv[1:])
