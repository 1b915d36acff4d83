"""A mixture of experts. Tokens are sorted by expert and multiplied in groups, so that none is dropped."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32, Int

from opd_jax.kernels.grouped import PRODUCTS, Products, grouped_product
from opd_jax.models.layers import MLP, Blueprint, Hidden, Linear
from opd_jax.parallel.devices import round_up
from opd_jax.parallel.exchange import Chosen, Shares, TokenStates, at_their_experts
from opd_jax.parallel.mesh import Axes, constrain, local_partition, per_device
from opd_jax.parallel.storage import activation_dtype

Routing = Float32[Array, "rows length active"]


class MixtureOfExperts(nnx.Module):
    def __init__(self, plan: Blueprint):
        assert plan.architecture.experts
        self.sizes, self.form = plan.architecture.experts, plan.kernels.grouped
        self.gate = Linear("gate", (self.sizes.total, plan.architecture.width), (None, "embed"), plan)
        self.experts = MLP(plan._replace(joined=0), (self.sizes.total,))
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

        graph, stored = nnx.split(self.experts)
        layouts = jax.tree.map(
            lambda param: local_partition(_working_axes(param), param.shape), stored, is_leaf=_is_param
        )
        params = jax.tree.map(functools.partial(_gather, dtype=self.gate.dtype), stored, is_leaf=_is_param)
        sliced_over = layouts["down_proj"]["weight"][2]

        def mix(params: nnx.State, tokens: TokenStates, shares: Shares, chosen: Chosen) -> TokenStates:
            return _mix(nnx.merge(graph, params), PRODUCTS[self.form], tokens, shares, chosen)

        def run(params: nnx.State, x: Hidden, shares: Routing, chosen: Int[Array, "rows length active"]) -> Hidden:
            flat = [array.reshape(-1, array.shape[-1]) for array in (x, shares, chosen)]
            own = nnx.merge(graph, params).down_proj.weight.shape[0]
            mixed = mix(params, *flat) if own == self.sizes.total else at_their_experts(mix, own, params, *flat)
            mixed = mixed.astype(x.dtype).reshape(x.shape)
            return jax.lax.psum(mixed, sliced_over) if sliced_over else mixed

        rows = local_partition(("rows",), x.shape)
        return per_device(run, (layouts, rows, rows, rows), rows)(params, x, shares, chosen)


def _is_param(node: object) -> bool:
    return isinstance(node, nnx.Param)


def _working_axes(param: nnx.Param) -> Axes:
    """A device works with its shard's experts, and its slice of their inner width."""
    working = {"experts": "own experts", "mlp": "mlp"}
    return tuple(working.get(axis) for axis in param.axes[1:])


def _gather(param: nnx.Param, dtype: str) -> nnx.Param:
    """Gathers a float32 weight in the computation dtype, and scatters its gradient in float32."""
    if param.dtype != jnp.float32:  # XLA gathers it as it is
        return param

    @jax.custom_jvp
    def gather(weight: Array) -> Array:
        narrow = constrain(weight.astype(activation_dtype(dtype)), *param.axes[1:])
        return constrain(narrow, *_working_axes(param)).astype(jnp.float32)

    gather.defjvps(lambda tangent, *_: tangent)
    return jax.tree.map(gather, param)


def _mix(experts: MLP, products: Products, tokens: TokenStates, shares: Shares, chosen: Chosen) -> TokenStates:
    """The sum of each token's experts' outputs, on one device."""
    count = experts.down_proj.weight.shape[0]
    tile = products.tile_for(chosen.size, count)
    places, sources, counts = sort_by_expert(chosen, count, tile)
    their_shares = jnp.zeros(len(sources)).at[places].set(shares, unique_indices=True)
    multiply = functools.partial(grouped_product, products, tile, counts)
    return _collect(experts(_deal(tokens, places, sources), multiply, their_shares[:, None]), places, sources)


# Each of these two is the other's gradient. JAX's own would be scatters, which are slower and add in no fixed order.


@jax.custom_vjp
def _deal(tokens: Array, places: Chosen, sources: Int[Array, " places"]) -> Float[Array, "places width"]:
    return tokens.at[sources].get(mode="fill", fill_value=0)


@jax.custom_vjp
def _collect(runs: Float[Array, "places width"], places: Chosen, sources: Int[Array, " places"]) -> Array:
    return runs[places].sum(1)


_deal.defvjp(lambda x, *ids: (_deal(x, *ids), ids), lambda ids, cotangent: (_collect(cotangent, *ids), None, None))
_collect.defvjp(lambda x, *ids: (_collect(x, *ids), ids), lambda ids, cotangent: (_deal(cotangent, *ids), None, None))


def sort_by_expert(
    chosen: Chosen, experts: int, tile: int
) -> tuple[Chosen, Int[Array, " places"], Int[Array, " experts"]]:
    """Each choice's place in the experts' runs, each place's token, and the runs' lengths, padded to whole tiles.

    A choice of the number `experts` is of none, and is placed after the last run.
    """
    flat = chosen.ravel()
    order, counts = jnp.argsort(flat), jnp.bincount(flat, length=experts + 1)
    padding = -counts % tile
    shift = (jnp.cumsum(padding) - padding)[flat[order]]
    places = jnp.zeros_like(flat).at[order].set(jnp.arange(len(flat)) + shift, unique_indices=True)
    tokens, size = jnp.arange(len(flat)) // chosen.shape[-1], round_up(len(flat) + experts * (tile - 1), tile)
    sources = jnp.full(size, len(flat)).at[places].set(tokens, unique_indices=True)  # padding names no token
    return places.reshape(chosen.shape), sources, (counts + padding)[:experts]
