"""A model as it crosses the jit boundary: a flat dict of weights, and static facts about them."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, struct
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh
from jaxtyping import Array, Shaped

from opd_jax.kernels.table import Kernels
from opd_jax.models.architecture import Architecture, Lora
from opd_jax.models.decoder import Decoder
from opd_jax.models.layers import Blueprint
from opd_jax.parallel.mesh import Axes, sharding
from opd_jax.parallel.products import product
from opd_jax.parallel.storage import Trained, stored_as

Weights = dict[str, Array]
WeightShapes = dict[str, jax.ShapeDtypeStruct]


@struct.dataclass
class Model:
    own: dict[str, Any]  # the weights that are not in `frozen`
    architecture: Architecture = struct.field(pytree_node=False)
    lora: Lora | None = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False)  # of computation
    mesh: Mesh = struct.field(pytree_node=False)
    kernels: Kernels = struct.field(pytree_node=False, default=Kernels())
    joined: int = struct.field(pytree_node=False, default=0)  # in the sampler's copy; see `Projections`
    # One dict for all the models that stand on these weights, so that taking an array out of it frees the memory.
    frozen: dict[str, Any] = struct.field(default_factory=dict)

    @property
    def weights(self) -> Weights:
        return self.frozen | self.own

    @property
    def decoder(self) -> Decoder:
        """With these weights."""
        return nnx.merge(nnx.graphdef(_declare(self._blueprint)), unflatten_dict(self.weights, sep="."))

    @property
    def _blueprint(self) -> Blueprint:
        return Blueprint(self.architecture, self.lora, self.dtype, self.kernels, self.joined)

    @property
    def head_name(self) -> str:
        return "embed_tokens.weight" if self.architecture.tied_head else "lm_head.weight"

    @property
    def head(self) -> Shaped[Array, "vocab width"]:
        return self.weights[self.head_name]

    @property
    def trainable(self) -> Weights:
        """The adapter if there is one, else everything."""
        return {name: weight for name, weight in self.weights.items() if not self.lora or is_adapter(name)}

    @property
    def exchanged_bytes(self) -> int:
        """For each token, when the tensor axis adds up the parts of a layer's output."""
        return self.architecture.width * jnp.dtype(self.dtype).itemsize

    def with_weights(self, weights: Weights | WeightShapes | dict[str, Trained]) -> "Model":
        """With shapes for weights, a model can be planned and compiled."""
        return replace(self, own={**self.own, **weights})

    def without_weights(self) -> "Model":
        return replace(self, own={}, frozen={})

    def shapes(self, dtype: str, skip: Axes = ()) -> WeightShapes:
        """Every weight that this model should have, with its sharding."""

        @functools.cache
        def placed(shape: tuple[int, ...], axes: Axes) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(self.mesh, axes, shape, skip))

        return {name: placed(*layout) for name, layout in _layouts(self._blueprint).items()}

    def constrain(self, weights: Weights, skip: Axes = ()) -> Weights:
        """Inside a jitted step, gives weights or their gradients the weights' shardings."""
        shapes = self.shapes(self.dtype, skip)
        return {name: jax.lax.with_sharding_constraint(x, shapes[name].sharding) for name, x in weights.items()}


class model_jit:
    """`jax.jit` for a function that takes a model, with the compiler's options that its kernels ask for."""

    def __init__(self, function: Callable[..., Any], **settings: Any):
        functools.update_wrapper(self, function)
        self._jit = functools.cache(lambda options: jax.jit(function, compiler_options=dict(options), **settings))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._for(arguments)(*arguments, **keywords)

    def trace(self, *arguments: Any, **keywords: Any) -> jax.stages.Traced:
        return self._for(arguments).trace(*arguments, **keywords)

    def _for(self, arguments: Iterable[Any]) -> Any:
        model = next(each for each in arguments if isinstance(each, Model))
        return self._jit(tuple(model.kernels.compiler_options.items()))


def working_copy(model: Model) -> Model:
    """With the trained weights in the computation dtype. Made once an update, so that no layer converts them."""
    return model if model.dtype == "float32" else model.with_weights(_narrowed(model.trainable, model.dtype))


@functools.partial(jax.jit, static_argnames="dtype")
def _narrowed(weights: Weights, dtype: str) -> Weights:
    return {name: stored_as(weight, dtype) for name, weight in weights.items()}


@functools.cache
def _declare(plan: Blueprint) -> Decoder:
    return Decoder(plan)


@functools.cache
def _layouts(plan: Blueprint) -> dict[str, tuple[tuple[int, ...], Axes]]:
    """Each weight's shape and logical axes."""
    params = nnx.to_flat_state(nnx.state(_declare(plan)))
    return {".".join(map(str, path)): (param.get_value().shape, param.axes) for path, param in params}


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
            if name.endswith("A"):
                bound = shape[-1] ** -0.5
                adapter[name] = jax.random.uniform(own_key, shape, minval=-bound, maxval=bound)
            else:
                adapter[name] = jnp.zeros(shape)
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
