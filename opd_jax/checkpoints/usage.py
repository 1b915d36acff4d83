"""How a run was prompted and sampled. Unless told otherwise, its checkpoints are used in the same way."""

from collections.abc import Mapping
from typing import Any, TypeVar

from opd_jax.config import Config, Generation
from opd_jax.errors import UserError

Options = TypeVar("Options", bound=Generation)
Usage = Mapping[str, Any]
_OF_A_TASK = [
    *("system_prompt", "prompt_suffix", "column", "completion_column", "answer_column"),
    *("temperature", "top_p", "max_new_tokens", "samples", "seed", "max_turns", "tool_timeout"),
]
_UNSET_IN_FORMAT_1 = {"max_new_tokens": 1024, "system_prompt": "", "prompt_suffix": ""}


def usage_of(config: Config, longest_fixed_text: int) -> dict[str, Any]:
    """`tasks` holds what was set for the evaluations in training."""
    usage: dict[str, Any] = {"dtype": config.dtype, "temperature": config.sampling.temperature}
    usage |= {"top_p": config.sampling.top_p, "teachers_column": config.teacher.context_column}
    environment = config.environment
    usage |= {"trained_in": environment.name, "max_turns": environment.max_turns, "tool_timeout": environment.timeout}
    for name in ("system_prompt", "prompt_suffix"):
        values = {getattr(source, name) for source in config.sources.values()}
        usage[name] = values.pop() if len(values) == 1 else getattr(config.data, name)
    share = config.batch.rollout_share
    usage["max_new_tokens"] = max(config.sampling.max_new_tokens * (share > 0), longest_fixed_text * (share < 1))
    tasks: dict[str, Any] = {}
    for each in config.eval.evaluations.values():  # a task that is evaluated twice gets only the shared settings
        tasks[each.task] = (config.eval if each.task in tasks else each).changed(*_OF_A_TASK)
    return usage | {"tasks": tasks}


def usage_in_format_1(record: Mapping[str, Any]) -> dict[str, Any]:
    """Its checkpoints do not say, but its config.json does."""
    if not record:
        return {}
    chosen = {key: value for key, value in record["eval"].items() if _UNSET_IN_FORMAT_1.get(key) != value}
    config = Config.read({key: value for key, value in record.items() if key in Config.model_fields} | {"eval": chosen})
    return usage_of(config, config.data.max_tokens)


def as_trained(options: Options, usage: Usage, task: str = "", least_new_tokens: int = 0) -> Options:
    """Fills in what `options` leave unset. The limit is no lower than in training, nor than `least_new_tokens`."""
    of_task = usage.get("tasks", {}).get(task, {})
    inherited = {key: value for key, value in usage.items() if value != ""} | of_task
    limit = of_task.get("max_new_tokens") or max(least_new_tokens, Generation().max_new_tokens)
    inherited["max_new_tokens"] = max(limit, usage.get("max_new_tokens", 0))
    unset = type(options).model_fields.keys() - options.model_fields_set
    return options.model_copy(update={key: value for key, value in inherited.items() if key in unset})


def check_environment(options: Generation, usage: Usage) -> None:
    """An environment is code, and a checkpoint does not get to choose what code is run."""
    if usage.get("trained_in") and not options.environment:
        raise UserError(
            f"This model was trained in the environment {usage['trained_in']}. "
            "Give that as --environment, or do without as --environment none."
        )
