"""From a config to a step and its first state. `set_up` checks all that it can, and only `assemble` loads weights."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from opd_jax import extensions
from opd_jax.checkpoints.record import experiment_settings, flat_settings, is_location, settings_of, versions
from opd_jax.checkpoints.usage import usage_of
from opd_jax.config import Config
from opd_jax.data.sources import Conversations, Documents
from opd_jax.errors import SharedError, UserError
from opd_jax.evaluation.graders import Grader, find_grader
from opd_jax.objectives.mixing import check_tokens_apart
from opd_jax.objectives.objective import Objective
from opd_jax.parallel import hosts
from opd_jax.parallel.offload import Offload
from opd_jax.parallel.parts import my_part
from opd_jax.parallel.programs import make_room_for_programs
from opd_jax.planning.sizing import Sizing, size_run
from opd_jax.rollouts.agents.agent import Agent
from opd_jax.runs.checks import check_config, teacher_features
from opd_jax.runs.models import RunModels
from opd_jax.runs.parts import budget_of, objective_of, optimizer_of, schedule_of
from opd_jax.runs.reading import open_sources
from opd_jax.teachers.find import FoundTeacher
from opd_jax.teachers.interface import Teacher
from opd_jax.teachers.probes import agree
from opd_jax.training.carry_over import CarryOver
from opd_jax.training.clock import Clock
from opd_jax.training.examples import BatchReader, RollOut, RollOutInEnvironment, SamplingState
from opd_jax.training.gradient import GradientSettings, Packer
from opd_jax.training.optimizer import OptimizerSpec, State, initial_state
from opd_jax.training.rewards import Hook, Rewarder
from opd_jax.training.step import Step


class Setup(NamedTuple):
    config: Config
    objective: Objective
    optimizer: OptimizerSpec
    grader: Grader | None
    hook: extensions.Extension | None
    budget: extensions.Extension | None
    agent: Agent | None
    models: RunModels
    sources: list[Conversations | Documents]
    sizing: Sizing
    inputs: dict[str, str]  # fingerprints of the models, the data and the user's code
    probe_scores: dict[str, list[float]]  # that each served teacher gave its probe


def set_up(config: Config) -> Setup:
    settings = {key: value for key, value in flat_settings(settings_of(config)).items() if not is_location(key)}
    hosts.check_agreement(settings | versions())
    check_config(config)
    make_room_for_programs()
    objective, optimizer = objective_of(config), optimizer_of(config)
    grader = find_grader(config.reward_name) if config.reward_name else None
    hook = extensions.find(config.batch.hook, "hook", {}) if config.batch.hook else None
    budget = extensions.find(config.sampling.budget, "budget", {}) if config.sampling.budget else None
    models = hosts.together(lambda: RunModels.find(config))
    teachers = models.teachers if objective.needs.teacher else [None] * len(config.sources)
    for teacher in filter(None, teachers):
        teacher.check_supports(teacher_features(config, objective.needs))
    if objective.loss.fingerprint:  # it is the user's own
        check_tokens_apart(objective, models.chat.vocabulary.rows)
    agent = Agent(config.environment, models.chat, models.context) if config.environment.name else None
    if agent and config.reward_name == "environment" and not agent.environment.has_reward:
        raise UserError(f"{config.environment.name} has no get_reward(). Add one, or name another reward.name.")
    sources = hosts.together(lambda: open_sources(config, grader, models.chat, models.context, teachers))

    code = {
        "loss": objective.loss.fingerprint,
        "optimizer": optimizer.maker.fingerprint,
        "reward": grader and grader.code,
        "hook": hook and hook.fingerprint,
        "budget": budget and budget.fingerprint,
    }
    code["environment"] = agent.environment.fingerprint if agent else ""
    inputs = _fingerprints(config, models, sources)
    inputs |= {f"the code of the {part}": fingerprint for part, fingerprint in code.items() if fingerprint}
    hosts.check_agreement(inputs)
    sizing = size_run(
        config, optimizer, models.architectures, models.all, sources, models.chat, agent.tool_tokens if agent else 0
    )
    if objective.needs.teacher:
        hosts.together(lambda: models.check_room(sizing.longest + 1, config.loss.top_k))
    return Setup(
        config,
        objective,
        optimizer,
        grader,
        hook,
        budget,
        agent,
        models,
        sources,
        sizing,
        inputs,
        _probe_scores(config, teachers),
    )


def _probe_scores(config: Config, teachers: Sequence[FoundTeacher | None]) -> dict[str, list[float]]:
    pairs = zip(config.sources, teachers, strict=True)
    first, *others = hosts.gather(
        {f"the served teacher of {name}": t.probe.scores for name, t in pairs if t and t.probe}
    )
    for key in first:
        if not all(agree(first[key], other[key]) for other in others):
            raise SharedError(f"The hosts get different scores from {key}. Check that its replicas serve one model.")
    return first


def _fingerprints(config: Config, models: RunModels, sources: list[Conversations | Documents]) -> dict[str, str]:
    chat = models.chat
    inputs = {
        "student.model": models.student.fingerprint,
        "the config of student.model": models.student.config_fingerprint,
        "the chat template": chat.fingerprint,
        "the tokenizer": chat.tokens_fingerprint,
    }
    for index, (name, source, teacher) in enumerate(zip(config.sources, sources, models.teachers, strict=True)):
        inputs[f"source {index + 1} ({name})"] = source.checksum
        if teacher:
            inputs[f"the teacher of {name}"] = teacher.fingerprint
            inputs[f"the config of the teacher of {name}"] = teacher.identity
    return inputs | {f"the reference {name}": model.identity for name, model in models.references.items()}


def assemble(setup: Setup) -> tuple[Step, State]:
    config, models, loader = setup.config, setup.models, setup.sizing.loader
    student = loader.student(models.student, models.lora, config.seed)
    ema_teacher = models.load_ema_teacher(loader, student) if config.teacher.ema else None
    teachers: list[Teacher] = [Teacher()] * len(setup.sources)
    if setup.objective.needs.teacher and not ema_teacher:
        loaded = {found: found.load(loader, setup.objective) for found in dict.fromkeys(models.teachers) if found}
        teachers = [loaded[found] for found in models.teachers if found]

    # A share is of trained tokens where their number is known in advance, and of prompts otherwise.
    by_tokens = len(setup.sources) > 1 and not config.batch.rollout_share
    shares = [
        settings.share / (source.mean_trained_tokens() if by_tokens else 1)
        for source, settings in zip(setup.sources, config.sources.values(), strict=True)
    ]
    part, batch, sizing, updates = my_part(loader.mesh), config.batch, setup.sizing, config.optimizer.updates_per_batch
    sampling = config.sampling
    read_batch = BatchReader(
        setup.sources,
        shares,
        batch.prompts,
        batch.samples_per_prompt,
        batch.rollout_share,
        updates,
        config.seed,
        part,
        sampling.carry_over,
    )
    common = sizing.sampler, budget_of(setup.budget, sampling.max_new_tokens), sampling.random_cut
    roll_out = RollOut(*common)
    if setup.agent:
        roll_out = RollOutInEnvironment(*common, setup.agent, setup.sources)
    elif sampling.carry_over:
        roll_out = CarryOver(*common, read_batch, sampling.carry_over)
    reward = hook = None
    if setup.grader:
        reward = Rewarder(
            setup.grader, config.reward.coefficient, batch.samples_per_prompt, setup.sources, models.chat, part
        )
    if setup.hook:
        contexts = [found.context for found in models.teachers if found and setup.objective.needs.teacher]
        hook = Hook(setup.hook, setup.sources, models.chat, min(contexts, default=0), part)
    references = {name: loader.frozen(stored) for name, stored in models.references.items()}
    step = Step(
        read_batch=read_batch,
        roll_out=roll_out,
        reward=reward,
        hook=hook,
        # With a budget the rollouts' lengths keep changing, and each new length of row would be compiled.
        packer=Packer(config.loss.normalise, sizing.longest, sizing.micro_tokens, setup.budget is not None, part),
        teachers=teachers,
        references=references,
        objective=setup.objective,
        gradient_settings=GradientSettings(models.chat.vocabulary, config.sampling.temperature, config.remat),
        optimizer=setup.optimizer,
        learning_rate=schedule_of(config),
        updates_per_batch=updates,
        ema=config.teacher.ema,
        clock=Clock(),
        offload=Offload() if sizing.offload else None,
        frozen=loader.frozen_apart_from(student),
    )
    state = initial_state(student, setup.optimizer, ema_teacher)
    return step, state._replace(sampling=SamplingState(mean_length=sampling.max_new_tokens))


def checkpoint_metadata(setup: Setup, metrics: dict[str, Any]) -> dict[str, Any]:
    """Describes the student after the step with these metrics."""
    # The loss and gradient tell apart runs whose settings are equal but whose weights are not.
    history = [metrics[name] for name in ("step", "learning_rate", "loss", "grad_norm")]
    identity = repr((experiment_settings(settings_of(setup.config)), setup.inputs, history))
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return setup.models.trained(fingerprint, usage_of(setup.config, setup.sizing.longest)).metadata()
