"""A model to call from a notebook."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from opd_jax.checkpoints.compatibility import common_chat
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import resolve
from opd_jax.config import ChatFormat, Inference, MeshShape
from opd_jax.data.batch import Inputs
from opd_jax.errors import UserError
from opd_jax.models.head import hidden_states
from opd_jax.models.model import Model, model_jit
from opd_jax.parallel.devices import round_up, tiles
from opd_jax.parallel.mesh import on_mesh, row_shards
from opd_jax.parallel.products import project


class LoadedModel(NamedTuple):
    """Unpack it, or call it as `forward`."""

    tokenizer: Any  # transformers', with the template that the model was trained with
    forward: Callable[[Any], Float32[Array, "*rows length vocab"]]  # from token ids to logits

    def __call__(self, ids: Any) -> Float32[Array, "*rows length vocab"]:
        return self.forward(ids)


def load_model(model: str | Path, dtype: str = "float32", base: str | Path = "") -> LoadedModel:
    """`forward` takes one sequence of ids, or several padded on the right, and gives the real tokens' logits."""
    stored = resolve(model, base)
    chat = common_chat(stored, [], ChatFormat())
    loaded = Loader.suited_to([stored], MeshShape(), Inference.read({"dtype": dtype}).dtype).frozen(stored)

    def forward(ids: Any) -> Float32[Array, "*rows length vocab"]:
        ids = np.asarray(ids)
        if (
            ids.dtype.kind not in "iu"
            or ids.ndim not in (1, 2)
            or not ids.size
            or not 0 <= ids.min() <= ids.max() < chat.size
        ):
            raise UserError(f"Give token ids from 0 to {chat.size - 1}, as one list or as rows of equal length.")
        rows, length = np.atleast_2d(ids).shape
        tokens = np.zeros((round_up(rows, row_shards(loaded.mesh)), round_up(length, tiles().attention)), np.int32)
        tokens[:rows, :length] = ids
        return _logits(loaded, tokens)[:rows, :length, : chat.size].reshape(*ids.shape, -1)

    tokenizer = copy.deepcopy(chat.tokenizer)  # ours is shared, and the user may change this one
    tokenizer.chat_template = chat.template
    return LoadedModel(tokenizer, forward)


@model_jit
def _logits(model: Model, tokens: Array) -> Float32[Array, "rows length vocab_rows"]:
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    with on_mesh(model.mesh):
        hidden = hidden_states(model, Inputs(tokens, positions, jnp.zeros_like(tokens), jnp.full_like(tokens, -1)))
        return project(hidden, model.head, model.dtype)
