"""Combinations of settings that mean nothing are refused here, never ignored."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from opd_jax import extensions
from opd_jax.config import Config
from opd_jax.errors import MeaninglessError, UserError
from opd_jax.objectives.losses import LOSSES
from opd_jax.objectives.objective import Needs, Objective
from opd_jax.teachers.find import FoundTeacher
from opd_jax.teachers.served import ServedTeacher
from opd_jax.training.metrics import is_reserved
from opd_jax.training.optimizer import Recipe

_OF_SERVERS = ("url", "concurrency", "timeout", "retries")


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
    )


def check_config(config: Config, needs_data: bool = True) -> None:
    needs = objective_of(config).needs
    Recipe.of(config.optimizer)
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
    for name in needs.metrics:
        if is_reserved(name):
            raise UserError(f"The loss {config.loss.name} has a metric {name}, a name that is taken. Rename it.")
    for reason in _conflicts(config, needs):
        raise MeaninglessError(reason)


def check_teachers(config: Config, teachers: Sequence[FoundTeacher | None]) -> None:
    """What can be told only from their tokenizers."""
    for teacher in filter(None, teachers):
        if config.environment.name:
            teacher.refuse_if_aligned("An environment", "its turns are written in the student's template")
        if config.reward_name:
            teacher.refuse_if_aligned("A task reward", "the student is then trained only on the tokens that they share")
        if config.loss.discount:
            teacher.refuse_if_aligned("loss.discount", "it would reward text that the teacher cannot score")


def _value(config: Config, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), config)


def _conflicts(config: Config, loss: Needs) -> Iterator[str]:
    named = f"loss.name={config.loss.name}"
    rewarded, share = bool(config.reward_name), config.batch.rollout_share

    def unused(context: str, *keys: str) -> Iterator[str]:
        for key in keys:
            if _value(config, key) != _value(Config(), key):
                yield f"{key}={_value(config, key)} means nothing {context}. Leave it out."

    yield from unused(f"with {named}", *(f"loss.{key}" for key in ("discount", "top_k") if key not in loss.asked))
    if loss.reward and "teacher_coefficient" not in loss.asked:
        yield from unused(f"with {named}", "teacher.coefficient")
    if not loss.teacher:
        yield from unused(f"with {named}", "teacher.coefficient", "teacher.ema")
    if config.teacher.ema and len({source.teacher for source in config.sources.values()}) > 1:
        yield "teacher.ema takes one teacher, and the sources have several."
    if not loss.teacher and "kl" not in config.eval.task_names:
        yield from unused(f"with {named}", *(f"teacher.{key}" for key in type(config.teacher).model_fields))
        if any(source.teacher for source in config.sources.values()):
            yield f"A source's teacher means nothing with {named}. Leave it out."
    if config.loss.name == "cross_entropy":
        yield from unused(f"with {named}", "sampling.temperature", "reward.name")
        if share:
            yield f"{named} imitates fixed data. Start from --config sft, or set batch.rollout_share=0."
    if any(source.teacher_url for source in config.sources.values()):
        yield from unused("with a served teacher", "teacher.ema")
        yield from _served_conflicts(config, loss) if loss.teacher else ()
    else:
        yield from unused("where no teacher is served", *(f"teacher.{key}" for key in _OF_SERVERS))
    if not rewarded:
        yield from unused("without reward.name", "reward.coefficient")
    if not config.environment.name:
        yield from unused("without environment.name", "environment.max_turns", "environment.timeout")
        if config.reward.name == "environment":
            yield "reward.name=environment needs an environment. Name it with --config.environment.name=FILE.py:NAME."
    elif not share and not config.eval.tasks:
        yield from unused("where the student neither samples nor is evaluated", "environment.name")
    if not config.lora.rank:
        yield from unused("without lora.rank", "lora.alpha")
    if config.student.random_init:
        yield from unused("with student.random_init, whose weights would stay random", "lora.rank")
    if not config.eval.tasks:
        yield from unused("without eval.tasks", "eval.every", "eval.data")
    if share:
        yield from unused("where the student samples", "data.text_column")
    else:
        yield from unused("with batch.rollout_share=0", "sampling.top_p")

    if loss.own_samples or rewarded:
        cause = named + " with a discount" * bool(config.loss.discount) if loss.own_samples else "A task reward"
        if share < 1:
            yield f"{cause} needs the student's own samples. Set batch.rollout_share=1, or choose an exact loss."
        if config.sampling.top_p < 1:
            yield f"{cause} is biased by sampling.top_p below 1. Set it to 1, or choose an exact loss."
    if rewarded and config.batch.samples_per_prompt < 2:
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


def _served_conflicts(config: Config, loss: Needs) -> Iterator[str]:
    if loss.supply > ServedTeacher.supplies:
        yield (
            f"loss.name={config.loss.name}{' with a baseline' * config.loss.baseline} reads the teacher's whole "
            "distribution, and a server gives only its top k. Set loss.top_k=20, or choose "
            "loss.name=sampled_reverse_kl without a baseline."
        )
    if config.sampling.temperature != 1:
        yield "A server scores given tokens at temperature 1. Set sampling.temperature=1."
