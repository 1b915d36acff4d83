"""The one decoder of every family: an embedding, a block of layers repeated under a scan, and a norm."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from opd_jax.kernels.saving import KEEP_COSTLY
from opd_jax.kernels.shapes import Positions
from opd_jax.models.architecture import LINEAR
from opd_jax.models.experts import MixtureOfExperts
from opd_jax.models.layers import (
    MLP,
    AnyContext,
    Blueprint,
    Context,
    Hidden,
    RMSNorm,
    SelfAttention,
)
from opd_jax.models.parameters import Kind, declare, normal
from opd_jax.models.recurrence import GatedDeltaNet
from opd_jax.parallel.mesh import constrain
from opd_jax.parallel.storage import activation_dtype, ready

TokenIds = Int[Array, "rows length"]
# transformers' names for the norms before and after the attention, and before and after the MLP.
_NORMS = {
    "before": ("input_layernorm", "", "post_attention_layernorm", ""),
    "after": ("", "post_attention_layernorm", "", "post_feedforward_layernorm"),
    "around": (
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
}


class Layer(nnx.Module):
    def __init__(self, kind: str, plan: Blueprint):
        self.kind, spec = kind, plan.architecture
        self.norms = _NORMS[spec.family.norms]
        for name in filter(None, self.norms):
            setattr(self, name, RMSNorm(spec.width, plan))
        if kind == LINEAR:
            self.linear_attn = GatedDeltaNet(plan)
        else:
            self.self_attn = SelfAttention(kind, plan)
        self.mlp = MixtureOfExperts(plan) if spec.experts else MLP(plan)

    def __call__(self, x: Hidden, positions: Positions, context: AnyContext) -> tuple[Hidden, AnyContext]:
        mix = self.linear_attn if self.kind == LINEAR else self.self_attn
        before_mix, after_mix, before_mlp, after_mlp = (getattr(self, name) if name else _same for name in self.norms)
        # Between the products, the tokens of a row are split over the tensor axis; within them, they are not.
        mixed, context = mix(constrain(before_mix(x), "rows"), positions, context)
        x = constrain(x + after_mix(constrain(mixed, "rows")), "rows", "tokens")
        changed = self.mlp(constrain(before_mlp(x), "rows"))
        return constrain(x + after_mlp(constrain(changed, "rows")), "rows", "tokens"), context


def _same(x: Hidden) -> Hidden:
    return x


class TokenTable(nnx.Module):
    def __init__(self, plan: Blueprint):
        shape = plan.architecture.vocab_rows, plan.architecture.width
        self.weight = declare(shape, Kind.MATRIX, normal(plan.deviation), ("vocab", "embed"))


class Decoder(nnx.Module):
    """Tokens to final hidden states. The head is applied elsewhere, a chunk of tokens at a time."""

    def __init__(self, plan: Blueprint):
        self.spec, self.dtype = plan.architecture, plan.dtype
        self.embed_tokens = TokenTable(plan)
        self.block = nnx.Dict({str(place): Layer(kind, plan) for place, kind in enumerate(self.spec.block)})
        self.norm = RMSNorm(self.spec.width, plan, stacked=False)
        if not self.spec.tied_head:
            self.lm_head = TokenTable(plan)

    def __call__(self, tokens: TokenIds, positions: Positions, rows: Context, remat: bool) -> Hidden:
        """Whole sequences, in packed rows."""
        kinds = self.spec.block

        # The scan alone keeps XLA from merging a lone layer's two passes.
        @functools.partial(
            jax.checkpoint, prevent_cse=len(kinds) > 1 or self.spec.repeats == 1, policy=None if remat else KEEP_COSTLY
        )
        def run_layer(layer: Layer, x: Hidden) -> Hidden:
            return ready(layer, self.dtype)(x, positions, rows)[0]

        def run_block(x: Hidden, scanned: nnx.Dict) -> tuple[Hidden, None]:
            block = jax.tree.map_with_path(_look_up_master, scanned, self.block)
            for place in range(len(kinds)):
                x = run_layer(block[str(place)], x)
            return x, None

        x, _ = jax.lax.scan(run_block, self._embed(tokens), jax.tree.map_with_path(_number_master, self.block))
        return constrain(ready(self.norm, self.dtype)(x), "rows")

    def extend(
        self, tokens: TokenIds, positions: Positions, caches: Sequence[AnyContext]
    ) -> tuple[Hidden, list[AnyContext]]:
        """The next tokens of cached sequences. A scan would copy each layer's weights, so the block is all layers."""
        assert self.spec.repeats == 1

        @jax.jit  # so that equal layers are traced once
        def run_layer(layer: Layer, x: Hidden, cache: AnyContext) -> tuple[Hidden, AnyContext]:
            layer = jax.tree.map(lambda stack: stack[0], layer)
            return ready(layer, self.dtype, after=x)(x, positions, cache)

        x, updated = self._embed(tokens), []
        for place, cache in enumerate(caches):
            x, cache = run_layer(self.block[str(place)], x, cache)
            updated.append(cache)
        return ready(self.norm, self.dtype)(x), updated

    def _embed(self, tokens: TokenIds) -> Hidden:
        # Each shard looks up its columns for its replica's rows. Left to itself, XLA builds every row on every device.
        def look_up(table: Array) -> Array:
            return constrain(table[constrain(tokens, "replicas")], "replicas", None, "embed")

        x = ready(jax.tree.map(look_up, self.embed_tokens.weight.get_value()), self.dtype)
        x = constrain(x.astype(activation_dtype(self.dtype)), "rows")
        if self.spec.family.scaled_embedding:
            x *= self.spec.width**0.5
        return constrain(x, "rows", "tokens")


# A kernel writes the experts' gradient, which is then added to its layer's part of the sum. XLA does that in place only
# if the layer's number is an input of the scan. Otherwise it first copies that part out.


def _is_experts_master(path: jax.tree_util.KeyPath) -> bool:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return ".experts." in name and name.endswith(".master")


def _number_master(path: jax.tree_util.KeyPath, stack: Array) -> Array:
    return jnp.arange(len(stack)) if _is_experts_master(path) else stack


def _look_up_master(path: jax.tree_util.KeyPath, scanned: Array, stack: Array) -> Array:
    if not _is_experts_master(path):
        return scanned
    return jax.lax.dynamic_index_in_dim(stack, scanned, keepdims=False, allow_negative_indices=False)
