"""Experiments on reasoning: SFT, RL and on-policy distillation against their cost, and the two ablations."""

import functools
from typing import Any

import opd_jax
from experiments.post.results import Arm, Result
from experiments.post.study import Stage, Study
from opd_jax.files import read_json, write_json
from opd_jax.parallel import hosts

EXAMS = ["reasoning"]
BY_STEPS = [("reasoning", "steps")]
BY_FLOPS = [("reasoning", "flops"), ("reasoning", "all_flops")]
DISCOUNTS = (0, 0.5, 0.9, 0.99, 1)


def off_policy(study: Study) -> Result:
    """SFT on a teacher's solutions, with all weights and with LoRA."""
    lora = _sft(study, "sft-lora", study.with_lora("off_policy"))
    arms = _curves(study, {"Full fine-tuning": _checkpoint(study), "LoRA": lora})
    return Result(arms, [("reasoning", "prompts")], logarithmic=True)


def reasoning(study: Study) -> Result:
    """From that checkpoint: more SFT, RL, or on-policy distillation."""
    config = study.config("off_policy")
    steps = 4 * config.steps  # as from 400,000 prompts to 2 million
    more = {"student.model": _checkpoint(study), "steps": steps, "checkpoint.every": 4 * config.checkpoint.every}
    longer = {key: more[key] for key in ("steps", "checkpoint.every")} if study.scale.equal_steps else {}
    stages = {
        "SFT": _sft(study, "sft-more", more),
        "RL": _on_policy(study, "reasoning_rl", longer),
        "On-policy distillation": _on_policy(study, "reasoning", longer),
    }
    arms = _curves(study, stages)
    return Result(arms, BY_FLOPS, target=arms[0].means("reasoning")[-1])


def dense_reward(study: Study) -> Result:
    """Trains a teacher by RL, and distils it back into the model that it started from."""
    stages = {"RL": _sparse(study), "Distillation": _dense(study, "dense_reward", "dense_reward", {})}
    arms = [study.curve(label, stage, EXAMS) for label, stage in stages.items()]
    first, last = arms[0].means("reasoning")[[0, -1]]
    return Result(arms, BY_STEPS + BY_FLOPS[1:], target=first + 0.9 * (last - first))


def one_prompt(study: Study) -> Result:
    """The same distillation on a single prompt."""
    config = study.config("one_prompt")
    as_long = {"steps": config.steps, "checkpoint.every": config.checkpoint.every}
    arms = [
        study.curve("Many prompts", _dense(study, "many_prompts", "dense_reward", as_long), EXAMS),
        study.curve("One prompt", _dense(study, "one_prompt", "one_prompt", {}), EXAMS),
        study.reference("Teacher", [run.path for run in _sparse(study).runs], EXAMS),
    ]
    return Result(arms, BY_STEPS)


def discount(study: Study) -> Result:
    """Each discount's accuracy, and the noise of its gradient at the start."""
    stages = {
        f"Discount {value}": _on_policy(study, "reasoning", {"loss.discount": value} if value else {})
        for value in DISCOUNTS
    }
    arms = _curves(study, stages)
    for arm, stage in zip(arms, stages.values(), strict=False):
        noise = _gradient_noise(stage)
        arm.measures["Gradient variance"] = [round(seed["variance"], 4) for seed in noise]
        arm.measures["Squared mean gradient"] = [round(seed["signal"], 4) for seed in noise]
    return Result(arms, [*BY_STEPS, ("Gradient variance", "")])


def losses(study: Study) -> Result:
    """Every loss, from the same checkpoint and with as many sequences."""
    config, rewarded, top_k = study.config("reasoning"), study.config("reasoning_rl"), study.scale.top_k
    variants: dict[str, dict[str, Any]] = {
        "sampled_reverse_kl": {},
        "sampled, with baseline": {"loss.baseline": True},
        "sampled, with task reward": {
            "reward.name": rewarded.reward.name,
            "data.prompt_suffix": rewarded.data.prompt_suffix,
        },
        "reverse_kl": {"loss.name": "reverse_kl"},
        f"reverse_kl, top {top_k}": {"loss.name": "reverse_kl", "loss.top_k": top_k},
        "forward_kl": {"loss.name": "forward_kl"},
        "jsd": {"loss.name": "jsd"},
    }
    alike = {
        "student.model": _checkpoint(study),
        "steps": config.steps,
        "optimizer.schedule": config.optimizer.schedule,
    }
    alike["batch.prompts"] = config.batch.prompts * config.batch.samples_per_prompt
    alike["checkpoint.every"] = alike["checkpoint.keep_weights_every"] = config.checkpoint.every
    stages = {label: _on_policy(study, "reasoning", changes) for label, changes in variants.items()}
    stages |= {
        "cross_entropy": _sft(study, "sft-alike", alike),
        "policy_gradient": _on_policy(study, "reasoning_rl", {}),
    }
    return Result(_curves(study, stages), BY_STEPS + BY_FLOPS[1:])


def _sft(study: Study, name: str, changes: dict[str, Any]) -> Stage:
    solutions = {"data.path": study.written("solutions")} if "solutions" in study.scale.writing else {}
    return study.train(name, study.config("off_policy"), solutions | changes, EXAMS)


@functools.cache
def _checkpoint(study: Study) -> Stage:
    return _sft(study, "sft", {})


def _on_policy(study: Study, config: str, changes: dict[str, Any]) -> Stage:
    words = [
        f"{key.removeprefix('loss.')}={value}" for key, value in changes.items() if key.startswith(("loss.", "steps"))
    ]
    name = "-".join(["distil" if config == "reasoning" else "rl", *words, *["rewarded"] * ("reward.name" in changes)])
    return study.train(name, study.config(config), changes | {"student.model": _checkpoint(study)}, EXAMS)


def _curves(study: Study, stages: dict[str, Stage]) -> list[Arm]:
    teacher = study.reference("Teacher", [study.config("reasoning").teacher.model], EXAMS)
    return [
        *(study.curve(label, stage, EXAMS, priced_as=study.scale.priced_as) for label, stage in stages.items()),
        teacher,
    ]


@functools.cache
def _sparse(study: Study) -> Stage:
    return study.train("sparse_reward", study.config("sparse_reward"), {}, EXAMS)


def _dense(study: Study, name: str, config: str, changes: dict[str, Any]) -> Stage:
    return study.train(name, study.config(config), changes | {"teacher.model": _sparse(study)}, EXAMS)


def _gradient_noise(stage: Stage) -> list[dict[str, float]]:
    files = [run.path / "gradient_noise.json" for run in stage.runs]
    for file, config in zip(files, stage.configs, strict=True):
        if not hosts.on_leader(file.exists):
            hosts.on_leader(functools.partial(write_json, file, opd_jax.gradient_variance(config, 16)._asdict()))
    return hosts.on_leader(lambda: [read_json(file) for file in files])
