"""A model as it crosses the jit boundary: a flat dict of weights, and static facts about them."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx, struct
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from opd_jax.models.architecture import Architecture, Lora
from opd_jax.models.decoder import Decoder
from opd_jax.models.layers import AnyContext, Blueprint, Hidden, Positions
from opd_jax.parallel.mesh import Axes, sharding
from opd_jax.parallel.products import product

Weights = dict[str, Array]
WeightShapes = dict[str, jax.ShapeDtypeStruct]


@struct.dataclass
class Model:
    weights: Weights
    architecture: Architecture = struct.field(pytree_node=False)
    lora: Lora | None = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False)  # of computation
    mesh: Mesh = struct.field(pytree_node=False)
    attention: str = struct.field(pytree_node=False, default="blockwise")  # or one of KERNELS

    def __call__(
        self, tokens: Int[Array, "rows length"], positions: Positions, context: AnyContext, remat: bool = False
    ) -> tuple[Hidden, AnyContext]:
        graph = nnx.graphdef(self._decoder)
        decoder = nnx.merge(graph, unflatten_dict(self.weights, sep="."))
        return decoder(tokens, positions, context, remat)

    @property
    def _decoder(self) -> Decoder:
        return _declare(Blueprint(self.architecture, self.lora, self.dtype))

    @property
    def head_name(self) -> str:
        return "embed_tokens.weight" if self.architecture.tied_head else "lm_head.weight"

    @property
    def head(self) -> Float[Array, "vocab width"]:
        return self.weights[self.head_name]

    @property
    def trainable(self) -> Weights:
        """The adapter if there is one, else everything."""
        return {name: weight for name, weight in self.weights.items() if not self.lora or is_adapter(name)}

    def with_weights(self, weights: Weights) -> "Model":
        return replace(self, weights=self.weights | weights)

    def shapes(self, dtype: str, skip: Axes = ()) -> WeightShapes:
        """Every weight that this model should have, with its sharding."""
        shapes = {}
        for path, param in nnx.to_flat_state(nnx.state(self._decoder)):
            shape = param.get_value().shape
            where = sharding(self.mesh, param.axes, shape, skip)
            shapes[".".join(map(str, path))] = jax.ShapeDtypeStruct(shape, dtype, sharding=where)
        return shapes

    def constrain(self, weights: Weights, skip: Axes = ()) -> Weights:
        """Inside a jitted step, gives weights or their gradients the weights' shardings."""
        shapes = self.shapes(self.dtype, skip)
        return {name: jax.lax.with_sharding_constraint(x, shapes[name].sharding) for name, x in weights.items()}


@functools.cache
def _declare(plan: Blueprint) -> Decoder:
    return Decoder(plan)


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A", ".lora_B"))


def is_matrix(name: str) -> bool:
    """Whether tokens are multiplied by it. The rest are norms, biases and the like."""
    return not name.endswith(("norm.weight", "bias", "conv1d.weight", "A_log"))


def add_adapter(model: Model, lora: Lora, seed: int) -> Model:
    """Adds a float32 adapter that changes nothing yet: A is uniform in +-1/sqrt(inputs), and B is zero."""
    model = replace(model, lora=lora)
    shapes = {name: target.shape for name, target in model.shapes("float32").items() if is_adapter(name)}

    @jax.jit
    def make(key: Array) -> Weights:
        adapter = {}
        for own_key, (name, shape) in zip(jax.random.split(key, len(shapes)), shapes.items(), strict=True):
            bound = shape[-1] ** -0.5
            adapter[name] = (
                jax.random.uniform(own_key, shape, minval=-bound, maxval=bound)
                if name.endswith("A")
                else jnp.zeros(shape)
            )
        return model.constrain(adapter)

    return model.with_weights(make(jax.random.key(seed)))


@functools.partial(jax.jit, static_argnames="lora", donate_argnames="base")
def merge_adapter(base: Model, adapter: Weights, lora: Lora) -> Model:
    """Folds an adapter into the matrices of `base`, which it consumes. The sum is taken in float32."""
    merged = {}
    for name, weight in base.weights.items():
        stem = name.removesuffix("weight")
        if stem + "lora_A" in adapter:
            change = product("...or,...ri->...oi", adapter[stem + "lora_B"], adapter[stem + "lora_A"], "float32")
            merged[name] = (weight + lora.scale * change).astype(weight.dtype)
    return base.with_weights(base.constrain(merged))
