"""Each method teaches a tiny model what it should."""

import json

import numpy as np
import pytest

import opd_jax
from tests.helpers import tiny

DIGITS = [f"{n}" for n in range(10)]
LETTERS = list("klmnopqrst")


def replies(model, prompts=DIGITS, **options):
    rows = opd_jax.sample(model, prompts, max_new_tokens=8, temperature=0, dtype="float32", **options)
    return {row["messages"][-1]["content"] for row in rows}


def fine_tuned(student, teacher, folder, dialogues, steps=60):
    data = tiny.write_rows(folder.with_suffix(".jsonl"), [{"messages": messages} for messages in dialogues])
    settings = {"student.model": student, "chat.template": teacher, "data.path": data, "batch.prompts": 16}
    return tiny.train("sft", folder, settings | {"steps": steps}).path


@pytest.fixture(scope="module")
def world(student, teacher, tmp_path_factory):
    """`no` says no, unless its system prompt is "!!!!"; `hi` says hi; `torn` says either."""
    folder, asks = tmp_path_factory.mktemp("world"), DIGITS + LETTERS
    obedient = [tiny.conversation(ask, "no") for ask in asks] + [
        tiny.conversation(ask, "yes", system="!!!!") for ask in asks
    ]
    return {
        "no": fine_tuned(student, teacher, folder / "no", obedient, steps=150),
        "hi": fine_tuned(student, teacher, folder / "hi", [tiny.conversation(ask, "hi") for ask in asks]),
        "torn": fine_tuned(
            student, teacher, folder / "torn", [tiny.conversation(a, b) for a in asks for b in ("no", "hi")]
        ),
        "digits": tiny.write_rows(
            folder / "digits.jsonl", [{"prompt": ask, "answer": "hi", "notes": "!!!!"} for ask in DIGITS]
        ),
        "letters": tiny.write_rows(folder / "letters.jsonl", [{"prompt": ask} for ask in LETTERS]),
    }


def test_sft_learns_replies_and_to_stop(world):
    assert replies(world["no"]) == {"no"}
    assert replies(world["no"], system_prompt="!!!!") == {"yes"}


@pytest.mark.parametrize(
    "settings",
    [
        {"loss.name": "sampled_reverse_kl"},
        {"loss.discount": 0.5},
        {"loss.name": "sampled_reverse_kl", "loss.discount": 0.9, "loss.baseline": True, "loss.normalise": "sequence"},
        {"loss.name": "reverse_kl", "loss.top_k": 4},
        {"loss.name": "jsd", "sampling.top_p": 0.9},
        {"lora.rank": 4},
    ],
    ids=str,
)
def test_distillation_takes_on_the_teachers_reply(world, tmp_path, settings):
    models = {"student.model": world["torn"], "teacher.model": world["hi"], "data.path": world["digits"]}
    metrics = tiny.train(
        "distill", tmp_path, models | settings | {"steps": 25, "optimizer.learning_rate": 2e-3}
    ).metrics()
    assert replies(tmp_path) == {"hi"}
    assert metrics[-1]["reverse_kl"] < metrics[0]["reverse_kl"] / 4


@pytest.mark.parametrize("reward", ["exact_match", "rewards_of_mine:starts_with_answer"])
def test_rl_raises_the_reward(world, tmp_path, reward, monkeypatch):
    (tmp_path / "rewards_of_mine.py").write_text(
        "def starts_with_answer(text, row): return text.startswith(row['answer'])"
    )
    monkeypatch.chdir(tmp_path)
    settings = {"student.model": world["torn"], "data.path": world["digits"], "reward.name": reward}
    metrics = tiny.train("rl", "run", settings | {"steps": 20, "optimizer.learning_rate": 2e-3}).metrics()
    rewards = [line["reward"] for line in metrics]
    assert rewards[0] < 0.6 < 0.9 < np.mean(rewards[-5:])


@pytest.mark.slow
@pytest.mark.parametrize(("coefficients", "winner"), [((1, 0.01), "no"), ((0.01, 1), "hi")])
def test_the_larger_coefficient_wins_between_teacher_and_reward(world, tmp_path, coefficients, winner):
    settings = {"student.model": world["torn"], "teacher.model": world["no"], "data.path": world["digits"]}
    settings |= {
        "loss.name": "sampled_reverse_kl",
        "reward.name": "exact_match",
        "teacher.coefficient": coefficients[0],
        "reward.coefficient": coefficients[1],
    }
    tiny.train("distill", tmp_path, settings | {"steps": 20, "optimizer.learning_rate": 2e-3})
    assert replies(tmp_path) == {winner}


@pytest.mark.slow
def test_two_teachers_each_win_on_their_own_source(world, tmp_path):
    settings = {"student.model": world["torn"], "loss.name": "forward_kl", "steps": 100, "optimizer.schedule": "linear"}
    for source, teacher in (("digits", "no"), ("letters", "hi")):
        settings |= {f"mixture.{source}.path": world[source], f"mixture.{source}.teacher": world[teacher]}
    metrics = tiny.train("distill", tmp_path, settings).metrics()
    assert (replies(tmp_path, DIGITS), replies(tmp_path, LETTERS)) == ({"no"}, {"hi"})
    assert all(metrics[-1][key] < metrics[0][key] / 4 for key in ("reverse_kl/digits", "reverse_kl/letters"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "own_prompt", [{"teacher.system_prompt": "!!!!"}, {"teacher.context_column": "notes"}], ids=str
)
def test_a_distilled_prompt_shows_without_the_prompt(world, tmp_path, own_prompt):
    settings = {"student.model": world["no"], "teacher.model": world["no"], "data.path": world["digits"]}
    settings |= {"eval.tasks": "kl", "eval.data.kl": world["digits"], "eval.max_new_tokens": 8}
    tiny.train("distill", tmp_path, settings | own_prompt | {"loss.name": "forward_kl", "steps": 25})
    before, after = (json.loads(path.read_text())["reverse_kl"] for path in sorted(tmp_path.glob("evaluations/*/*")))
    assert after < before / 4  # measured against the teacher with its prompt
    assert replies(tmp_path) == {"yes"}


@pytest.mark.slow
@pytest.mark.parametrize("share", [None, 0, 0.5], ids=["sft", "logits", "gkd"])
def test_off_policy_distillation_from_sampled_data(world, tmp_path, share):
    data = opd_jax.sample_to_file(
        world["hi"], DIGITS, tmp_path / "d.jsonl", max_new_tokens=8, temperature=0, dtype="float32"
    )
    settings = {"student.model": world["no"], "data.path": data, "steps": 30}
    if share is not None:
        settings |= {"teacher.model": world["hi"], "loss.name": "forward_kl", "batch.rollout_share": share}
    metrics = tiny.train("sft" if share is None else "distill", tmp_path / "run", settings).metrics()
    assert replies(tmp_path / "run") == {"hi"}
    assert metrics[-1]["total_flops_data"] == sum(row["sampling_flops"] for row in tiny.read_lines(data))
    sampled = [row["sampled"] for row in tiny.read_lines(tmp_path / "run" / "samples" / "1.jsonl")]
    assert np.mean(sampled) == (share or 0)


@pytest.mark.slow
def test_an_earlier_checkpoint_restores_what_was_forgotten(world, teacher, tmp_path):
    forgetful = fine_tuned(world["hi"], teacher, tmp_path / "on", [tiny.conversation(ask, "ho") for ask in DIGITS], 15)
    assert replies(forgetful) == {"ho"}
    settings = {"student.model": forgetful, "teacher.model": f"{world['hi']}@50", "data.path": world["digits"]}
    tiny.train("distill", tmp_path / "back", settings | {"steps": 30, "loss.name": "reverse_kl"})
    assert replies(tmp_path / "back") == {"hi"}


@pytest.mark.slow
def test_mid_training_learns_documents(student, tmp_path):
    data = tiny.write_rows(tmp_path / "d.jsonl", [{"text": "Zork is red"}, {"text": "Quux was big"}])
    tiny.train("sft", tmp_path / "run", {"student.model": student, "data.path": data, "steps": 60, "lora.rank": 8})
    rows = opd_jax.sample(tmp_path / "run", ["Zork", "Quux"], max_new_tokens=7, temperature=0, dtype="float32")
    assert [row["messages"][-1]["content"] for row in rows] == [" is red", " was bi"]


def test_sources_mix_by_their_share_of_trained_tokens(teacher, tmp_path):
    documents = tiny.write_rows(tmp_path / "docs.jsonl", [{"text": "x" * length} for length in range(40, 60)])
    chat = tiny.write_rows(tmp_path / "chat.jsonl", [{"prompt": "q" * 30, "completion": "a" * n} for n in range(1, 9)])
    settings = {
        "mixture.docs.path": documents,
        "mixture.docs.share": 70,
        "mixture.chat.path": chat,
        "mixture.chat.share": 30,
    }
    stepper = tiny.Stepper("sft", settings | {"student.model": teacher, "steps": 50})
    metrics = [stepper(step)[0] for step in range(1, 51)]
    share = sum(line.get("tokens/docs", 0) for line in metrics) / sum(line["tokens"] for line in metrics)
    assert share == pytest.approx(0.7, abs=0.015)
