"""A mixture of experts. Tokens are sorted by expert and multiplied in groups, so that none is dropped."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float32, Int

from opd_jax.models.grouped_gpu import tile_for, tiled_product
from opd_jax.models.layers import MLP, Blueprint, Hidden, Linear
from opd_jax.parallel.devices import has_kernels, platform, round_up
from opd_jax.parallel.mesh import local_partition, per_device
from opd_jax.parallel.products import grouped_product

Routing = Float32[Array, "rows length active"]


class MixtureOfExperts(nnx.Module):
    def __init__(self, plan: Blueprint):
        assert plan.architecture.experts
        self.sizes = plan.architecture.experts
        self.gate = Linear("gate", (self.sizes.total, plan.architecture.width), (None, "embed"), plan)
        self.experts = MLP(plan, (self.sizes.total,))
        if self.sizes.shared_width:
            self.shared_expert = MLP(plan, inner=self.sizes.shared_width)
            self.shared_expert_gate = Linear("shared_expert_gate", (1, plan.architecture.width), (None, "embed"), plan)

    def __call__(self, x: Hidden) -> Hidden:
        if not self.sizes.shared_width:
            return self._routed(x)
        return self._routed(x) + jax.nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)

    def _routed(self, x: Hidden) -> Hidden:
        shares, chosen = jax.lax.top_k(jax.nn.softmax(self.gate(x).astype(jnp.float32)), self.sizes.active)
        if self.sizes.renormalise:
            shares /= shares.sum(-1, keepdims=True)

        # Each device sorts its own tokens, and has its slice of every expert's inner width.
        def layout(param: nnx.Param) -> PartitionSpec:
            return local_partition(tuple(axis if axis == "mlp" else None for axis in param.axes[1:]), param.shape)

        graph, params = nnx.split(self.experts)
        layouts = jax.tree.map(layout, params, is_leaf=lambda node: isinstance(node, nnx.Param))
        sliced_over = layouts["up_proj"]["weight"][1]

        def run(params: nnx.State, x: Hidden, shares: Routing, chosen: Int[Array, "rows length active"]) -> Hidden:
            tile = tile_for(chosen.size, self.sizes.total) if uses_kernel() else 1
            places, sources, counts = _sorted(chosen, self.sizes.total, tile)
            multiply = functools.partial(tiled_product, tile=tile) if tile > 1 else grouped_product
            tokens = x.reshape(-1, x.shape[-1]).at[sources].get(mode="fill", fill_value=0)
            outputs = nnx.merge(graph, params)(tokens, functools.partial(multiply, counts=counts))
            mixed = (outputs[places] * shares[..., None]).sum(-2)
            return (jax.lax.psum(mixed, sliced_over) if sliced_over else mixed).astype(x.dtype)

        rows = local_partition(("rows",), x.shape)
        return per_device(run, (layouts, rows, rows, rows), rows)(params, x, shares, chosen)


def uses_kernel() -> bool:
    """A TPU has grouped products of its own."""
    return platform() == "gpu" and has_kernels()


def _sorted(
    chosen: Int[Array, "rows length active"], experts: int, tile: int
) -> tuple[Int[Array, "rows length active"], Int[Array, " places"], Int[Array, " experts"]]:
    """Each choice's place in the experts' runs, each place's token, and the runs' lengths, padded to whole tiles."""
    flat = chosen.ravel()
    order, counts = jnp.argsort(flat), jnp.bincount(flat, length=experts)
    padding = -counts % tile
    shift = (jnp.cumsum(padding) - padding)[flat[order]]
    places = jnp.zeros_like(flat).at[order].set(jnp.arange(len(flat)) + shift, unique_indices=True)
    tokens, size = jnp.arange(len(flat)) // chosen.shape[-1], round_up(len(flat) + experts * (tile - 1), tile)
    sources = jnp.full(size, len(flat)).at[places].set(tokens, unique_indices=True)  # padding names no token
    return places.reshape(chosen.shape), sources, counts + padding
