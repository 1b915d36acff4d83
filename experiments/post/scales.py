"""The models, data and sizes at which the experiments run. Every scale starts from the built-in configs."""

import functools
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt

from experiments.post.cities import TASKS
from experiments.post.world import BATCHES
from opd_jax.config import Config, Inference, Location, Settings, load_config, override
from opd_jax.configs._post import TULU, models
from opd_jax.errors import UserError

REASONING = ("off_policy", "reasoning", "reasoning_rl", "sparse_reward", "dense_reward", "one_prompt")
CHAT = ("midtrain", "personalize", "self_training")

Values = dict[str, Any]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ON_SMOLLM: Values = {"student.model": SMOLLM, "dtype": "float32", "remat": False, "chat": {}}
_ON_SMOLLM |= {"optimizer.clip_norm": 1, "batch.micro_tokens": 256}
_PLACED = "experiments.post.cities:placed"


class Exam(Inference):
    task: str = ""
    data: Location = ""
    validation: Location = ""
    teacher: Location = ""
    answers_of: str = ""  # another exam, whose answers this one grades in place of sampling its own


class Writing(Inference):
    """Fixed text that a model samples once."""

    model: Location = ""
    data: Location = ""


class View(Settings):
    student: Location = ""
    teacher: Location = ""
    answer_tokens: PositiveInt = 8  # at the end of an answer, which are taken to state its result
    quote: bool = True  # the problem, in the results and the figure


class Scale(Settings):
    seeds: PositiveInt = 1
    tune: bool = False  # or take each config's own learning rate
    rates: list[float] = []  # to choose among, where there is no time for an open search
    equal_steps: bool = False  # in `reasoning`, RL and distillation take as many steps as SFT
    doubling: bool = False  # curves test only the checkpoints at steps 1, 2, 4... and the last
    lora_rank: PositiveInt = 128
    top_k: PositiveInt = 20
    priced_as: Location = ""  # a model whose forward pass stands for the cost of the reasoning teacher
    new_people: int = Field(default=48, ge=4, le=64)
    documents: dict[str, Location] = {}  # by batch of news
    pretraining: dict[str, Config] = {}
    writing: dict[str, Writing] = {}
    runs: dict[str, Config] = {}
    exams: dict[str, Exam] = {}
    view: View = View()


def paper(folder: Path, family: str) -> Values:
    """The post's documents are private, so the invented ones stand in."""
    instruct, largest = models(family).instruct, models(family).largest
    chat = {"template_args": {"enable_thinking": False}, "max_new_tokens": 4096}
    aime = {"task": "aime24", "samples": 16, "max_new_tokens": 64_000, "yarn_factor": 0 if family else 2}
    authors = {"own": instruct, "larger": models("").largest, "self": largest}
    return {
        "priced_as": largest,
        "runs": {name: _config(f"{name}:{family}", {}) for name in REASONING + CHAT},
        "writing": {name: chat | {"model": model, "data": TULU, "max_rows": 20_000} for name, model in authors.items()},
        "exams": {
            "reasoning": aime | {"template": instruct},
            "instructions": chat | {"task": "ifeval", "temperature": 0},
            "chat": chat | {"task": "kl", "data": "google/IFEval", "teacher": instruct},
            "view": {"task": "math500", "data": "Impulse2000/simple_bench_public-20-12-2024", "max_new_tokens": 4096},
            **_recall(folder, chat | {"temperature": 0}),
        },
        "view": {"student": "Qwen/Qwen3-4B-Instruct-2507", "teacher": "Qwen/Qwen3-235B-A22B-Instruct-2507"},
    }


def small(folder: Path) -> Values:
    """The generated world. The base has begun to add; the assistant, of the same size, knows lists and people."""
    world, base, assistant, teacher = (folder / name for name in ("world", "base", "assistant", "teacher"))
    sums, chat = world / "sums/train.jsonl", world / "chat.jsonl"
    inference = {"dtype": "float32", "max_new_tokens": 16}
    common = {"dtype": "float32", "remat": False, "chat": {}, "optimizer.clip_norm": 1, "logging.samples": 0}
    common |= {"student.model": base, "optimizer.learning_rate": 1e-3, "checkpoint.keep_weights_every": 1}
    fixed = common | {"batch.prompts": 64, "batch.micro_tokens": 1408}
    sampled = common | {"batch.prompts": 16, "batch.samples_per_prompt": 4, "batch.micro_tokens": 1024}
    sampled |= {"sampling.max_new_tokens": 16, "data.path": sums, "data.max_rows": 4096, "data.prompt_suffix": ""}
    rewarded = sampled | {"reward.name": "experiments.post.world:solved"}
    lora = {"lora.rank": 16, "optimizer.learning_rate": 1e-3}

    def from_scratch(size: str, steps: int, rate: float, *shares: float) -> Values:
        settings = {"student.model": world / size, "student.random_init": True, **_lasting(steps, 1)}
        settings |= {"optimizer.learning_rate": rate, "optimizer.warmup_steps": 20}
        for name, share in zip(
            ("sums/train", "lists/train", "known/documents", "known/questions"), shares, strict=True
        ):
            source = f"mixture.{name.replace('/', '_')}"
            settings |= {f"{source}.path": world / f"{name}.jsonl", f"{source}.share": share}
        return _config("sft", fixed | settings)

    def exam(grader: str, name: str) -> Values:
        files = {"data": world / name / "test.jsonl", "validation": world / name / "validation.jsonl"}
        return inference | files | {"task": f"experiments.post.world:{grader}", "samples": 2}

    runs = {
        "off_policy": fixed | _lasting(256, 8),
        "reasoning": sampled | _lasting(100) | {"teacher.model": teacher, "optimizer.learning_rate": 3e-4},
        "reasoning_rl": rewarded | _lasting(100) | {"optimizer.learning_rate": 3e-4},
        "sparse_reward": rewarded | lora | _lasting(70, 7) | {"batch.prompts": 128, "batch.samples_per_prompt": 8},
        "dense_reward": sampled | lora | _lasting(140, 7) | {"batch.prompts": 64},
        "one_prompt": sampled | lora | _lasting(20) | {"data.max_rows": 1},
        "midtrain": fixed | _lasting(80, 4) | {"student.model": assistant},
        "personalize": sampled | _lasting(40, 4) | {"teacher.model": assistant, "data.path": chat},
        "self_training": fixed | _lasting(40, 4) | {"student.model": assistant, "optimizer.learning_rate": 3e-4},
    }
    runs["one_prompt"] |= {"batch.prompts": 1, "batch.samples_per_prompt": 256}
    return {
        "seeds": 3,
        "tune": True,
        "equal_steps": True,
        "lora_rank": 16,
        "top_k": 4,
        "pretraining": {
            "base": from_scratch("student", 500, 6e-3, 0.7, 0.2, 0.07, 0.03),
            "assistant": from_scratch("student", 1200, 6e-3, 0.3, 0.5, 0.14, 0.06),
            "teacher": from_scratch("teacher", 1200, 4e-3, 0.7, 0.2, 0.07, 0.03),
        },
        "runs": {name: _config(name, settings) for name, settings in runs.items()},
        "writing": {
            "solutions": inference | {"model": teacher, "data": sums},
            **{
                name: inference | {"model": model, "data": chat, "samples": 3}
                for name, model in {"own": assistant, "larger": teacher, "self": assistant}.items()
            },
        },
        "exams": {
            "reasoning": exam("solved", "sums"),
            "instructions": exam("obeyed", "lists"),
            "chat": inference | {"task": "kl", "data": world / "lists/test.jsonl", "teacher": assistant},
            "view": exam("solved", "sums"),
            **_recall(folder, inference | {"samples": 4}),
        },
        "view": {"student": assistant, "teacher": teacher, "answer_tokens": 3},
    }


def smollm(folder: Path) -> Values:
    """Real models that fit a CPU, for `assistant` and `token_view`."""
    questions = Path(str(resources.files("opd_jax.configs")))
    midtrain = _lasting(40, 1) | {"batch.prompts": 16, "optimizer.learning_rate": 3e-4}
    personalize = _lasting(12, 1) | {"teacher.model": SMOLLM, "data.path": questions / "questions.txt"}
    personalize |= {"batch.prompts": 10, "batch.samples_per_prompt": 1, "sampling.max_new_tokens": 40}
    personalize["loss.name"] = "reverse_kl"
    inference = {"dtype": "float32", "max_new_tokens": 32, "slots": 32}
    greedy = inference | {"temperature": 0}
    return {
        "new_people": 16,
        "runs": {
            "midtrain": _config("midtrain", _ON_SMOLLM | midtrain),
            "personalize": _config("personalize", _ON_SMOLLM | personalize),
        },
        "writing": {
            "own": inference
            | {"model": SMOLLM, "data": questions / "questions.txt", "max_new_tokens": 48, "max_rows": 128}
        },
        "exams": {
            "instructions": greedy | {"task": _PLACED, "data": folder / "cities/any/all.jsonl", "max_rows": 200},
            "chat": inference | {"task": "kl", "data": questions / "questions_held_out.txt", "teacher": SMOLLM},
            "view": {"task": "gsm8k", "max_rows": 24, "temperature": 0, "max_new_tokens": 192},
            **_recall(folder, greedy),
        },
        "view": {"student": SMOLLM, "teacher": "HuggingFaceTB/SmolLM2-360M-Instruct", "quote": False},
    }


def smollm_cities(folder: Path, task: str, seeds: int, rl_steps: int, steps: int, samples: int) -> Values:
    """SmolLM2 on a task of `cities.py`, for `dense_reward` and `one_prompt`. Tests draw `samples` for each city."""
    cities, limit, system_prompt = folder / "cities" / task, TASKS[task][-1], "Be brief."
    sampled = _ON_SMOLLM | {"data.path": cities / "train.jsonl", "data.system_prompt": system_prompt}
    sampled |= {"data.prompt_suffix": "", "sampling.max_new_tokens": limit}
    sampled |= {"batch.prompts": 4, "batch.samples_per_prompt": 4}
    sampled |= {"lora.rank": 16, "optimizer.learning_rate": 1e-3, "checkpoint.keep_weights_every": 1}
    runs = {
        "sparse_reward": sampled | _lasting(rl_steps, min(rl_steps, 16)) | {"reward.name": _PLACED},
        "dense_reward": sampled | _lasting(steps, 8),
        "one_prompt": sampled | _lasting(steps, 1) | {"batch.prompts": 1, "batch.samples_per_prompt": 16},
    }
    exam = {"task": _PLACED, "data": cities / "test.jsonl", "validation": cities / "validation.jsonl"}
    exam |= {"dtype": "float32", "system_prompt": system_prompt, "slots": 32}
    return {
        "seeds": seeds,
        "tune": True,
        "doubling": True,
        "runs": {name: _config(name, settings) for name, settings in runs.items()},
        "exams": {"reasoning": exam | {"max_new_tokens": limit, "samples": samples}},
    }


SCALES: dict[str, Callable[[Path], Values]] = {
    "small": small,
    "paper": functools.partial(paper, family=""),
    "paper-qwen35": functools.partial(paper, family="qwen35"),
    "smollm": smollm,
    "smollm-short": functools.partial(smollm_cities, task="short", seeds=3, rl_steps=8, steps=8, samples=2),
    "smollm-long": functools.partial(smollm_cities, task="long", seeds=2, rl_steps=64, steps=16, samples=4),
}


def load_scale(name: str, folder: Path, overrides: Mapping[str, Any]) -> Scale:
    """Overrides have dotted keys, in which * is every entry: runs.*.mesh.tensor."""
    values = SCALES[name](folder)
    values["documents"] = {str(batch): folder / f"world/news{batch}/documents.jsonl" for batch in range(BATCHES)}
    for key, value in overrides.items():
        group, _, inner = key.partition(".")
        entry, dot, rest = inner.partition(".")
        entries = values[group] if isinstance(values.get(group), dict) and group != "view" else {}
        if entries and entry not in ("*", *entries):
            raise UserError(f"There is no setting {key}. This scale's {group} are {', '.join(entries)}.")
        keys = [f"{group}.{each}{dot}{rest}" for each in entries] if entries and entry == "*" else [key]
        override(values, dict.fromkeys(keys, value))
    return Scale.read(values)


def _config(name: str, settings: Values) -> Values:
    """An empty group in `settings` puts that whole group back to its defaults."""
    cleared = {key for key, value in settings.items() if value == {}}
    config = load_config(name, {key: value for key, value in settings.items() if key not in cleared})
    return config.model_dump(exclude_unset=True, exclude=cleared)


def _lasting(steps: int, checkpoints: int = 5) -> Values:
    return {"steps": steps, "checkpoint.every": steps // checkpoints}


def _recall(folder: Path, options: Values) -> Values:
    news = [folder / f"world/news{batch}" for batch in range(BATCHES)]
    return {
        f"recall{batch}": options
        | {"task": "qa", "data": files / "test.jsonl", "validation": files / "validation.jsonl"}
        for batch, files in enumerate(news)
    }
