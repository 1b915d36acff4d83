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
LOSSES: dict[str, dict[str, Any]] = {"Sampled loss": {}, "Exact loss": {"loss.name": "reverse_kl"}}
DISCOUNTS = (0, 0.5, 0.9, 0.99, 1)


def off_policy(study: Study) -> Result:
    """SFT on a teacher's solutions, with all weights and with LoRA."""
    lora = _sft(study, "sft-lora", study.with_lora("off_policy"))
    arms = _curves(study, {"Full fine-tuning": checkpoint(study), "LoRA": lora})
    return Result(arms, [("reasoning", "prompts")], logarithmic=True)


def reasoning(study: Study) -> Result:
    """From that checkpoint: more SFT, RL, or on-policy distillation."""
    config = study.config("off_policy")
    steps = 4 * config.steps  # as from 400,000 prompts to 2 million
    more = {"student.model": checkpoint(study), "steps": steps, "checkpoint.every": 4 * config.checkpoint.every}
    more["optimizer.learning_rate"] = checkpoint(study).configs[0].optimizer.learning_rate  # where its search starts
    longer = {key: more[key] for key in ("steps", "checkpoint.every")} if study.scale.equal_steps else {}
    stages = {
        "SFT": _sft(study, "sft-more", more),
        "RL": on_policy(study, "reasoning_rl", longer),
        **{label: on_policy(study, "reasoning", loss | longer) for label, loss in LOSSES.items()},
    }
    arms = _curves(study, stages)
    return Result(arms, BY_FLOPS, target=arms[0].means("reasoning")[-1])


def discount(study: Study) -> Result:
    """Each discount's accuracy and length of answers, and the noise of its gradient at the start."""
    stages = {
        f"{label}, discount {value}": on_policy(study, "reasoning", loss | ({"loss.discount": value} if value else {}))
        for label, loss in LOSSES.items()
        for value in DISCOUNTS
    }
    arms = _curves(study, stages)
    for arm, stage in zip(arms, stages.values(), strict=False):
        noise = _gradient_noise(stage)
        arm.measures["Length"] = study.measure(stage.models, "reasoning", "mean_length")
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
        "student.model": checkpoint(study),
        "steps": config.steps,
        "optimizer.schedule": config.optimizer.schedule,
    }
    alike["batch.prompts"] = config.batch.prompts * config.batch.samples_per_prompt
    alike["checkpoint.every"] = alike["checkpoint.keep_weights_every"] = config.checkpoint.every
    stages = {label: on_policy(study, "reasoning", changes) for label, changes in variants.items()}
    stages |= {
        "cross_entropy": _sft(study, "sft-alike", alike),
        "policy_gradient": on_policy(study, "reasoning_rl", {}),
    }
    return Result(_curves(study, stages), BY_STEPS + BY_FLOPS[1:])


def _sft(study: Study, name: str, changes: dict[str, Any]) -> Stage:
    solutions = {"data.path": study.written("solutions")} if "solutions" in study.scale.writing else {}
    return study.train(name, study.config("off_policy"), solutions | changes, EXAMS)


@functools.cache
def checkpoint(study: Study) -> Stage:
    return _sft(study, "sft", {})


def on_policy(study: Study, config: str, changes: dict[str, Any]) -> Stage:
    words = [
        f"{key.removeprefix('loss.')}={value}"
        for key, value in changes.items()
        if key.startswith(("loss.", "steps", "batch."))
    ]
    name = "-".join(["distil" if config == "reasoning" else "rl", *words, *["rewarded"] * ("reward.name" in changes)])
    return study.train(name, study.config(config), changes | {"student.model": checkpoint(study)}, EXAMS)


def _curves(study: Study, stages: dict[str, Stage]) -> list[Arm]:
    teacher = study.reference("Teacher", [study.config("reasoning").teacher.model], EXAMS)
    return [
        *(study.curve(label, stage, EXAMS, priced_as=study.scale.priced_as) for label, stage in stages.items()),
        teacher,
    ]


def _gradient_noise(stage: Stage) -> list[dict[str, float]]:
    files = [run.path / "gradient_noise.json" for run in stage.runs]
    for file, config in zip(files, stage.configs, strict=True):
        if not hosts.on_leader(file.exists):
            hosts.on_leader(functools.partial(write_json, file, opd_jax.gradient_variance(config, 16)._asdict()))
    return hosts.on_leader(lambda: [read_json(file) for file in files])
