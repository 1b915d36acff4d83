"""Qwen3.5's linear attention, a gated DeltaNet. Each head keeps a matrix S, and for each token does

S <- decay * S;   S <- S + k * rate * (v - S.T @ k).T;   output = S.T @ q
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Float32

from opd_jax.models.layers import AnyContext, Blueprint, Heads, Hidden, Linear, Memory, Positions, RMSNorm
from opd_jax.parallel.mesh import constrain
from opd_jax.parallel.products import product
from opd_jax.parallel.storage import rounded

_CHUNK = 64
PerHead = Float32[Array, "rows length heads"]
Matrix = Float32[Array, "rows heads key_dim value_dim"]


class Convolution(nnx.Module):
    """Causal, with one filter for each channel."""

    def __init__(self, channels: int, taps: int, plan: Blueprint):
        self.weight, self.dtype = plan.stacked((channels, 1, taps)), plan.dtype

    def __call__(
        self, x: Hidden, positions: Positions, recent: Float[Array, "rows before width"]
    ) -> tuple[Hidden, Array]:
        filters = rounded(self.weight[...], self.dtype, jnp.float32)[:, 0]
        before, length = recent.shape[1], x.shape[1]
        window = jnp.concatenate([recent, x], axis=1)
        y = sum(
            jnp.where(positions[..., None] >= before - tap, window[:, tap : tap + length], 0) * filters[:, tap]
            for tap in range(before + 1)
        )
        real_tokens = (positions >= 0).sum(1)
        last = jax.vmap(lambda row, start: jax.lax.dynamic_slice_in_dim(row, start, before))(window, real_tokens)
        return jax.nn.silu(y), last


class GatedDeltaNet(nnx.Module):
    def __init__(self, plan: Blueprint):
        assert plan.architecture.recurrence
        self.sizes = sizes = plan.architecture.recurrence
        width, value_width = plan.architecture.width, sizes.value_heads * sizes.value_dim
        self.in_proj_qkv = Linear("in_proj_qkv", (sizes.channels, width), ("heads", "embed"), plan)
        self.in_proj_z = Linear("in_proj_z", (value_width, width), ("heads", "embed"), plan)
        self.in_proj_a = Linear("in_proj_a", (sizes.value_heads, width), (None, "embed"), plan)
        self.in_proj_b = Linear("in_proj_b", (sizes.value_heads, width), (None, "embed"), plan)
        self.out_proj = Linear("out_proj", (width, value_width), ("embed", "heads"), plan)
        self.conv1d = Convolution(sizes.channels, sizes.taps, plan)
        self.norm = RMSNorm(plan.stacked((sizes.value_dim,)), plan, offset=0)
        self.A_log, self.dt_bias = plan.stacked((sizes.value_heads,)), plan.stacked((sizes.value_heads,))
        self.dtype = plan.dtype

    def __call__(self, x: Hidden, positions: Positions, context: AnyContext) -> tuple[Hidden, AnyContext]:
        sizes, (rows, length, _) = self.sizes, x.shape
        memory = context.recall() or Memory.blank(sizes, rows)
        mixed, recent = self.conv1d(self.in_proj_qkv(x), positions, memory.recent)

        def heads(y: Hidden, count: int) -> Heads:
            repeated = jnp.repeat(y.reshape(rows, length, count, -1), sizes.value_heads // count, axis=2)
            return constrain(repeated, "rows", None, "heads")

        def unit(y: Heads) -> Heads:
            return y * jax.lax.rsqrt((y * y).sum(-1, keepdims=True) + 1e-6)

        key_width = sizes.key_heads * sizes.key_dim
        queries, keys, values = jnp.split(mixed, [key_width, 2 * key_width], axis=-1)
        queries, keys = unit(heads(queries, sizes.key_heads)), unit(heads(keys, sizes.key_heads))
        speed, bias = (rounded(param[...], self.dtype, jnp.float32) for param in (self.A_log, self.dt_bias))
        real = (positions >= 0)[..., None]
        log_decays = -jnp.exp(speed) * jax.nn.softplus(self.in_proj_a(x) + bias) * real
        rates = jax.nn.sigmoid(self.in_proj_b(x).astype(jnp.float32)) * real
        outputs, matrix = delta_rule(
            queries * sizes.key_dim**-0.5,
            keys,
            heads(values, sizes.value_heads),
            log_decays,
            rates,
            positions == 0,
            memory.matrix,
        )
        gated = self.norm(outputs.astype(x.dtype)) * jax.nn.silu(heads(self.in_proj_z(x), sizes.value_heads))
        return self.out_proj(gated.reshape(rows, length, -1)), context.remember(Memory(recent, matrix))


def delta_rule(
    queries: Heads,
    keys: Heads,
    values: Float[Array, "rows length heads value_dim"],
    log_decays: PerHead,
    rates: PerHead,
    starts: Bool[Array, "rows length"],
    matrix: Matrix,
) -> tuple[Heads, Matrix]:
    """The recurrence, a chunk of tokens at a time."""
    rows, length = starts.shape
    if length == 1:  # the recurrence as written
        q, k = queries[:, 0, :, :, None], keys[:, 0, :, :, None]
        matrix *= jnp.where(starts, 0, jnp.exp(log_decays[:, 0]))[..., None, None]
        write = rates[:, 0, :, None] * (values[:, 0] - (k * matrix).sum(-2))
        matrix += k * write[:, :, None]
        return (q * matrix).sum(-2)[:, None], matrix
    size = math.gcd(length, _CHUNK)

    def multiply(equation: str, left: Array, right: Array) -> Array:
        return product(equation, left, right, "float32")

    @jax.checkpoint
    def run_chunk(matrix: Matrix, chunk: tuple[Array, ...]) -> tuple[Matrix, Array]:
        q, k, v, log_decay, rate, start = chunk  # each "rows heads size dim"
        total, sequence = jnp.cumsum(log_decay, axis=2), jnp.cumsum(start, axis=2)
        # How much is left at token i of the incoming matrix, and of token j's write.
        carried = jnp.exp(total) * (sequence == 0)
        linked = jnp.tri(size, dtype=bool) & (sequence == sequence.mT)
        left = jnp.exp(jnp.where(linked, total - total.mT, -jnp.inf))

        writes = rate * (v - carried * multiply("rhik,rhkv->rhiv", k, matrix))
        # Each write corrects what the earlier ones already say: a triangular system.
        overlaps = rate * left * multiply("rhik,rhjk->rhij", k, k)
        writes = jax.scipy.linalg.solve_triangular(overlaps, writes, lower=True, unit_diagonal=True)
        outputs = carried * multiply("rhik,rhkv->rhiv", q, matrix)
        outputs += multiply("rhij,rhjv->rhiv", left * multiply("rhik,rhjk->rhij", q, k), writes)
        return carried[:, :, -1:] * matrix + multiply("rhjk,rhjv->rhkv", k * left[:, :, -1:].mT, writes), outputs

    inputs = (queries, keys, values, log_decays[..., None], rates[..., None], starts[..., None, None])
    chunks = tuple(x.reshape(rows, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4) for x in inputs)
    matrix, outputs = jax.lax.scan(run_chunk, constrain(matrix, "rows", "heads"), chunks)
    return outputs.transpose(1, 0, 3, 2, 4).reshape(values.shape), matrix
