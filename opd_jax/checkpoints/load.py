"""Puts stored models on the mesh."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from jax.sharding import Mesh

from opd_jax.checkpoints.stored import StoredModel
from opd_jax.config import MeshShape
from opd_jax.kernels.table import Kernels
from opd_jax.models.architecture import Lora
from opd_jax.models.initialise import add_adapter
from opd_jax.models.model import Model, Weights, merge_adapter
from opd_jax.models.placement import job_for, kernels_for, mesh_for
from opd_jax.parallel.storage import to_storage


class Loader:
    """Frozen weights are stored in the computation dtype, and once however many models stand on them."""

    def __init__(self, mesh: Mesh, dtype: str, kernels: Kernels | None = None):
        self.mesh, self.dtype, self.kernels = mesh, dtype, kernels or Kernels()
        self._frozen: dict[str, Weights] = {}

    @classmethod
    def suited_to(
        cls,
        models: Sequence[StoredModel],
        shape: MeshShape,
        dtype: str,
        attention: str = "auto",
        deterministic: bool = False,
    ) -> Self:
        """With the mesh and kernels that fit these models."""
        specs = [model.architecture for model in models]
        mesh = mesh_for(specs, shape)
        return cls(mesh, dtype, kernels_for(specs, job_for(specs, dtype, attention, deterministic), mesh))

    def frozen_apart_from(self, model: Model) -> list[Weights]:
        """The frozen weights that have been loaded, and that `model` does not stand on."""
        return [weights for weights in self._frozen.values() if weights is not model.frozen]

    def frozen(self, stored: StoredModel) -> Model:
        """A model that will not be trained."""
        model = self._on_frozen(stored.base or stored, stored)
        return replace(model, lora=stored.lora).with_weights(self.adapter(stored, "float32") if stored.lora else {})

    def student(self, stored: StoredModel, lora: Lora | None, seed: int) -> Model:
        """A model with float32 trainable weights: all of them, the stored adapter if it fits `lora`, or a new one."""
        if lora is None:
            return self.merged(stored, "float32")
        if lora == stored.lora:
            return self.frozen(stored)
        return add_adapter(self._on_frozen(stored, stored), lora, seed)

    def merged(self, stored: StoredModel, dtype: str) -> Model:
        """A copy of its own, stored as `dtype`, with any adapter folded in."""
        if stored.base:
            base = replace(self.merged(stored.base, dtype), architecture=stored.architecture)
            return merge_adapter(base, self.adapter(stored, "float32"), stored.lora)
        model = self._empty(stored)
        return model.with_weights(stored.read(model.shapes(dtype)))

    def adapter(self, stored: StoredModel, dtype: str) -> Weights:
        return stored.read(replace(self._empty(stored), lora=stored.lora).adapter_shapes(dtype))

    def _empty(self, stored: StoredModel) -> Model:
        return Model({}, stored.architecture, None, self.dtype, self.mesh, self.kernels)

    def _on_frozen(self, base: StoredModel, stored: StoredModel) -> Model:
        if base.name not in self._frozen:
            weights = self.merged(base, self.dtype).own  # popped, so that they are never there twice
            self._frozen[base.name] = {name: to_storage(weights.pop(name)) for name in list(weights)}
        return replace(self._empty(stored), frozen=self._frozen[base.name])
