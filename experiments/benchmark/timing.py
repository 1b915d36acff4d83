"""Times a jitted function."""

import timeit

import jax


def best_seconds(function, *arguments) -> float:
    function = jax.jit(function)
    return min(timeit.repeat(lambda: jax.block_until_ready(function(*arguments)), number=1, repeat=8))
