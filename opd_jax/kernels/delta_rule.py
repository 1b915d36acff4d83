"""The gated delta rule. Each head keeps a matrix S, and for each token does

S <- decay * S;   S <- S + k * rate * (v - S.T @ k).T;   output = S.T @ q

All that lies within a chunk of tokens is done for all chunks at once, and only S is carried from chunk to chunk.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Float32, Shaped

from opd_jax.kernels.saving import COSTLY
from opd_jax.kernels.shapes import Heads
from opd_jax.parallel.mesh import constrain
from opd_jax.parallel.products import matmul
from opd_jax.parallel.storage import activation_dtype

_CHUNK = 64
Values = Float[Array, "rows length heads value_dim"]
PerHead = Float32[Array, "rows length heads"]
Matrix = Float32[Array, "rows heads key_dim value_dim"]
Square = Float[Array, "*batch size size"]


def delta_rule(
    queries: Heads,
    keys: Heads,
    values: Values,
    log_decays: PerHead,
    rates: PerHead,
    starts: Bool[Array, "rows length"],
    matrix: Matrix,
    dtype: str,
) -> tuple[Values, Matrix]:
    """The outputs, and the last S. It starts as `matrix`, and from zero at `starts`. Products are in `dtype`."""
    rows, length = starts.shape
    if length == 1:  # a tick of decoding
        q, k = queries[:, 0, :, :, None], keys[:, 0, :, :, None]
        matrix *= jnp.where(starts, 0, jnp.exp(log_decays[:, 0]))[..., None, None]
        write = rates[:, 0, :, None] * (values[:, 0] - (k * matrix).sum(-2))
        # From the old S, so that one pass over it serves both the key and the query.
        output = (q * matrix).sum(-2) + (q.astype(jnp.float32) * k).sum(-2) * write
        return output[:, None].astype(values.dtype), matrix + k * write[:, :, None]
    size, narrow = math.gcd(length, _CHUNK), activation_dtype(dtype)
    multiply = functools.partial(matmul, dtype=dtype, result=narrow)

    def in_chunks(x: Array) -> Shaped[Array, "chunks rows _heads size _dim"]:
        return x.reshape(rows, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    q, k, v = (in_chunks(x.astype(narrow)) for x in (queries, keys, values))
    log_decay, rate, start = map(in_chunks, (log_decays[..., None], rates[..., None], starts[..., None, None]))
    total, sequence = jnp.cumsum(log_decay, axis=3), jnp.cumsum(start, axis=3)
    # How much is left at token i of the incoming S, and of token j's write.
    carried = jnp.exp(total) * (sequence == 0)
    left = jnp.exp(jnp.where(jnp.tri(size, dtype=bool) & (sequence == sequence.mT), total - total.mT, -jnp.inf))
    left_at_end = jnp.exp(total[..., -1:, :] - total) * (sequence == sequence[..., -1:, :])

    # Each write corrects what the earlier ones already say: a triangular system, solved for both of its parts.
    solved = _inverse(jnp.tril(rate * left * multiply(k, k.mT), -1), dtype) * rate.mT
    fresh, read = multiply(solved.astype(narrow), v), multiply((solved * carried.mT).astype(narrow), k)

    # So a chunk does S <- kept * S - erased @ S + added.
    written = (k * left_at_end).astype(narrow).mT
    kept, erased, added = carried[..., -1:, :], multiply(written, read), multiply(written, fresh)
    matrices, matrix = _carry(constrain(matrix, "rows", "heads"), kept, erased, added, dtype)
    writes = fresh - multiply(read, matrices)
    within = (left * multiply(q, k.mT)).astype(narrow)
    outputs = multiply((carried * q).astype(narrow), matrices) + multiply(within, writes)
    return outputs.transpose(1, 0, 3, 2, 4).reshape(values.shape).astype(values.dtype), matrix


def _scan(matrix: Matrix, kept: Array, erased: Array, added: Array, dtype: str, reverse: bool) -> tuple[Array, Matrix]:
    def advance(matrix: Matrix, chunk: tuple[Array, Array, Array]) -> tuple[Matrix, Array]:
        kept, erased, added = chunk
        before = matrix.astype(added.dtype)
        return kept * matrix - matmul(erased.mT if reverse else erased, before, dtype) + added, before

    last, matrices = jax.lax.scan(advance, matrix, (kept, erased, added), reverse=reverse)
    return matrices, last


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _carry(matrix: Matrix, kept: Array, erased: Array, added: Array, dtype: str) -> tuple[Array, Matrix]:
    """S before each chunk, and after the last."""
    return _scan(matrix, kept, erased, added, dtype, reverse=False)


def _carry_forward(matrix: Matrix, kept: Array, erased: Array, added: Array, dtype: str) -> tuple[tuple, tuple]:
    matrices, last = _carry(matrix, kept, erased, added, dtype)
    matrices = checkpoint_name(matrices, COSTLY)
    return (matrices, last), (kept, erased, matrices)


def _carry_backward(dtype: str, saved: tuple, cotangents: tuple[Array, Matrix]) -> tuple[Array, ...]:
    """The gradient of S follows the same recurrence backwards. All else is done for all chunks at once."""
    (kept, erased, matrices), (to_matrices, to_last) = saved, cotangents
    to_next, to_first = _scan(to_last, kept, erased, to_matrices, dtype, reverse=True)
    to_kept = (to_next.astype(jnp.float32) * matrices).sum((-2, -1), keepdims=True)
    return to_first, to_kept, -matmul(to_next, matrices.mT, dtype, erased.dtype.name), to_next


_carry.defvjp(_carry_forward, _carry_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _inverse(lower: Square, dtype: str) -> Square:
    """Of the identity plus a strictly lower triangle, by doubling the diagonal blocks."""
    size = lower.shape[-1]
    rows, result, block = jnp.arange(size), jnp.eye(size), 1
    while block < size:
        corner = lower * ((rows[:, None] // block % 2 == 1) & (rows[:, None] // block == rows // block + 1))
        result -= corner if block == 1 else _between(result, corner, dtype)
        block *= 2
    return jnp.broadcast_to(result, lower.shape)


def _between(outer: Square, inner: Square, dtype: str) -> Square:
    """outer @ inner @ outer. Errors here add up, so even in bfloat16 it keeps more digits than that has."""
    precision = "highest" if dtype == "float32" else "high"
    return jnp.matmul(jnp.matmul(outer, inner, precision=precision), outer, precision=precision)


def _inverse_forward(lower: Square, dtype: str) -> tuple[Square, Square]:
    inverse = checkpoint_name(_inverse(lower, dtype), COSTLY)
    return inverse, inverse


_inverse.defvjp(_inverse_forward, lambda dtype, inverse, cotangent: (-_between(inverse.mT, cotangent, dtype),))
