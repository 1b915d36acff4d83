"""Combinations of settings that mean nothing are refused here, never ignored."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from opd_jax.config import Config
from opd_jax.errors import MeaninglessError, UserError
from opd_jax.evaluation.tasks import check_named
from opd_jax.objectives.losses import LOSSES
from opd_jax.objectives.objective import Needs
from opd_jax.runs.parts import objective_of, optimizer_of
from opd_jax.teachers.interface import Feature
from opd_jax.teachers.served import ServedTeacher
from opd_jax.training.metrics import is_reserved

_OF_SERVERS = ("url", "concurrency", "timeout", "retries")
_OF_TRAINING_SAMPLING = ("sampling.budget", "sampling.random_cut", "sampling.carry_over")


def check_config(config: Config, needs_data: bool = True) -> None:
    needs = objective_of(config).needs
    optimizer_of(config)
    check_named(config.eval)
    if not config.student.model:
        raise UserError("Name the model to train with --config.student.model=MODEL.")
    if config.mixture and config.data.path:
        raise UserError("Give data.path or a mixture, not both. Each entry of a mixture has its own path.")
    for name, source in config.sources.items():
        prefix = f"mixture.{name}" if config.mixture else "data"
        if not re.fullmatch(r"[\w-]+", name):
            raise UserError(f"{prefix}: a source's name may hold only letters, digits, - and _.")
        if needs_data and not source.path:
            raise UserError(f"Name the data with --config.{prefix}.path=FILE, or a hub data set.")
        if source.teacher_url and not source.teacher:
            raise UserError("A served teacher needs teacher.model too, for its tokenizer and chat template.")
        if needs.teacher and not source.teacher:
            raise UserError(f"loss.name={config.loss.name} needs a teacher. Name it with --config.teacher.model=MODEL.")
        if source.teacher_url and needs.teacher:
            ServedTeacher.check_supports(teacher_features(config, needs), source.teacher)
    for name in needs.metrics:
        if is_reserved(name):
            raise UserError(f"The loss {config.loss.name} has a metric {name}, a name that is taken. Rename it.")
    for reason in _conflicts(config, needs):
        raise MeaninglessError(reason)


def teacher_features(config: Config, loss: Needs) -> list[Feature]:
    """Those that this run asks of its teachers."""
    used = {
        Feature.WHOLE_DISTRIBUTION: loss.whole_teacher,
        Feature.TEMPERATURE: config.sampling.temperature != 1,
        Feature.EMA: config.teacher.ema,
        Feature.MANY_TURNS: config.environment.name,
        Feature.TASK_REWARD: config.reward_name,
        Feature.DISCOUNT: config.loss.discount,
        Feature.SEQUENCE_SUMS: loss.passes,
        Feature.REFERENCES: config.references,
    }
    return [feature for feature, is_used in used.items() if is_used]


def _value(config: Config, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), config)


def _conflicts(config: Config, loss: Needs) -> Iterator[str]:
    named = f"loss.name={config.loss.name}"
    rewarded, share = bool(config.reward_name), config.batch.rollout_share

    def unused(context: str, *keys: str) -> Iterator[str]:
        for key in keys:
            if _value(config, key) != _value(Config(), key):
                yield f"{key}={_value(config, key)} means nothing {context}. Leave it out."

    yield from unused(f"with {named}", *(f"loss.{key}" for key in ("discount", "top_k") if key not in loss.reads))
    if loss.task_advantages and "teacher_coefficient" not in loss.reads:
        yield from unused(f"with {named}", "teacher.coefficient")
    if not loss.teacher:
        yield from unused(f"with {named}", "teacher.coefficient", "teacher.ema")
    if config.teacher.ema and len({source.teacher for source in config.sources.values()}) > 1:
        yield "teacher.ema takes one teacher, and the sources have several."
    if not loss.teacher and all(each.task != "kl" for each in config.eval.evaluations.values()):
        yield from unused(f"with {named}", *(f"teacher.{key}" for key in type(config.teacher).model_fields))
        if any(source.teacher for source in config.sources.values()):
            yield f"A source's teacher means nothing with {named}. Leave it out."
    if config.loss.name == "cross_entropy":
        yield from unused(f"with {named}", "sampling.temperature", "reward.name")
        if share:
            yield f"{named} imitates fixed data. Start from --config sft, or set batch.rollout_share=0."
    if not any(source.teacher_url for source in config.sources.values()):
        yield from unused("where no teacher is served", *(f"teacher.{key}" for key in _OF_SERVERS))
    if not rewarded:
        yield from unused("without reward.name", "reward.coefficient")
    if not config.environment.name:
        yield from unused("without environment.name", "environment.max_turns", "environment.timeout")
        if config.reward.name == "environment":
            yield "reward.name=environment needs an environment. Name it with --config.environment.name=FILE.py:NAME."
    elif not share and not config.eval.evaluations:
        yield from unused("where the student neither samples nor is evaluated", "environment.name")
    if not config.loss.discount and "centre_future" in config.loss.options and config.loss.name in LOSSES:
        yield "loss.options.centre_future means nothing without loss.discount. Leave it out."
    if not config.lora.rank:
        yield from unused("without lora.rank", "lora.alpha")
    if config.student.random_init:
        yield from unused("with student.random_init, whose weights would stay random", "lora.rank")
    if not config.eval.tasks:
        yield from unused("without eval.tasks", "eval.data", *["eval.every"] * (not config.eval.named))
    if share:
        yield from unused("where the student samples", "data.text_column")
    else:
        yield from unused("with batch.rollout_share=0", "sampling.top_p", "batch.hook", *_OF_TRAINING_SAMPLING)
    for name in config.references.keys() - set(loss.references):
        yield f"references.{name} means nothing with {named}, which never reads it. Leave it out."

    if config.environment.name:
        yield from unused(
            "with an environment, whose rollouts run to their end", "sampling.random_cut", "sampling.carry_over"
        )
    if config.sampling.random_cut:
        causes = {
            "a task reward": rewarded,
            "loss.discount": config.loss.discount,
            "loss.normalise=sequence": config.loss.normalise == "sequence",
            "a loss that reads a sequence's length or mean": loss.sequence_ends,
        }
        for cause in (cause for cause, applies in causes.items() if applies):
            yield f"sampling.random_cut would bias {cause}, which needs whole rollouts. Leave out one of them."

    if loss.own_samples or rewarded:
        cause = named + " with a discount" * bool(config.loss.discount) if loss.own_samples else "A task reward"
        if share < 1:
            yield f"{cause} needs the student's own samples. Set batch.rollout_share=1, or choose an exact loss."
        if config.sampling.top_p < 1:
            yield f"{cause} is biased by sampling.top_p below 1. Set it to 1, or choose an exact loss."
    if rewarded and config.reward.coefficient and config.batch.samples_per_prompt < 2:
        yield "Rewards are centred within a prompt's samples, so batch.samples_per_prompt must be at least 2."
    if (
        not (loss.teacher and config.teacher.coefficient)
        and not (rewarded and config.reward.coefficient)
        and (loss.teacher or rewarded)
    ):
        yield "With teacher.coefficient and reward.coefficient at 0 there is nothing to learn from."
    if not config.sampling.temperature:
        yield "sampling.temperature must be above 0 in training, where it divides the logits."
    if config.optimizer.updates_per_batch > config.batch.prompts:
        yield "optimizer.updates_per_batch cannot exceed batch.prompts: each update takes whole groups."
