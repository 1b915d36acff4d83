"""Times a jitted function."""

import timeit

import jax


def best_seconds(function, *arguments, compiler_options=None) -> float:
    function = jax.jit(function, compiler_options=compiler_options)
    return min(timeit.repeat(lambda: jax.block_until_ready(function(*arguments)), number=1, repeat=8))
