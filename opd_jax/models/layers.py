"""The decoder's basic modules, named and laid out as in Hugging Face checkpoints.

Modules are declared with shapes and logical axes only; `Model` supplies the arrays. The weights of a block's
repeats are stacked on a leading axis, which the scan over them takes off before a module is called.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Float32, Int

from opd_jax.models.architecture import FULL, SLIDING, Architecture, Lora, Recurrence
from opd_jax.parallel.mesh import Axes, constrain
from opd_jax.parallel.products import project
from opd_jax.parallel.storage import rounded

Hidden = Float[Array, "rows length width"]
Heads = Float[Array, "rows length heads dim"]
KeyHeads = Float[Array, "rows length kv_heads dim"]
Positions = Int[Array, "rows length"]  # 0 starts a sequence; -1 is padding after a cached one, or an idle slot
Multiply = Callable[[Array, Array, str, str], Array]  # as `project`

# Marks the results that the backward pass keeps. The elementwise work between them is cheaper to redo.
COSTLY = "costly"


class Memory(NamedTuple):
    """What a recurrent layer knows of the tokens so far."""

    recent: Float32[Array, "rows taps-1 channels"]
    matrix: Float32[Array, "rows heads key_dim value_dim"]

    @classmethod
    def blank(cls, sizes: Recurrence, *rows: int) -> Self:
        matrix = jnp.zeros((*rows, sizes.value_heads, sizes.key_dim, sizes.value_dim))
        return cls(jnp.zeros((*rows, sizes.taps - 1, sizes.channels)), matrix)


class Context(Protocol):
    """What a layer's tokens see: each other in a packed row, or that layer's cache. A pytree."""

    def attend(
        self, queries: Heads, keys: KeyHeads, values: KeyHeads, positions: Positions, window: int = 0
    ) -> tuple[Heads, Self]:
        """With a `window`, a query sees only that many tokens, up to itself."""
        ...

    def recall(self) -> Memory | None: ...

    def remember(self, memory: Memory) -> Self: ...


class Memoryless:
    """For contexts in which every sequence is whole."""

    def recall(self) -> None:
        return None

    def remember(self, memory: Memory) -> Self:
        return self


AnyContext = TypeVar("AnyContext", bound=Context)


class Blueprint(NamedTuple):
    architecture: Architecture
    lora: Lora | None
    dtype: str  # of computation

    def stacked(self, shape: tuple[int, ...], axes: Axes = ()) -> nnx.Param:
        return declare((self.architecture.repeats, *shape), (None, *axes))


def declare(shape: tuple[int, ...], axes: Axes = ()) -> nnx.Param:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), axes=axes)


class Linear(nnx.Module):
    """A matrix, or one for each expert, with its bias and adapter if it has them."""

    def __init__(self, name: str, shape: tuple[int, ...], axes: Axes, plan: Blueprint):
        *experts, outputs, inputs = shape
        lead, lora = ("experts",) * len(experts), plan.lora
        self.dtype = plan.dtype
        self.weight = plan.stacked(shape, lead + axes)
        self.bias = plan.stacked((outputs,), axes[:1]) if name in plan.architecture.biased else None
        self.lora_scale = None
        if lora and name in lora.targets:
            self.lora_scale = lora.scale
            self.lora_A = plan.stacked((*experts, lora.rank, inputs), (*lead, None, axes[1]))
            self.lora_B = plan.stacked((*experts, outputs, lora.rank), (*lead, axes[0], None))

    def __call__(self, x: Float[Array, "... inputs"], multiply: Multiply = project) -> Float[Array, "... outputs"]:
        # With nothing to add, it is rounded at once, which halves what the tensor axis exchanges.
        final = self.lora_scale is None and self.bias is None
        y = multiply(x, self.weight[...], self.dtype, x.dtype.name if final else "float32")
        if self.lora_scale is not None:
            down = multiply(x, self.lora_A[...], self.dtype, x.dtype.name)
            y += self.lora_scale * multiply(down, self.lora_B[...], self.dtype, "float32")
        if self.bias is not None:
            y += rounded(self.bias[...], self.dtype, jnp.float32)
        return checkpoint_name(y.astype(x.dtype), COSTLY)


class RMSNorm(nnx.Module):
    def __init__(self, weight: nnx.Param, plan: Blueprint, offset: float | None = None):
        self.weight = weight
        self.offset = plan.architecture.family.norm_offset if offset is None else offset
        self.epsilon, self.dtype = plan.architecture.norm_epsilon, plan.dtype

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (wide * (self.offset + rounded(self.weight[...], self.dtype, jnp.float32))).astype(x.dtype)


class SelfAttention(nnx.Module):
    def __init__(self, kind: str, plan: Blueprint):
        self.spec = spec = plan.architecture
        self.window = spec.window if kind == SLIDING else 0
        self.rope = {FULL: spec.rope, SLIDING: spec.window_rope}.get(kind)
        query_width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = Linear("q_proj", (query_width * (1 + spec.family.hybrid), spec.width), ("heads", "embed"), plan)
        self.k_proj = Linear("k_proj", (kv_width, spec.width), ("heads", "embed"), plan)
        self.v_proj = Linear("v_proj", (kv_width, spec.width), ("heads", "embed"), plan)
        self.o_proj = Linear("o_proj", (spec.width, query_width), ("embed", "heads"), plan)
        if spec.family.qk_norm:
            whole = spec.family.qk_norm == "all heads"
            self.q_norm = RMSNorm(plan.stacked((query_width if whole else spec.head_dim,)), plan)
            self.k_norm = RMSNorm(plan.stacked((kv_width if whole else spec.head_dim,)), plan)

    def __call__(self, x: Hidden, positions: Positions, context: AnyContext) -> tuple[Hidden, AnyContext]:
        spec = self.spec
        queries, keys, values = (
            constrain(linear(x).reshape(*x.shape[:2], heads, -1), "rows", None, "heads")
            for linear, heads in ((self.q_proj, spec.heads), (self.k_proj, spec.kv_heads), (self.v_proj, spec.kv_heads))
        )
        queries, gates = jnp.split(queries, [spec.head_dim], axis=-1)
        if spec.family.qk_norm:
            queries, keys = _normalised(queries, self.q_norm), _normalised(keys, self.k_norm)
        if self.rope:
            queries, keys = self.rope.rotate(queries, positions), self.rope.rotate(keys, positions)
        if spec.query_scale != 1:
            queries = (queries.astype(jnp.float32) * spec.query_scale).astype(queries.dtype)
        attended, context = context.attend(queries, keys, values, positions, self.window)
        if spec.family.hybrid:
            attended *= jax.nn.sigmoid(gates)
        return self.o_proj(attended.reshape(*x.shape[:2], -1)), context


def _normalised(x: Heads, norm: RMSNorm) -> Heads:
    """Over one head or over all, whichever the norm is as wide as."""
    return norm(x.reshape(*x.shape[:2], -1, norm.weight.shape[-1])).reshape(x.shape)


class MLP(nnx.Module):
    def __init__(self, plan: Blueprint, experts: tuple[int, ...] = (), inner: int = 0):
        width, inner = plan.architecture.width, inner or plan.architecture.mlp_width
        self.activation = {"silu": jax.nn.silu, "gelu_pytorch_tanh": jax.nn.gelu}[plan.architecture.family.activation]
        self.gate_proj = Linear("gate_proj", (*experts, inner, width), ("mlp", "embed"), plan)
        self.up_proj = Linear("up_proj", (*experts, inner, width), ("mlp", "embed"), plan)
        self.down_proj = Linear("down_proj", (*experts, width, inner), ("embed", "mlp"), plan)

    def __call__(self, x: Float[Array, "*tokens width"], multiply: Multiply = project) -> Float[Array, "*tokens width"]:
        inner = self.activation(self.gate_proj(x, multiply)) * self.up_proj(x, multiply)
        return self.down_proj(constrain(inner, "rows", None, "mlp"), multiply)
