"""A run's models with shapes for weights, so that they can be planned and compiled without being loaded."""

from dataclasses import replace
from typing import Any, NamedTuple

from opd_jax.config import Config
from opd_jax.kernels.table import best_kernels
from opd_jax.models.architecture import Architecture, Lora
from opd_jax.models.model import Model, Weights
from opd_jax.models.placement import job_for
from opd_jax.parallel.mesh import device_bytes_of
from opd_jax.training.optimizer import OptimizerSpec


class Named(NamedTuple):
    weights: str  # the name of its frozen weights, which are loaded once for all models that stand on them
    architecture: Architecture


class Architectures(NamedTuple):
    student: Named
    teachers: list[Named]  # on the student's devices
    references: dict[str, Named]

    @property
    def all(self) -> list[Architecture]:
        return [each.architecture for each in (self.student, *self.teachers, *self.references.values())]


class AbstractModels(NamedTuple):
    student: Model
    teachers: list[Model]
    references: dict[str, Model]
    other_weights: list[Weights]  # the teachers' and references', once each, and without the student's own

    @property
    def all(self) -> list[Model]:
        return [self.student, *self.teachers, *self.references.values()]

    @property
    def largest_teacher(self) -> Model | None:
        return max(self.teachers, key=lambda model: device_bytes_of(model.weights), default=None)

    def resident_bytes(self, optimizer: OptimizerSpec) -> dict[str, int]:
        """On each device, throughout the run."""
        return {
            "weights": device_bytes_of(self.student.weights),
            "optimizer": device_bytes_of(optimizer.abstract_state(self.student.trainable)),
            "teacher": device_bytes_of(self.other_weights),
        }


def abstract_models(config: Config, architectures: Architectures, mesh: Any) -> AbstractModels:
    kernels = best_kernels(job_for(architectures.all, config.dtype, config.attention, config.deterministic))
    frozen: dict[str, Weights] = {}

    def frozen_model(named: Named) -> Model:
        model = Model({}, named.architecture, None, config.dtype, mesh, kernels)
        return replace(model, frozen=frozen.setdefault(named.weights, model.shapes(config.dtype)))  # type: ignore[arg-type]

    spec = architectures.student.architecture
    if config.lora.rank:
        student = replace(frozen_model(architectures.student), lora=Lora(config.lora.rank, 1, spec.matrices))
        student = student.with_weights(student.adapter_shapes("float32"))
    else:
        student = Model({}, spec, None, config.dtype, mesh, kernels)
        student = student.with_weights(student.shapes("float32"))
    teachers = [student] if config.teacher.ema else list(map(frozen_model, architectures.teachers))
    references = {name: frozen_model(named) for name, named in architectures.references.items()}
    others = [weights for weights in frozen.values() if weights is not student.frozen]
    return AbstractModels(student, teachers, references, others + [student.trainable] * bool(config.teacher.ema))
