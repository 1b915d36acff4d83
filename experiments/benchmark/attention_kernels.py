"""Checks the accelerator's attention kernel against the blockwise form, and times both, forward and backward."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from random_models import QWEN3_0_6B
from timing import best_seconds

from opd_jax.models.architecture import normalise_config, read_architecture
from opd_jax.models.attention import PackedRows
from opd_jax.models.kernels import KernelRows, best_kernels


def main(kernel: str = "", length: str = "4096") -> None:
    spec = read_architecture(normalise_config(QWEN3_0_6B))
    kernel, columns = kernel or best_kernels([spec], "bfloat16")[0], np.arange(int(length))
    if kernel == "blockwise":
        sys.exit("This device has no attention kernel of its own to check.")
    segments = jnp.where(jnp.array([columns >= 0, (columns > 7) & (columns < len(columns) - 50)]), 0, -1)
    keys = jax.random.split(jax.random.key(0), 3)
    heads = (spec.heads, spec.kv_heads, spec.kv_heads)
    arrays = [
        jax.random.normal(key, (*segments.shape, count, spec.head_dim), jnp.bfloat16)
        for key, count in zip(keys, heads, strict=True)
    ]

    def both_passes(rows, *arrays):
        output, backward = jax.vjp(lambda *x: rows.attend(*x, None)[0] * (segments >= 0)[..., None, None], *arrays)
        return output, *backward(output)

    contexts = {"blockwise": PackedRows.of(segments, jnp.full_like(segments, -1)), kernel: KernelRows(segments, kernel)}
    for expected, found in zip(*(jax.jit(both_passes)(rows, *arrays) for rows in contexts.values()), strict=True):
        expected, found = np.asarray(expected, np.float32), np.asarray(found, np.float32)
        np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())
    print(f"{kernel} agrees with the blockwise form.")
    for name, rows in contexts.items():
        print(f"  {name}: {1e3 * best_seconds(both_passes, rows, *arrays):.2f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
