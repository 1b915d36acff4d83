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
from opd_jax.models.parameters import Kind
from opd_jax.parallel.mesh import Axes, sharding
from opd_jax.parallel.products import product
from opd_jax.parallel.storage import Trained, stored_as

Weights = dict[str, Array]
WeightShapes = dict[str, jax.ShapeDtypeStruct]
_KINDS: dict[str, Kind] = {}  # of every parameter that has been declared, since an optimizer is given only names


@struct.dataclass
class Model:
    own: dict[str, Any]  # the weights that are not in `frozen`
    architecture: Architecture = struct.field(pytree_node=False)
    lora: Lora | None = struct.field(pytree_node=False)
    dtype: str = struct.field(pytree_node=False)  # of computation
    mesh: Mesh = struct.field(pytree_node=False)
    kernels: Kernels = struct.field(pytree_node=False, default=Kernels())
    joined: int = struct.field(pytree_node=False, default=0)  # in the sampler's copy; see `Projections`
    # Models that share frozen weights share this dict, so removing an array from it frees its memory.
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
    def declared(self) -> dict[str, nnx.Param]:
        return parameters_of(self._blueprint)

    @property
    def head_name(self) -> str:
        return "embed_tokens.weight" if self.architecture.tied_head else "lm_head.weight"

    @property
    def head(self) -> Shaped[Array, "vocab width"]:
        return self.weights[self.head_name]

    @property
    def trainable(self) -> Weights:
        """The adapter if there is one, else everything."""
        declared = self.declared
        return {name: x for name, x in self.weights.items() if not self.lora or declared[name].kind is Kind.ADAPTER}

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

        return {name: placed(param.get_value().shape, param.axes) for name, param in self.declared.items()}

    def adapter_shapes(self, dtype: str) -> WeightShapes:
        return {name: shape for name, shape in self.shapes(dtype).items() if self.declared[name].kind is Kind.ADAPTER}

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
def parameters_of(plan: Blueprint) -> dict[str, nnx.Param]:
    parameters = {".".join(map(str, path)): param for path, param in nnx.to_flat_state(nnx.state(_declare(plan)))}
    _KINDS.update({name: param.kind for name, param in parameters.items()})
    return parameters


def is_matrix(name: str) -> bool:
    """Whether a model's weight of this name was declared as a matrix, its own or an adapter's."""
    return _KINDS[name] is not Kind.VECTOR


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
