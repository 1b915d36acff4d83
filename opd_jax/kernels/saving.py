"""What the backward pass keeps without `remat`: costly results. Elementwise work is cheaper to redo."""

from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from opd_jax.parallel.devices import platform

COSTLY = "costly"


def _is_cudnn(primitive: Any, *_: Any, **__: Any) -> bool:
    """Its results cannot be given names."""
    return primitive.name == "dot_product_attention_fwd_wrapper"


KEEP_COSTLY = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.save_only_these_names(COSTLY), _is_cudnn
)


def costly(x: Array) -> Array:
    return checkpoint_name(computed_once(x), COSTLY)


@jax.custom_jvp
def computed_once(product: Array) -> Array:
    """If a scan both uses a product and saves it for the backward pass, XLA would have cuBLAS compute it twice."""
    return product


@computed_once.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return jax.lax.optimization_barrier(primals[0]) if platform() == "gpu" else primals[0], tangents[0]
