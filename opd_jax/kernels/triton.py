"""The only use of Pallas's Triton backend. It is imported when a GPU needs it, since JAX 0.12.2 no longer has it."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jaxtyping import Array

from opd_jax.parallel.devices import platform

LEAST_SIDE = 16  # of a product on the tensor cores


def call(kernel: Callable[..., None], results: Any, warps: int, stages: int, **options: Any) -> Callable[..., Any]:
    """`pallas_call` on a GPU. Anywhere else, the kernel runs in Pallas's interpreter."""
    if platform() != "gpu":
        return pallas.pallas_call(kernel, results, interpret=True, **options)
    try:
        backend = importlib.import_module("jax.experimental.pallas.triton")
    except ImportError as error:
        remedy = 'pip install "jax[cuda12]<0.12.2"'
        raise ImportError(f"JAX {jax.__version__} has no Triton backend for Pallas. To get it: {remedy}") from error
    parameters = backend.CompilerParams(num_warps=warps, num_stages=stages)
    return pallas.pallas_call(kernel, results, compiler_params=parameters, **options)


def dot(left: Array, right: Array) -> Array:
    """Inside a kernel: in the right operand's dtype, accumulated in float32."""
    precision = jax.lax.Precision.HIGHEST if right.dtype == jnp.float32 else None
    return jnp.dot(left.astype(right.dtype), right, precision=precision, preferred_element_type=jnp.float32)
