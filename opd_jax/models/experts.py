"""A mixture of experts. Tokens are sorted by expert and multiplied in groups, so no token is dropped or padded."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float32, Int

from opd_jax.models.layers import MLP, Blueprint, Hidden, Linear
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
            order = jnp.argsort(chosen.ravel())
            counts = jnp.bincount(chosen.ravel(), length=self.sizes.total)
            tokens = x.reshape(-1, x.shape[-1])[order // self.sizes.active]
            outputs = nnx.merge(graph, params)(tokens, functools.partial(grouped_product, counts=counts))
            mixed = (outputs[jnp.argsort(order)].reshape(*chosen.shape, -1) * shares[..., None]).sum(-2)
            return (jax.lax.psum(mixed, sliced_over) if sliced_over else mixed).astype(x.dtype)

        rows = local_partition(("rows",), x.shape)
        return per_device(run, (layouts, rows, rows, rows), rows)(params, x, shares, chosen)
