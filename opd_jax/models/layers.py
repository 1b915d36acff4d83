"""The decoder's basic modules, named and laid out as in Hugging Face checkpoints.

Modules only declare their parameters; `Model` supplies the arrays. The weights of a block's
repeats are stacked on a leading axis. Before a module is called, the decoder takes that off and rounds the weights
to the computation dtype.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float, Float32, PRNGKeyArray

from opd_jax.kernels.attention import Rows
from opd_jax.kernels.saving import costly
from opd_jax.kernels.shapes import Heads, KeyHeads, Positions
from opd_jax.kernels.table import Kernels
from opd_jax.models.architecture import FULL, SLIDING, Architecture, Lora, Recurrence
from opd_jax.models.parameters import Kind, constant, declare, normal
from opd_jax.parallel.mesh import Axes, constrain
from opd_jax.parallel.products import project

Hidden = Float[Array, "rows length width"]
Multiply = Callable[[Array, Array, str, str], Array]  # as `project`

# The sampler's copy multiplies by these as one matrix, which a tick reads faster than several.
JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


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


@struct.dataclass
class WholeSequences:
    """The context of packed rows, which keep nothing for later."""

    rows: Rows

    def attend(
        self, queries: Heads, keys: KeyHeads, values: KeyHeads, positions: Positions, window: int = 0
    ) -> tuple[Heads, Self]:
        return self.rows.attend(queries, keys, values, positions, window), self

    def recall(self) -> None:
        return None

    def remember(self, memory: Memory) -> Self:
        return self


AnyContext = TypeVar("AnyContext", bound=Context)


class Blueprint(NamedTuple):
    architecture: Architecture
    lora: Lora | None
    dtype: str  # of computation
    kernels: Kernels
    joined: int = 0  # see `Projections`
    deviation: float = 0.02  # of a new matrix

    def stacked(self, shape: tuple[int, ...], kind: Kind, initialiser: Initializer, axes: Axes = ()) -> nnx.Param:
        """One for each repeat of the block."""
        return declare((self.architecture.repeats, *shape), kind, initialiser, (None, *axes))


def _uniform_by_inputs(key: PRNGKeyArray, shape: Sequence[int], *_: Any, **__: Any) -> Array:
    """As PEFT starts an adapter's A."""
    return jax.random.uniform(key, shape, minval=-(shape[-1] ** -0.5), maxval=shape[-1] ** -0.5)


class Linear(nnx.Module):
    """A matrix, or one for each expert, with its bias and adapter if it has them."""

    def __init__(self, name: str, shape: tuple[int, ...], axes: Axes, plan: Blueprint):
        *experts, outputs, inputs = shape
        lead, names = ("experts",) * len(experts), set(JOINED.get(name, [name]))
        self.dtype = plan.dtype
        self.weight = plan.stacked(shape, Kind.MATRIX, normal(plan.deviation), lead + axes)
        biased = names & plan.architecture.biased
        self.bias = plan.stacked((outputs,), Kind.VECTOR, constant(0.0), axes[:1]) if biased else None
        self.lora_scale = None
        if plan.lora and (rank := plan.lora.rank * len(names & plan.lora.targets)):
            self.lora_scale = plan.lora.scale
            self.lora_A = plan.stacked(
                (*experts, rank, inputs), Kind.ADAPTER, _uniform_by_inputs, (*lead, None, axes[1])
            )
            self.lora_B = plan.stacked((*experts, outputs, rank), Kind.ADAPTER, constant(0.0), (*lead, axes[0], None))

    def __call__(self, x: Float[Array, "... inputs"], multiply: Multiply = project) -> Float[Array, "... outputs"]:
        # Results have the activations' dtype. cuBLAS adds the other terms to the main product before it rounds that.
        y = multiply(x, self.weight[...], self.dtype, x.dtype.name)
        if self.lora_scale is not None:
            down = costly(self.lora_scale * multiply(x, self.lora_A[...], self.dtype, x.dtype.name))
            y += multiply(down, self.lora_B[...], self.dtype, x.dtype.name)
        if self.bias is not None:
            y = (y + self.bias[...].astype(jnp.float32)).astype(x.dtype)
        return costly(y)


class Projections(nnx.Module):
    """A module that multiplies its input by several matrices.

    With `plan.joined` they are one, made of so many parts, each with its share of every matrix. That many devices can
    then split it as they would split each.
    """

    def declare_matrices(self, name: str, sizes: Sequence[int], axis: str, plan: Blueprint, lead: tuple = ()) -> None:
        self.name, self.sizes, self.parts = name, tuple(sizes), joined_parts(sizes, plan.joined)
        width, axes = plan.architecture.width, (axis, "embed")
        if plan.joined:
            setattr(self, name, Linear(name, (*lead, sum(sizes), width), axes, plan))
        else:
            for each, size in zip(JOINED[name], sizes, strict=True):
                setattr(self, each, Linear(each, (*lead, size, width), axes, plan))

    def project_all(self, x: Float[Array, "... width"], multiply: Multiply = project) -> list[Array]:
        if not self.parts:
            return [getattr(self, name)(x, multiply) for name in JOINED[self.name]]
        shares = [size // self.parts for size in self.sizes]
        y = getattr(self, self.name)(x, multiply).reshape(*x.shape[:-1], self.parts, -1)
        return [each.reshape(*x.shape[:-1], -1) for each in jnp.split(y, np.cumsum(shares[:-1]), axis=-1)]


def joined_parts(sizes: Sequence[int], devices: int) -> int:
    return math.gcd(devices, *sizes) if devices else 0


class RMSNorm(nnx.Module):
    def __init__(self, width: int, plan: Blueprint, offset: float | None = None, stacked: bool = True):
        self.offset = plan.architecture.family.norm_offset if offset is None else offset
        self.weight = (plan.stacked if stacked else declare)((width,), Kind.VECTOR, constant(1.0 - self.offset))
        self.epsilon = plan.architecture.norm_epsilon

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (wide * (self.offset + self.weight[...].astype(jnp.float32))).astype(x.dtype)


class SelfAttention(Projections):
    def __init__(self, kind: str, plan: Blueprint):
        self.spec = spec = plan.architecture
        self.window = spec.window if kind == SLIDING else 0
        self.rope = {FULL: spec.rope, SLIDING: spec.window_rope}.get(kind)
        query_width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        gate_width = query_width if spec.family.gated_attention else 0
        self.declare_matrices("qkv_proj", (query_width + gate_width, kv_width, kv_width), "heads", plan)
        self.o_proj = Linear("o_proj", (spec.width, query_width), ("embed", "heads"), plan)
        if spec.family.qk_norm:
            whole = spec.family.qk_norm == "all heads"
            self.q_norm = RMSNorm(query_width if whole else spec.head_dim, plan)
            self.k_norm = RMSNorm(kv_width if whole else spec.head_dim, plan)

    def __call__(self, x: Hidden, positions: Positions, context: AnyContext) -> tuple[Hidden, AnyContext]:
        spec = self.spec
        queries, keys, values = (
            constrain(y.reshape(*x.shape[:2], heads, -1), "rows", None, "heads")
            for y, heads in zip(self.project_all(x), (spec.heads, spec.kv_heads, spec.kv_heads), strict=True)
        )
        queries, gates = jnp.split(queries, [spec.head_dim], axis=-1)
        if spec.family.qk_norm:
            queries, keys = _normalised(queries, self.q_norm), _normalised(keys, self.k_norm)
        if self.rope:
            queries, keys = self.rope.rotate(queries, positions), self.rope.rotate(keys, positions)
        if spec.query_scale != 1:
            queries = (queries.astype(jnp.float32) * spec.query_scale).astype(queries.dtype)
        attended, context = context.attend(queries, keys, values, positions, self.window)
        if spec.family.gated_attention:
            attended *= jax.nn.sigmoid(gates)
        return self.o_proj(attended.reshape(*x.shape[:2], -1)), context


def _normalised(x: Heads, norm: RMSNorm) -> Heads:
    """Over one head or over all, whichever the norm is as wide as."""
    return norm(x.reshape(*x.shape[:2], -1, norm.weight.shape[-1])).reshape(x.shape)


class MLP(Projections):
    def __init__(self, plan: Blueprint, experts: tuple[int, ...] = (), inner: int = 0):
        width, inner = plan.architecture.width, inner or plan.architecture.mlp_width
        self.activation = {"silu": jax.nn.silu, "gelu_pytorch_tanh": jax.nn.gelu}[plan.architecture.family.activation]
        self.declare_matrices("gate_up_proj", (inner, inner), "mlp", plan, experts)
        self.down_proj = Linear("down_proj", (*experts, width, inner), ("embed", "mlp"), plan)

    def __call__(
        self, x: Float[Array, "*tokens width"], multiply: Multiply = project, shares: Array | float = 1.0
    ) -> Float[Array, "*tokens width"]:
        """`shares` scale the output. Applied before the last product, they spare the backward pass that output."""
        gate, up = self.project_all(x, multiply)
        inner = (self.activation(gate) * up * shares).astype(x.dtype)
        return self.down_proj(constrain(inner, "rows", None, "mlp"), multiply)
