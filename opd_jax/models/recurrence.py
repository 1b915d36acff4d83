"""Qwen3.5's linear attention, a gated DeltaNet: a short convolution, then the delta rule."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from opd_jax.kernels.delta_rule import delta_rule
from opd_jax.kernels.shapes import Heads, Positions
from opd_jax.models.layers import AnyContext, Blueprint, Hidden, Linear, Memory, RMSNorm
from opd_jax.models.parameters import Kind, constant, normal
from opd_jax.parallel.mesh import constrain


class Convolution(nnx.Module):
    """Causal, with one filter for each channel."""

    def __init__(self, channels: int, taps: int, plan: Blueprint):
        self.weight = plan.stacked((channels, 1, taps), Kind.VECTOR, normal(plan.deviation))

    def __call__(
        self, x: Hidden, positions: Positions, recent: Float[Array, "rows before width"]
    ) -> tuple[Hidden, Array]:
        filters = self.weight[...].astype(jnp.float32)[:, 0]
        before, length = recent.shape[1], x.shape[1]
        window = jnp.concatenate([recent.astype(x.dtype), x], axis=1)
        y = sum(
            jnp.where(positions[..., None] >= before - tap, window[:, tap : tap + length], 0) * filters[:, tap]
            for tap in range(before + 1)
        )
        real_tokens = (positions >= 0).sum(1)
        last = jax.vmap(lambda row, start: jax.lax.dynamic_slice_in_dim(row, start, before))(window, real_tokens)
        return jax.nn.silu(y).astype(x.dtype), last.astype(recent.dtype)


def _log_decay_speeds(key: PRNGKeyArray, shape: Sequence[int], *_: Any, **__: Any) -> Array:
    return jnp.log(jax.random.uniform(key, shape, minval=0.01, maxval=16))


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
        self.norm = RMSNorm(sizes.value_dim, plan, offset=0)
        self.A_log = plan.stacked((sizes.value_heads,), Kind.VECTOR, _log_decay_speeds)
        self.dt_bias = plan.stacked((sizes.value_heads,), Kind.VECTOR, constant(1.0))
        self.dtype = plan.dtype

    def __call__(self, x: Hidden, positions: Positions, context: AnyContext) -> tuple[Hidden, AnyContext]:
        sizes, (rows, length, _) = self.sizes, x.shape
        memory = context.recall() or Memory.blank(sizes, rows)
        mixed, recent = self.conv1d(self.in_proj_qkv(x), positions, memory.recent)

        def heads(y: Array, count: int) -> Heads:
            repeated = jnp.repeat(y.reshape(rows, length, count, -1), sizes.value_heads // count, axis=2)
            return constrain(repeated, "rows", None, "heads")

        def unit(y: Hidden, scale: float = 1.0) -> Heads:
            wide = y.reshape(rows, length, sizes.key_heads, -1).astype(jnp.float32)
            wide *= scale * jax.lax.rsqrt((wide * wide).sum(-1, keepdims=True) + 1e-6)
            return heads(wide.astype(y.dtype), sizes.key_heads)

        key_width = sizes.key_heads * sizes.key_dim
        queries, keys, values = jnp.split(mixed, [key_width, 2 * key_width], axis=-1)
        speed, bias = (param[...].astype(jnp.float32) for param in (self.A_log, self.dt_bias))
        real = (positions >= 0)[..., None]
        log_decays = -jnp.exp(speed) * jax.nn.softplus(self.in_proj_a(x) + bias) * real
        rates = jax.nn.sigmoid(self.in_proj_b(x).astype(jnp.float32)) * real
        outputs, matrix = delta_rule(
            unit(queries, sizes.key_dim**-0.5),
            unit(keys),
            heads(values, sizes.value_heads),
            log_decays,
            rates,
            positions == 0,
            memory.matrix,
            self.dtype,
        )
        gated = self.norm(outputs) * jax.nn.silu(heads(self.in_proj_z(x), sizes.value_heads))
        return self.out_proj(gated.reshape(rows, length, -1)), context.remember(Memory(recent, matrix))
