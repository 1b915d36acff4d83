"""A loss with its options, as it crosses the jit boundary, and what it needs from a step."""

import enum
import json
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from opd_jax import extensions
from opd_jax.errors import UserError
from opd_jax.objectives.divergences import PerToken
from opd_jax.objectives.losses import LOSSES, policy_gradient
from opd_jax.objectives.tokens import Given, Tokens
from opd_jax.parallel.devices import assuming


class Supply(enum.IntEnum):
    """How much a teacher tells of its distribution. Each includes those before it."""

    SAMPLED = enum.auto()  # the log-probability of the token which stands there
    TOP_K = enum.auto()
    WHOLE = enum.auto()


class Needs(NamedTuple):
    asked: frozenset[str] = frozenset()  # see `Tokens.asked`
    metrics: tuple[str, ...] = ()  # the names of the loss's own

    @property
    def teacher(self) -> bool:
        return "teacher" in self.asked

    @property
    def supply(self) -> Supply:
        if "teacher_whole" in self.asked:
            return Supply.WHOLE
        return Supply.TOP_K if "teacher_top_k" in self.asked else Supply.SAMPLED

    @property
    def targets(self) -> bool:
        """Whether it is about the token which stands at a position, and not only the distributions there."""
        return "targets" in self.asked or self.own_samples

    @property
    def own_samples(self) -> bool:
        return "sampler_logprobs" in self.asked

    @property
    def reward(self) -> bool:
        """If so the loss includes the task reward itself. Any other gains a policy-gradient term."""
        return "task_advantages" in self.asked


@struct.dataclass
class Objective:
    """The numbers are traced, so that sweeping them compiles nothing."""

    loss: extensions.Extension = struct.field(pytree_node=False)
    needs: Needs = struct.field(pytree_node=False)
    top_k: int = struct.field(pytree_node=False)
    rewarded: bool = struct.field(pytree_node=False)
    fixed_options: str = struct.field(pytree_node=False)  # as JSON, which can be hashed
    traced_options: dict[str, float]
    discount: float | None  # None for 0, which then costs nothing
    teacher_coefficient: float
    reward_clip: float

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
    ) -> Self:
        """Calls the loss on abstract tokens, to learn what it reads."""
        loss, options = extensions.find(name, "loss", LOSSES), options or {}
        numbers = {key: value for key, value in options.items() if isinstance(value, float)}
        others = json.dumps({key: value for key, value in options.items() if key not in numbers})
        objective = cls(
            loss, Needs(), top_k, rewarded, others, numbers, discount or None, teacher_coefficient, reward_clip
        )
        with extensions.reporting(f"The loss {name} cannot be used"):
            try:
                return objective._with_needs()
            except (TypeError, ValueError, IndexError):  # it may treat an option as a Python number
                return replace(objective, fixed_options=json.dumps(options), traced_options={})._with_needs()

    @property
    def name(self) -> str:
        return self.loss.name

    def __call__(self, given: Given) -> tuple[PerToken, dict[str, PerToken]]:
        """Each token's loss, and the loss's own metrics."""
        tokens, losses, metrics = self._call_loss(given)
        if self.needs.reward:
            return losses, metrics
        losses = self.teacher_coefficient * losses
        if self.rewarded:
            losses += policy_gradient(tokens, self.reward_clip)
        return losses, metrics

    def to_sum(self, given: Given) -> tuple[PerToken, ...]:
        """The values whose discounted sums the loss will ask for."""
        return tuple(self._call_loss(given)[0].to_sum)

    def _call_loss(self, given: Given) -> tuple[Tokens, PerToken, dict[str, PerToken]]:
        tokens = Tokens(given, self.top_k, self.discount, self.teacher_coefficient)
        result = self.loss.function(tokens, **json.loads(self.fixed_options), **self.traced_options)
        losses, metrics = result if isinstance(result, tuple) else (result, {})
        for name, values in {"the loss": losses, **metrics}.items():
            if jnp.shape(values) != given.targets.shape:
                raise UserError(f"{name} should have one number for each token, not the shape {jnp.shape(values)}.")
        return tokens, losses, {name: values.astype(jnp.float32) for name, values in metrics.items()}

    def _with_needs(self) -> Self:
        found = []

        def probe(objective: Objective) -> None:
            whole, each = jnp.zeros((3, 1 << 16)), jnp.zeros(3)
            given = Given(whole, jnp.zeros(3, int), whole, each, each if self.rewarded else None)
            tokens, _, metrics = objective._call_loss(given)
            found.append(Needs(frozenset(tokens.asked), tuple(metrics)))

        with assuming("cpu"):  # asking which device is here would open it, and `opd plan` and a sweep's parent must not
            jax.eval_shape(probe, self)
        return replace(self, needs=found[0])
