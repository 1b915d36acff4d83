"""A loss with its options, as it crosses the jit boundary, and what it needs from a step."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.extend.core import Var

from opd_jax import extensions
from opd_jax.errors import UserError
from opd_jax.objectives.advantages import Span
from opd_jax.objectives.divergences import PerToken
from opd_jax.objectives.inputs import FACTS, LossInputs
from opd_jax.objectives.losses import LOSSES, policy_gradient
from opd_jax.objectives.tokens import Tokens
from opd_jax.parallel.devices import assuming


class Needs(NamedTuple):
    reads: frozenset[str] = frozenset()  # see `Tokens.reads`
    metrics: tuple[str, ...] = ()  # the names of the loss's own
    references: tuple[str, ...] = ()
    # The numbers of its sums along a sequence, in passes over the tokens. One that is taken of another comes after it.
    passes: tuple[tuple[tuple[int, Span], ...], ...] = ()

    @property
    def teacher(self) -> bool:
        return "teacher" in self.reads

    @property
    def whole_teacher(self) -> bool:
        """Whether the loss reads more than the teacher's top k and its score of the target token."""
        return "teacher_whole" in self.reads

    @property
    def targets(self) -> bool:
        """Whether the loss reads the target token."""
        return "targets" in self.reads or self.own_samples

    @property
    def own_samples(self) -> bool:
        return "sampler_logprobs" in self.reads

    @property
    def task_advantages(self) -> bool:
        """If so the loss includes the task reward itself. Any other gains a policy-gradient term."""
        return "task_advantages" in self.reads

    @property
    def sequence_ends(self) -> bool:
        """Whether a token's loss depends on the tokens after it."""
        return "length" in self.reads or any(span != "past" for each in self.passes for _, span in each)

    @property
    def facts(self) -> list[str]:
        return [name for name in FACTS if name in self.reads]


@struct.dataclass
class Objective:
    """The numbers are traced, so that sweeping them compiles nothing."""

    loss: extensions.Extension = struct.field(pytree_node=False)
    needs: Needs = struct.field(pytree_node=False)
    top_k: int = struct.field(pytree_node=False)
    rewarded: bool = struct.field(pytree_node=False)
    off_policy: bool = struct.field(pytree_node=False)  # whether the student may have changed since it sampled
    fixed_options: str = struct.field(pytree_node=False)  # as JSON, which can be hashed
    traced_options: dict[str, float]
    discount: float | None  # None for 0, which then costs nothing
    teacher_coefficient: float
    reward_clip: float
    step: int = 1

    @classmethod
    def of(
        cls,
        name: str,
        options: dict[str, Any] | None = None,
        top_k: int = 0,
        discount: float = 0.0,
        rewarded: bool = False,
        teacher_coefficient: float = 1.0,
        reward_clip: float = 0.0,
        off_policy: bool = False,
        references: Sequence[str] = (),
    ) -> Self:
        """Calls the loss on abstract tokens, to learn what it reads. `references` names the models that it may."""
        loss, options = extensions.find(name, "loss", LOSSES), options or {}
        numbers = {key: value for key, value in options.items() if isinstance(value, float)}
        others = json.dumps({key: value for key, value in options.items() if key not in numbers})
        objective = cls(
            loss,
            Needs(),
            top_k,
            rewarded,
            off_policy,
            others,
            numbers,
            discount or None,
            teacher_coefficient,
            reward_clip,
        )
        # Asking which device is here would open it, and `opd plan` and a sweep's parent must not.
        with extensions.reporting(f"The loss {name} cannot be used"), assuming("cpu"):
            try:
                return replace(objective, needs=_find_needs(objective, references))
            except (TypeError, ValueError, IndexError):  # it may treat an option as a Python number
                objective = replace(objective, fixed_options=json.dumps(options), traced_options={})
                return replace(objective, needs=_find_needs(objective, references))

    @property
    def name(self) -> str:
        return self.loss.name

    def __call__(self, inputs: LossInputs) -> tuple[PerToken, dict[str, PerToken]]:
        """Each token's loss, and the loss's own metrics."""
        tokens = Tokens(inputs, self)
        result = self.loss.function(tokens, **self.options)
        losses, metrics = _checked(result, inputs.targets.shape)
        if self.needs.task_advantages:
            return losses, metrics
        losses = self.teacher_coefficient * losses
        if self.rewarded:
            losses += policy_gradient(tokens, self.reward_clip)
        return losses, metrics

    def values_to_sum(self, inputs: LossInputs) -> list[PerToken]:
        """The arguments of the loss's calls of `future`, `past` and `sequence_mean`."""
        tokens = Tokens(inputs, self)
        self.loss.function(tokens, **self.options)
        return [values for _, values in tokens.summed]

    @property
    def options(self) -> dict[str, Any]:
        return json.loads(self.fixed_options) | self.traced_options


def _checked(result: Any, shape: tuple[int, ...]) -> tuple[PerToken, dict[str, PerToken]]:
    """A metric may be one number for all tokens."""
    losses, metrics = result if isinstance(result, tuple) else (result, {})
    for name, values in {"the loss": losses, **metrics}.items():
        if jnp.shape(values) != shape and (values is losses or jnp.shape(values)):
            raise UserError(f"{name} should have one number for each token, not the shape {jnp.shape(values)}.")
    return losses, {name: jnp.broadcast_to(jnp.asarray(values, jnp.float32), shape) for name, values in metrics.items()}


def _find_needs(objective: Objective, references: Sequence[str]) -> Needs:
    calls: list[tuple[Tokens, tuple[str, ...]]] = []

    def values_to_sum(sums: dict[int, PerToken], objective: Objective) -> list[PerToken]:
        whole, each = jnp.zeros((3, 1 << 16)), jnp.zeros(3)
        facts = {
            name: jnp.zeros(3, dtype) for name, dtype in FACTS.items() if objective.rewarded or "reward" not in name
        }
        advantages = each if objective.rewarded else None
        inputs = LossInputs(
            whole, jnp.zeros(3, int), whole, each, advantages, None, dict.fromkeys(references, whole), facts, sums
        )
        tokens = Tokens(inputs, objective)
        _, metrics = _checked(objective.loss.function(tokens, **objective.options), each.shape)
        calls.append((tokens, tuple(metrics)))
        return [values for _, values in tokens.summed]

    sums = jax.eval_shape(values_to_sum, {}, objective)
    tokens, metrics = calls[0]
    depths = _depths(jax.make_jaxpr(values_to_sum)(dict(enumerate(sums)), objective).jaxpr) if sums else []
    passes = tuple(
        tuple((number, span) for number, (span, _) in enumerate(tokens.summed) if depths[number] == depth)
        for depth in sorted(set(depths))
    )
    return Needs(frozenset(tokens.reads), metrics, tuple(sorted(tokens.references)), passes)


def _depths(jaxpr: Any) -> list[int]:
    """For each sum, how many must be taken one after another before it. Sum i is input i, and its values output i."""
    count = len(jaxpr.outvars)
    made_from = {variable: {number} for number, variable in enumerate(jaxpr.invars[:count])}

    def sums_in(variables: Sequence[Any]) -> set[int]:
        return {number for each in variables if isinstance(each, Var) for number in made_from.get(each, ())}

    for equation in jaxpr.eqns:
        made_from |= dict.fromkeys(equation.outvars, sums_in(equation.invars))
    depths: list[int] = []
    for output in jaxpr.outvars:
        depths.append(max((depths[number] + 1 for number in sums_in([output])), default=0))
    return depths
