"""Matrix products in the computation dtype, accumulated in float32."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from opd_jax.parallel.devices import on_cpu
from opd_jax.parallel.storage import rounded


@functools.cache
def _cpu_multiplies_bfloat16() -> bool:
    """Without the instructions, the same product is nearly twice as fast from float32 arrays."""
    info = Path("/proc/cpuinfo")
    return info.exists() and "bf16" in info.read_text()


def _multiply(operation: Callable[..., Array], left: Array, right: Array, dtype: str, result: str = "float32") -> Array:
    operand = "float32" if on_cpu() and not _cpu_multiplies_bfloat16() else dtype
    left, right = rounded(left, dtype, operand), rounded(right, dtype, operand)
    precision = jax.lax.Precision.HIGHEST if dtype == "float32" else None  # or accelerators round it
    return operation(left, right, precision=precision, preferred_element_type=result)


def product(equation: str, left: Array, right: Array, dtype: str, result: str = "float32") -> Array:
    """An einsum of operands rounded to `dtype`, accumulated in float32."""
    return _multiply(functools.partial(jnp.einsum, equation), left, right, dtype, result)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def matmul(left: Array, right: Array, dtype: str, result: str = "float32") -> Array:
    """left @ right, with all three products in `dtype`. JAX's own gradient would be in the result's."""
    if on_cpu():  # which lacks some batched products of bfloat16
        left, right, dtype = rounded(left, dtype, "float32"), rounded(right, dtype, "float32"), "float32"
    return _multiply(jnp.matmul, left, right, dtype, result)


def _matmul_backward(dtype: str, _: str, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    left, right = saved
    return matmul(cotangent, right.mT, dtype, left.dtype.name), matmul(left.mT, cotangent, dtype, right.dtype.name)


matmul.defvjp(lambda left, right, *dtypes: (matmul(left, right, *dtypes), (left, right)), _matmul_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def project(
    x: Float[Array, "... inputs"], weight: Shaped[Array, "outputs inputs"], dtype: str, result: str = "float32"
) -> Float[Array, "... outputs"]:
    """x @ weight.T, with all three products, forward and backward, in `dtype`. Devices add their parts in `result`."""
    flat = x.reshape(-1, x.shape[-1])
    if on_cpu() and len(flat) <= 32:  # the CPU kernel repacks its right operand, so that should be the small one
        swapped = product("oi,ti->ot", weight, flat, dtype, result)
        fence = jax.lax.optimization_barrier  # or XLA moves the transpose, into the product or past what follows
        return fence(fence(swapped).T).reshape(*x.shape[:-1], -1)
    return product("ti,oi->to", flat, weight, dtype, result).reshape(*x.shape[:-1], -1)


def _project_forward(x: Array, weight: Array, dtype: str, result: str) -> tuple[Array, tuple[Array, Array]]:
    return project(x, weight, dtype, result), (x, weight)


def _project_backward(dtype: str, _: str, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array | None]:
    x, weight = saved
    cotangent = cotangent.reshape(-1, weight.shape[0])
    to_x = product("to,oi->ti", cotangent, weight, dtype, x.dtype.name).reshape(x.shape)
    if weight.dtype != jnp.float32:  # frozen
        return to_x, None
    return to_x, product("to,ti->oi", cotangent, x.reshape(-1, x.shape[-1]), dtype)


project.defvjp(_project_forward, _project_backward)
