"""From a config to the plain values that the step takes: its loss, optimizer, schedule and budget."""

import functools
import numbers
from collections.abc import Callable

from opd_jax import extensions
from opd_jax.config import Config
from opd_jax.errors import MeaninglessError, UserError
from opd_jax.objectives.losses import LOSSES
from opd_jax.objectives.objective import Objective
from opd_jax.parallel import hosts
from opd_jax.training.built_in_optimizers import SHORTHANDS, learning_rate
from opd_jax.training.optimizer import OptimizerSpec


def objective_of(config: Config) -> Objective:
    settings, rewarded = config.loss, bool(config.reward_name)
    loss, shorthands = extensions.find(settings.name, "loss", LOSSES), settings.changed("baseline", "clip", "beta")
    if rewarded and (loss.fingerprint or "clip" not in loss.parameters):
        shorthands.pop("clip", None)  # it is for the reward's own term
    if settings.name == "policy_gradient" and not rewarded:
        raise MeaninglessError("loss.name=policy_gradient needs a reward. Name it with --config.reward.name=NAME.")
    return Objective.of(
        settings.name,
        loss.check_options("loss", settings.options, shorthands),
        top_k=settings.top_k,
        discount=settings.discount,
        rewarded=rewarded,
        teacher_coefficient=config.teacher.coefficient,
        reward_clip=settings.clip,
        off_policy=config.optimizer.updates_per_batch > 1 or config.sampling.carry_over > 0,
        references=list(config.references),
    )


def optimizer_of(config: Config) -> OptimizerSpec:
    settings = config.optimizer
    return OptimizerSpec.of(settings.name, settings.options, settings.changed(*SHORTHANDS), settings.clip_norm)


def schedule_of(config: Config) -> Callable[[int], float]:
    settings = config.optimizer
    return functools.partial(
        learning_rate,
        peak=settings.learning_rate,
        schedule=settings.schedule,
        warmup=settings.warmup_steps,
        steps=config.steps,
    )


def budget_of(code: extensions.Extension | None, most: int) -> Callable[[int], int]:
    """The user's `sampling.budget`, checked, and capped at `most`. All hosts take the leader's answer."""
    if code is None:
        return lambda step: most

    def ask(step: int) -> int:
        with extensions.reporting(f"{code.name} failed at step {step}"):
            limit = code.function(step)
            if not isinstance(limit, numbers.Real) or not float(limit) >= 1:
                raise UserError(f"it should return a number of tokens, at least 1, not {limit!r:.80}.")
            return int(min(float(limit), most))

    return functools.cache(lambda step: hosts.on_leader(lambda: ask(step)))
