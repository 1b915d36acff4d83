"""A score is of what the user thinks it is."""

import json

import numpy as np
import pytest

import opd_jax
from opd_jax.checkpoints.resolve import resolve
from opd_jax.checkpoints.run import Run
from opd_jax.checkpoints.store import saved_steps
from opd_jax.checkpoints.usage import usage_of
from opd_jax.config import Generation
from opd_jax.evaluation.tasks import MATHS_SUFFIX, Task, headline
from opd_jax.runs.progress import Progress
from opd_jax.runs.setup import set_up
from tests.cli.test_commands import SHORT, opd
from tests.helpers import plain, tiny


@pytest.mark.slow
def test_a_run_is_evaluated_and_sampled_as_it_was_trained(distill, prompts, tmp_path):
    settings = {
        "data.system_prompt": "Be brief.",
        "data.prompt_suffix": " Go.",
        "sampling.temperature": 0.7,
        "steps": 1,
    }
    run = tiny.train(
        "distill",
        tmp_path,
        distill | settings | {"eval.tasks": "qa", "eval.data.qa": prompts, "eval.max_new_tokens": 8},
    )
    (during,) = (json.loads(file.read_text()) for file in run.path.glob("evaluations/*/1.json"))
    after = opd_jax.evaluate(run.path, "qa", prompts)
    assert after["rows"] == during["rows"]
    assert (
        after["settings"]["rendered_prompt"]
        == "<|im_start|>sBe brief.<|im_end|>\n<|im_start|>u0+0? Go.<|im_end|>\n<|im_start|>a"
    )
    assert (after["settings"]["temperature"], after["settings"]["dtype"]) == (0.7, "float32")

    rows = opd_jax.sample(run.path, prompts, max_new_tokens=8)
    assert rows[0]["messages"][:-1] == tiny.conversation("0+0? Go.", system="Be brief.")
    assert [row["messages"][-1]["content"] for row in rows] == [row["response"] for row in during["rows"]]
    scored = opd_jax.score(run.path, distill["teacher.model"], [rows[0], "0+0?"], max_new_tokens=8)
    assert [row["messages"] for row in scored] == [rows[0]["messages"]] * 2
    (told,) = opd_jax.sample(run.path, ["Q"], max_new_tokens=8, system_prompt="", prompt_suffix="")
    assert told["messages"][:-1] == tiny.conversation("Q")


@pytest.mark.parametrize(
    ("config", "task", "options", "limit"),
    [
        ("reasoning", "aime24", {}, 32768),
        ("reasoning", "gsm8k", {}, 16384),
        ("reasoning", "aime24", {"max_new_tokens": 100}, 100),
        ("quickstart", "math500", {}, 32768),
        ("quickstart", "qa", {}, 1024),
        ("sft", "qa", {}, 5000),
    ],
)
def test_the_limit_is_no_lower_than_in_training_or_than_thinking_needs(prompts, config, task, options, limit):
    usage = usage_of(opd_jax.load_config(config), longest_fixed_text=5000)
    assert Task(task, str(prompts), Generation(**options), usage).settings.max_new_tokens == limit


def test_a_default_limit_shrinks_to_the_context_and_truncation_makes_a_lower_bound(teacher, prompts):
    result = opd_jax.evaluate(teacher, "math500", prompts, max_rows=1, dtype="float32")
    assert 400 < result["settings"]["max_new_tokens"] < 512
    result = opd_jax.evaluate(teacher, "qa", prompts, max_new_tokens=8, dtype="float32")
    assert result["lower_bound"]
    assert "accuracy at least" in headline(result)


@pytest.mark.parametrize(
    "as_row",
    [
        lambda prompt, text: {"prompt": prompt, "response": text},
        lambda prompt, text: {"Question": f"Solve this. {prompt}\nThink first.", "response": text},
        lambda prompt, text: {"messages": tiny.conversation(prompt + MATHS_SUFFIX, text, system="S")},
    ],
)
def test_responses_are_paired_by_their_prompts(tmp_path, as_row):
    problems = [{"prompt": f"{n}+1?", "answer": str(n + 1)} for n in (1, 11, 111, 2)]
    data = tiny.write_rows(tmp_path / "d.jsonl", problems)
    rows = [as_row(row["prompt"], row["answer"]) for row in problems[::-1] * 2]

    def graded(rows):
        return opd_jax.evaluate_responses(tiny.write_rows(tmp_path / "r.jsonl", rows), "math500", data, samples=2)

    assert graded(rows)["accuracy"] == 1
    with pytest.raises(opd_jax.UserError, match="line 8 has a prompt that is none of"):
        graded([*rows[:-1], as_row("31+1?", "32")])
    with pytest.raises(opd_jax.UserError, match="line 8 is one response too many"):
        graded([*rows[:-1], rows[0]])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_weight_that_is_not_finite_is_refused_by_every_command(teacher, prompts, tmp_path, value, capsys):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][200, 3] = value

    model, out = tiny.edit_weights(tiny.write_model(tmp_path / "m"), spoil), tmp_path / "out"
    for command in (
        ["sample", "--model", model, "--data", prompts, *SHORT],
        ["eval", "--model", model, "--task", "qa", "--data", prompts, *SHORT],
        ["score", "--student", teacher, "--teacher", model, "--data", prompts, *SHORT],
        ["export", "--model", model],
    ):
        assert opd(*command, "--out", out) == 2
        assert "embed_tokens.weight is not all finite" in capsys.readouterr().err
        assert not out.exists()


def test_overflow_is_refused_in_an_export_and_in_scores(teacher, tmp_path):
    model = tiny.edit_weights(tiny.write_model(tmp_path / "m"), lambda tensors: tensors["model.norm.weight"].fill(3e38))
    with pytest.raises(opd_jax.UserError, match=r"as float16, its norm\.weight"):
        opd_jax.export(model, tmp_path / "out", "float16")
    with pytest.raises(opd_jax.UserError, match="outputs are not finite"):
        opd_jax.score(model, teacher, [{"prompt": "Q", "response": "A"}], dtype="float32")


def test_a_run_that_skipped_many_updates_does_not_say_that_it_finished(distill, tmp_path, capsys):
    code = "import jax.numpy as jnp\ndef loss(tokens):\n"
    code += "    return jnp.where(tokens.targets < 2, jnp.nan, tokens.teacher_logprobs - tokens.ratio)"
    (tmp_path / "spoilt.py").write_text(code)
    command = ["train", "--config", "distill", "--workdir", tmp_path / "run"]
    command += tiny.flags(distill | {"loss.name": f"{tmp_path}/spoilt.py:loss", "steps": 4})
    for _ in range(2):  # also when there is nothing left to do
        assert opd(*command) == 2
        skipped = sum(line["skipped_updates"] for line in Run(tmp_path / "run").metrics())
        assert f"{skipped} of 4 updates were not finite" in capsys.readouterr().err
    assert all("NaN" not in file.read_text() for file in (tmp_path / "run").rglob("*.jsonl"))


def test_the_task_loss_is_held_out_cross_entropy(teacher, tmp_path):
    pairs, chat, weights = (
        [("Q", "a long answer"), ("Why?", "no"), ("R", "so")],
        tiny.chat_of(teacher),
        tiny.load(teacher).weights,
    )
    data = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": prompt, "completion": reply} for prompt, reply in pairs])
    losses = []
    for prompt, reply in pairs:
        ids = chat.encode(reply + "<|im_end|>")
        losses += list(
            -plain.logprobs(weights, chat.prompts([tiny.conversation(prompt)])[0], ids)[np.arange(len(ids)), ids]
        )
    result = opd_jax.evaluate(teacher, "loss", data, dtype="float32")
    assert result["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert result["interval"][0] < result["loss"] < result["interval"][1]
    (tmp_path / "d.txt").write_text("a document")
    assert opd_jax.evaluate(teacher, "loss", tmp_path / "d.txt", dtype="float32")["mean_length"] == 10


@pytest.mark.slow
def test_the_best_checkpoint_is_saved_kept_and_reported(teacher, tmp_path):
    train = tiny.write_rows(tmp_path / "train.jsonl", [{"prompt": "Q", "completion": "aab"}])
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", [{"prompt": "Q", "completion": "abb"}])
    settings = {"student.model": teacher, "data.path": train, "steps": 16, "checkpoint.keep": 1}
    run = tiny.train(
        "sft", tmp_path / "run", settings | {"eval.tasks": "loss", "eval.data.loss": held_out, "eval.every": 1}
    )
    losses = {int(file.stem): json.loads(file.read_text())["loss"] for file in run.evaluation_files()}
    best = min(losses, key=losses.get)
    assert saved_steps(run.path) == [best, 16]
    assert resolve(f"{run.path}@best").name == f"{run.path}@{best}"
    assert opd_jax.evaluate(f"{run.path}@best", "loss", held_out)["loss"] == pytest.approx(losses[best], rel=1e-5)
    assert f"{losses[best]:.4g}</b> at step {best}" in opd_jax.report(run.path, tmp_path / "report.html").read_text()


def test_a_loaded_model_gives_the_plain_models_logits(finished_run):
    tokenizer, forward = opd_jax.load_model(finished_run.path)
    ids = tokenizer.apply_chat_template(tiny.conversation("Hello?"), add_generation_prompt=True, return_dict=False)
    assert tokenizer.decode(ids) == "<|im_start|>uHello?<|im_end|>\n<|im_start|>a"
    expected = plain.logits(tiny.load(finished_run.path).weights, np.array(ids))[:, : tiny.TOKENS]
    np.testing.assert_allclose(forward(ids), expected, atol=1e-4)
    np.testing.assert_allclose(forward([ids[::-1], ids])[1], expected, atol=1e-4)
    with pytest.raises(opd_jax.UserError, match="Give token ids"):
        forward("Hello?")


def test_an_empty_prompt_under_eval_overrides_the_trainings_and_the_teachers_column_stays_hidden(teacher, tmp_path):
    data = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "Q", "context": "SECRET", "answer": "A"}])
    settings = {"student.model": teacher, "teacher.model": teacher, "data.path": data, "data.system_prompt": "S"}
    settings |= {"teacher.context_column": "context", "eval.system_prompt": "", "eval.tasks": "qa,loss"}
    config = opd_jax.load_config("distill", tiny.SMALL | settings | {"eval.data.qa": data, "eval.data.loss": data})
    qa, loss = (each.task for each in Progress(set_up(config), Run(tmp_path / "run")).evaluations)
    prompts = qa.settings["rendered_prompt"], loss.chat.decode(loss.rows.episodes(0)[0].prompt)
    assert prompts == ("<|im_start|>uQ<|im_end|>\n<|im_start|>a",) * 2
