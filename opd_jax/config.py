"""Every setting, with its type, range and default. docs/configuration.md says what each one does."""

import difflib
import json
import re
import runpy
from collections.abc import Mapping
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from ml_collections import ConfigDict
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from upath import UPath

from opd_jax.errors import UserError


def _literal(value: Any) -> Any:
    """On the command line everything is text, and in a template the text "false" would be true."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return value


def _listed(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip("[]")


def _server_url(url: str) -> str:
    if url and not re.fullmatch(r"https?://[^\s@?#/][^\s@?#]*", url):
        raise ValueError("give a URL such as http://host:8000, with no password or query")
    return url


Url = Annotated[str, AfterValidator(_server_url)]
Location = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path | UPath) else value)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Dtype = Literal["bfloat16", "float32"]
Attention = Literal["auto", "blockwise"]
Options = dict[str, Annotated[Any, BeforeValidator(_literal)]]
Part = TypeVar("Part", bound="Settings")


class Settings(pydantic.BaseModel):
    """Frozen and validated. An empty string or a zero means "not set" where a setting is optional."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "value_error" and key.endswith("url"):  # not quoted, since it may hold a password
            raise UserError(f"{key}: {problem['ctx']['error']}.")
        if problem["type"] != "extra_forbidden":
            raise UserError(f"{key}={problem['input']!r}: {problem['msg'].lower()}.")
        key = next(iter(flatten({key: problem["input"]})), key)
        known = list(flatten(cls().model_dump()))
        if key.startswith("mixture."):
            known = [f"{key.rpartition('.')[0]}.{name}" for name in MixedSource.model_fields]
        if key.startswith("eval.named."):
            known = [f"{key.rpartition('.')[0]}.{name}" for name in Evaluation.model_fields]
        close = difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else "docs/configuration.md lists them all."
        raise UserError(f"There is no setting {key}. {hint}")

    def part(self, kind: type[Part], **more: Any) -> Part:
        """The settings that belong to `kind`."""
        return kind.read(self.model_dump(include=set(kind.model_fields), exclude_unset=True) | more)

    def changed(self, *names: str) -> dict[str, Any]:
        """Those of these settings that do not have their defaults."""
        return self.model_dump(include=set(names), exclude_defaults=True)


class Student(Settings):
    model: Location = ""
    random_init: bool = False


class Teacher(Settings):
    model: Location = ""
    coefficient: NonNegativeFloat = 1.0
    system_prompt: str = ""
    context_column: str = ""
    ema: Decay = 0.0
    url: Url = ""
    concurrency: PositiveInt = 32
    timeout: PositiveFloat = 600.0
    retries: NonNegativeInt = 8


class Reading(Settings):
    """How rows become conversations."""

    subset: str = Field(default="", description="config of a hub data set")
    split: str = Field(default="", description="split of a hub data set (default: train, or the only one)")
    column: str = Field(default="", description="column that holds the prompt or conversation")
    completion_column: str = Field(default="", description="column that holds the assistant's reply")
    answer_column: str = Field(default="", description="column that holds the answer to grade against")
    max_rows: NonNegativeInt = Field(default=0, description="read only the first so many rows")
    system_prompt: str = Field(default="", description="system message, in place of any in the data")
    prompt_suffix: str = Field(default="", description="text added to the prompt's last user message")


class Source(Reading):
    path: Location = ""
    text_column: str = ""
    max_prompt_tokens: PositiveInt = 1024
    max_tokens: PositiveInt = 16384
    window_tokens: PositiveInt = 1024


class MixedSource(Source):
    share: PositiveFloat = 1.0
    teacher: Location = ""
    teacher_url: Url = ""


class ChatFormat(Settings):
    template: Location = Field(default="", description="a MODEL whose chat template to use, or a .jinja file")
    template_args: Options = {}


class BatchSize(Settings):
    prompts: PositiveInt = 64
    samples_per_prompt: PositiveInt = 4
    rollout_share: Share = 1.0
    micro_tokens: NonNegativeInt = 0
    hook: Location = ""


class Sampling(Settings):
    max_new_tokens: PositiveInt = Field(default=1024, description="limit on a completion's length")
    temperature: NonNegativeFloat = Field(default=1.0, description="0 is greedy")
    top_p: float = Field(
        default=1.0, gt=0, le=1, description="draw from the likeliest tokens with this much probability"
    )
    slots: NonNegativeInt = Field(
        default=0, description="most sequences sampled at once on each copy of the model (default: by memory)"
    )
    cache_tokens: NonNegativeInt = Field(
        default=0, description="most tokens in the cache of each copy of the model (default: the free memory)"
    )
    cache_dtype: Literal["auto", "bfloat16", "int8"] = Field(
        default="auto", description="of keys and values: bfloat16 or int8 (default: that of computation)"
    )
    tensor: NonNegativeInt = Field(default=0, description="devices that share a copy of the model (default: fastest)")


class TrainingSampling(Sampling):
    budget: Location = ""
    random_cut: bool = False
    carry_over: Annotated[int, Field(ge=0, le=16)] = 0


class LossChoice(Settings):
    name: Location = "reverse_kl"
    options: Options = {}
    discount: Share = 0.0
    baseline: bool = False
    clip: Decay = 0.0
    top_k: NonNegativeInt = 0
    beta: float = Field(default=0.5, gt=0, lt=1)
    normalise: Literal["token", "sequence"] = "token"


class Reward(Settings):
    name: str = ""
    coefficient: NonNegativeFloat = 1.0


class EnvironmentChoice(Settings):
    name: Location = ""
    max_turns: PositiveInt = 10
    timeout: PositiveFloat = 60.0


class Optimizer(Settings):
    name: Location = "adamw"
    options: Options = {}
    learning_rate: NonNegativeFloat = 5e-5
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    beta1: Decay = 0.9
    beta2: Decay = 0.95
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: NonNegativeFloat = 1.0
    updates_per_batch: PositiveInt = 1


class LoraSize(Settings):
    rank: NonNegativeInt = 0
    alpha: PositiveFloat = 32.0


class MeshShape(Settings):
    data: NonNegativeInt = 0
    fsdp: NonNegativeInt = 0
    expert: NonNegativeInt = 0
    tensor: NonNegativeInt = 0


class Checkpointing(Settings):
    every: PositiveInt = 50
    minutes: NonNegativeFloat = 30.0
    keep: PositiveInt = 2
    keep_weights_every: NonNegativeInt = 1
    accept_change: str = ""


class Logging(Settings):
    samples: NonNegativeInt = 4
    wandb_project: str = ""
    profile: Annotated[str, BeforeValidator(_listed), Field(pattern=r"^(\d+(-\d+)?(, *\d+(-\d+)?)*)?$")] = ""

    def profiles(self, step: int) -> bool:
        ranges = (part.split("-") for part in self.profile.split(",") if part)
        return any(int(ends[0]) <= step <= int(ends[-1]) for ends in ranges)


class Generation(Sampling, Reading):
    samples: PositiveInt = Field(default=1, description="completions per prompt")
    seed: Seed = Field(default=0, description="seed of the random draws")
    environment: str = Field(default="", description="a class whose tools the model may call, as FILE.py:NAME; or none")
    max_turns: PositiveInt = Field(
        default=EnvironmentChoice().max_turns, description="limit on the model's turns there"
    )
    tool_timeout: PositiveFloat = Field(default=EnvironmentChoice().timeout, description="seconds for each tool call")

    @property
    def environment_choice(self) -> EnvironmentChoice | None:
        if self.environment in ("", "none"):
            return None
        return EnvironmentChoice(name=self.environment, max_turns=self.max_turns, timeout=self.tool_timeout)


class Inference(Generation, ChatFormat):
    """The options of `sample`, `score` and `evaluate`."""

    base: Location = Field(default="", description="the MODEL that an adapter was trained on, if it has moved")
    dtype: Dtype = Field(default="bfloat16", description="dtype of computation")
    attention: Attention = Field(default="auto", description="blockwise avoids the device's own kernel")
    yarn_factor: NonNegativeFloat = Field(
        default=0, description="extend the context by this factor, with YaRN rope scaling"
    )


class EvaluationOptions(Generation):
    """What is left unset follows the training's own settings."""

    max_new_tokens: NonNegativeInt = 0
    system_prompt: str | None = None  # type: ignore[assignment]
    prompt_suffix: str | None = None  # type: ignore[assignment]
    max_turns: PositiveInt | None = None  # type: ignore[assignment]
    tool_timeout: PositiveFloat | None = None  # type: ignore[assignment]
    temperature: NonNegativeFloat | None = None  # type: ignore[assignment]
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None  # type: ignore[assignment]
    every: NonNegativeInt = 0


class Evaluation(EvaluationOptions):
    task: str = ""
    data: Location = ""

    @pydantic.model_serializer(mode="wrap")
    def _only_what_was_set(self, dump: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        """The rest follows `eval.`, and must still do so when a saved config is read back."""
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}


class TasksInTraining(EvaluationOptions):
    tasks: str = ""
    data: dict[str, Location] = {}
    named: dict[str, Evaluation] = {}

    @property
    def task_names(self) -> list[str]:
        return [name.strip() for name in self.tasks.split(",") if name.strip()]

    @property
    def evaluations(self) -> dict[str, Evaluation]:
        """Those of `tasks`, then the named ones, each with the settings here as its defaults."""
        own = {
            task: {"task": task, "data": self.data.get(task) or self.data.get(task.rpartition(":")[2], "")}
            for task in self.task_names
        }
        # Sorted, because a ConfigDict does not keep the order in which they were written.
        own |= {label: self.named[label].model_dump() for label in sorted(self.named)}
        shared = self.changed(*EvaluationOptions.model_fields)
        return {name: Evaluation.read(shared | settings) for name, settings in own.items()}


class Config(Settings):
    student: Student = Student()
    teacher: Teacher = Teacher()
    references: dict[str, Location] = {}
    data: Source = Source()
    mixture: dict[str, MixedSource] = {}
    chat: ChatFormat = ChatFormat()
    steps: PositiveInt = 100
    seed: Seed = 0
    dtype: Dtype = "bfloat16"
    remat: bool = False
    attention: Attention = "auto"
    deterministic: bool = False
    offload: bool = True
    batch: BatchSize = BatchSize()
    sampling: TrainingSampling = TrainingSampling()
    loss: LossChoice = LossChoice()
    reward: Reward = Reward()
    environment: EnvironmentChoice = EnvironmentChoice()
    optimizer: Optimizer = Optimizer()
    lora: LoraSize = LoraSize()
    mesh: MeshShape = MeshShape()
    checkpoint: Checkpointing = Checkpointing()
    logging: Logging = Logging()
    eval: TasksInTraining = TasksInTraining()

    @property
    def reward_name(self) -> str:
        """RL in an environment has its reward unasked. Distillation there only logs it."""
        return self.reward.name or (
            "environment" if self.environment.name and self.loss.name == "policy_gradient" else ""
        )

    @property
    def sources(self) -> dict[str, MixedSource]:
        """Each entry of the mixture, with `data` and `teacher.model` as its defaults; or `data` alone."""
        teacher = self.teacher.model or (self.student.model if self.teacher.ema else "")
        defaults = self.data.model_dump() | {"teacher": teacher}
        entries = self.mixture or {"data": MixedSource()}
        sources = {}
        for name, own in entries.items():
            url = {} if own.teacher else {"teacher_url": self.teacher.url}  # a teacher of its own is not served there
            sources[name] = MixedSource.read(defaults | url | own.model_dump(exclude_unset=True))
        return sources


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def default_config() -> ConfigDict:
    """The starting point of every config file."""
    return ConfigDict(Config().model_dump())


def load_config(config: str | Path | ConfigDict | Config, overrides: Mapping[str, Any] | None = None) -> Config:
    """A built-in config by name, a Python file with `get_config()`, or a config; overrides have dotted keys."""
    if isinstance(config, Config):
        values = config.model_dump(exclude_unset=True)
    else:
        values = (config if isinstance(config, ConfigDict) else _run_config_file(str(config))).to_dict()
    return Config.read(override(values, overrides or {}))


def override(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Sets dotted keys in nested `values`, in place."""
    for key, value in overrides.items():
        before, task_data, task = key.partition("eval.data.")  # a task's name may hold dots
        *groups, name = [*(before + task_data).split(".")[:-1], task] if task_data else key.split(".")
        group = values
        for part in groups:
            group = group.setdefault(part, {})
            if not isinstance(group, dict):
                raise UserError(f"There is no setting {key}: {part} is a single value.")
        if isinstance(group.get(name), dict):
            raise UserError(f"{key} is a group of settings. Set one of them, as {key}.NAME.")
        group[name] = value
    return values


def split_variant(name: str) -> tuple[str, list[str]]:
    """As in ml-collections, what follows NAME: or FILE: is passed to `get_config`."""
    stem, colon, variant = name.rpartition(":")
    return (stem, [variant]) if colon and not name.endswith(".py") else (name, [])


def _run_config_file(name: str) -> ConfigDict:
    name, variant = split_variant(name)
    folder = Path(str(resources.files("opd_jax.configs")))
    built_in = {file.stem: file for file in sorted(folder.glob("[!_]*.py"))}
    file = built_in.get(name, Path(name))
    if file.suffix != ".py" or not file.is_file():
        raise UserError(f"There is no config {name}. Give a .py file, or one of: {', '.join(built_in)}.")
    try:
        return ConfigDict(runpy.run_path(str(file))["get_config"](*variant))
    except Exception as error:
        raise UserError(f"Calling get_config() of {file} failed with {error!r}.") from error
