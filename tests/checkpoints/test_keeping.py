"""Nothing that the user made is deleted, finished steps are kept, and no old result passes for a new one."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import opd_jax
from opd_jax import extensions
from opd_jax.checkpoints import integrity
from opd_jax.checkpoints.run import Run
from opd_jax.checkpoints.store import saved_steps
from opd_jax.reports.groups import find_groups
from opd_jax.studies.sweep import results_table
from tests.cli.test_commands import SHORT, opd
from tests.helpers import tiny

STRICT = {"checkpoint.every": 1, "checkpoint.keep": 1, "checkpoint.keep_weights_every": 0}


@pytest.fixture
def copied(finished_run, tmp_path):
    return Run(shutil.copytree(finished_run.path, tmp_path / "run"))


def reward_file(folder, body, name="rew"):
    (folder / f"{name}.py").write_text(f"import os, sys, time\ncalls = []\n\ndef score(response, row):\n    {body}\n")
    return f"{folder}/{name}.py:score"


@pytest.mark.parametrize("role", ["student.model", "teacher.model"])
@pytest.mark.slow
def test_a_checkpoint_that_a_run_depends_on_or_that_ended_a_command_is_kept(distill, tmp_path, role):
    base = tiny.train("distill", tmp_path / "base", distill | {"steps": 3, "checkpoint.every": 1}).path
    tiny.train("distill", tmp_path / "lora", distill | {role: f"{base}@2", "lora.rank": 4, "steps": 1})
    tiny.train("distill", base, distill | STRICT | {"steps": 6})
    assert saved_steps(base) == [2, 3, 6]
    assert (base / "checkpoints/3/optimizer").exists()
    assert tiny.train("distill", tmp_path / "lora", distill | {role: f"{base}@2", "lora.rank": 4}).last_step == 2


def test_checkpoints_saved_by_the_clock_do_not_pile_up(distill, tmp_path):
    tiny.train("distill", tmp_path, distill | {"steps": 7, "checkpoint.every": 3, "checkpoint.minutes": 1e-9})
    assert saved_steps(tmp_path) == [3, 6, 7]


def test_starting_deletes_none_of_the_users_files(distill, tmp_path):
    mine = [
        tmp_path / name for name in ("evaluations/gsm8k/2024.json", "checkpoints/100/notes.txt", "samples/77.jsonl")
    ]
    for steps, file in enumerate(mine, 1):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("{}")
        tiny.train("distill", tmp_path, distill | {"steps": steps})
    with pytest.raises(opd_jax.UserError, match="checkpoints/100 is not a whole checkpoint"):
        tiny.train("distill", tmp_path, distill | {"steps": 100})
    assert [file.read_text() for file in mine] == ["{}"] * 3
    assert opd_jax.report(tmp_path, tmp_path / "report.html").exists()


def test_results_outlive_their_checkpoints(copied, distill):
    logged = copied.metrics_file.read_bytes()
    shutil.rmtree(copied.path / "checkpoints/4")
    tiny.train("distill", copied.path, distill | {"steps": 3})
    assert [file.read_bytes() for file in copied.path.glob("superseded/*/metrics.jsonl")] == [logged]
    shutil.rmtree(copied.path / "checkpoints")
    before = tiny.snapshot(copied.path)
    with pytest.raises(opd_jax.UserError, match="checkpoints have been removed"):
        tiny.train("distill", copied.path, distill | {"steps": 3})
    assert tiny.snapshot(copied.path) == before


def test_no_output_replaces_an_input_or_another_output(copied, teacher, prompts, tmp_path):
    data, before = shutil.copy(prompts, tmp_path / "d.jsonl"), tiny.snapshot(tmp_path)
    (link := tmp_path / "link.jsonl").symlink_to(data)
    score = ["score", "--student", copied.path, "--teacher", teacher, "--data", data, "--overwrite", *SHORT]
    evaluate = ["eval", "--model", f"{copied.path}@2", "--task", "qa", "--data", data, "--overwrite", *SHORT]
    for command in (
        [*score, "--out", tmp_path / "x", "--html", tmp_path / "run/../x"],
        [*score, "--out", data],
        [*score, "--html", link],
        [*evaluate, "--out", data],
        [*evaluate, "--out", copied.config_file],
        ["sample", "--model", copied.path, "--prompt", "a", "--overwrite", "--out", copied.metrics_file],
        ["report", copied.path, "--overwrite", "--out", copied.metrics_file],
    ):
        assert opd(*command) == 2
    link.unlink()
    assert tiny.snapshot(tmp_path) == before


@pytest.mark.parametrize("failure", ["sys.exit()", "1 / 0", "float('nan')"])
def test_a_failing_reward_keeps_the_finished_steps_and_shows_its_line(distill, tmp_path, failure, capsys):
    name = reward_file(tmp_path, f"return calls.append(1) or ({failure} if len(calls) > 32 else len(response))")
    flags = tiny.flags(distill | {"reward.name": name, "steps": 5})
    assert opd("train", "--config", "distill", "--workdir", tmp_path / "run", *flags) == 2
    assert Run(tmp_path / "run").last_step == 2
    assert ("not nan" if "nan" in failure else 'rew.py", line 5') in capsys.readouterr().err


def test_a_reward_that_hangs_does_not_make_the_run_deaf(distill, tmp_path):
    hang = "os.kill(os.getpid(), 15) or time.sleep(1000)"
    name = reward_file(tmp_path, f"return calls.append(1) or ({hang} if len(calls) > 16 else 0)")
    flags = tiny.flags(distill | {"reward.name": name})
    assert opd("train", "--config", "distill", "--workdir", tmp_path / "run", *flags) == 143
    assert Run(tmp_path / "run").last_step == 1


@pytest.mark.parametrize("item", ["weights", "optimizer", "metadata"])
def test_a_flipped_bit_is_noticed(copied, distill, item):
    file = max((copied.path / "checkpoints/4" / item).rglob("*"), key=lambda file: file.is_file() * file.stat().st_size)
    whole, random = file.read_bytes(), np.random.default_rng(0)
    for place in random.integers(len(whole), size=3):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << int(random.integers(7))
        file.write_bytes(damaged)
        with pytest.raises(opd_jax.UserError, match=r"damaged|not valid JSON"):
            tiny.load(copied.path, "bfloat16") if item != "optimizer" else tiny.train(
                "distill", copied.path, distill | {"steps": 5}
            )


def test_the_checksum_is_the_sum_that_it_claims_and_sees_every_bit():
    array = np.random.default_rng(0).normal(size=(3, 5, 7)).astype(np.float32)
    bits = array.view(np.uint32).ravel()
    expected = sum(int(value) * (2 * place + 1) for place, value in enumerate(bits)) % 2**32
    assert integrity.checksums({"a": array}) == {"a": expected}
    for bit in range(32):
        flipped = bits.copy()
        flipped[3 * bit] ^= np.uint32(1 << bit)
        assert integrity.checksums({"a": flipped.view(np.float32).reshape(array.shape)})["a"] != expected


def test_an_edited_reward_is_another_experiment_unless_it_is_accepted(distill, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edited_helper.py").write_text("SCALE = 1\n")
    reward_file(tmp_path, "import edited_helper; return edited_helper.SCALE", "edited")
    settings = distill | {"reward.name": "edited:score"}
    tiny.train("distill", "run", settings | {"steps": 1})
    (tmp_path / "edited_helper.py").write_text("SCALE = 1  # a comment changes nothing\n")
    tiny.train("distill", "run", settings)
    (tmp_path / "edited_helper.py").write_text("SCALE = 2\n")
    with pytest.raises(opd_jax.UserError, match="the code of the reward has changed") as refusal:
        tiny.train("distill", "run", settings | {"steps": 3})
    token = str(refusal.value).partition("accept_change=")[2][:8]
    run = tiny.train("distill", "run", settings | {"steps": 3, "checkpoint.accept_change": token})
    assert [line["reward"] for line in run.metrics()] == [1, 1, 2]
    assert run.record["accepted_changes"] == [{"after_step": 2, "input": "the code of the reward"}]
    (tmp_path / "edited_helper.py").write_text("SCALE = 3\n")
    with pytest.raises(opd_jax.UserError, match="the code of the reward has changed"):
        tiny.train("distill", "run", settings | {"steps": 4, "checkpoint.accept_change": token})


@pytest.mark.slow
def test_an_edited_grader_is_run_again(copied, distill, prompts, tmp_path):
    for value in (0.25, 0.75):
        task = reward_file(tmp_path, f"return {value}")
        results = opd_jax.evaluate_checkpoints(copied.path, task, prompts, max_new_tokens=8)
        assert [result["score"] for result in results] == [value] * 2
        settings = {"eval.tasks": task, f"eval.data.{task}": prompts, "eval.max_new_tokens": 8}
        table = results_table(
            opd_jax.sweep("distill", tmp_path / "sweep", {"seed": [0]}, tiny.SMALL | distill | settings)
        )
        cells = {column.header: list(column.cells) for column in table.columns if "score" in column.header}
        assert cells == {"eval score": [str(value)], "best score": [str(value)]}


def test_overwrite_evaluates_again(copied, prompts, capsys):
    command = ["eval", "--model", copied.path, "--all-checkpoints", "--task", "qa", "--data", prompts, *SHORT]
    assert opd(*command) == opd(*command, "--overwrite") == 0
    assert "done before" not in capsys.readouterr().err


@pytest.mark.parametrize("role", ["student.model", "teacher.model"])
def test_an_edited_model_config_is_another_experiment(distill, tmp_path, role):
    model = shutil.copytree(distill[role], tmp_path / "model")
    tiny.train("distill", tmp_path / "run", distill | {role: model, "steps": 1})
    (model / "config.json").write_text(
        json.dumps(json.loads((model / "config.json").read_text()) | {"rope_theta": 5e5})
    )
    with pytest.raises(opd_jax.UserError, match=r"the config of .* has changed"):
        tiny.train("distill", tmp_path / "run", distill | {role: model})


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_run_records_the_commit_of_a_checkout(distill, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").touch()
    for words in ("init -q", "add notes", "-c user.name=a -c user.email=a@example.com commit -qm a", "rev-parse HEAD"):
        commit = subprocess.run(["git", *words.split()], check=True, capture_output=True, text=True).stdout.strip()
    os.utime("notes", (0, 0))  # unchanged, but git would refresh its index
    index = (tmp_path / ".git/index").read_bytes()
    assert tiny.train("distill", "run", distill | {"steps": 1}).record["commits"]["working folder"] == commit
    assert (tmp_path / ".git/index").read_bytes() == index
    (tmp_path / "notes").write_text("edited")
    assert tiny.train("distill", "run", distill | {"steps": 2}).record["commits"]["working folder"] == f"{commit}-dirty"


def test_runs_on_other_data_are_not_seeds(distill, prompts, tmp_path):
    data = tmp_path / "d.jsonl"
    for seed, text in enumerate([prompts.read_text()] * 2 + [prompts.read_text().replace("?", "!")]):
        data.write_text(text)
        tiny.train("distill", tmp_path / "runs" / str(seed), distill | {"data.path": data, "seed": seed, "steps": 1})
    assert [len(group.runs) for group in find_groups([tmp_path / "runs"])] == [2, 1]


def test_a_sweep_with_fewer_steps_does_not_tabulate_longer_runs(distill, tmp_path):
    for steps in (2, 1):
        (cell,) = opd_jax.sweep("distill", tmp_path, {"seed": [0]}, tiny.SMALL | distill | {"steps": steps})
    assert "a run of 2 steps, not 1" in cell.failure
    assert not results_table([cell]).rows


def test_the_wandb_id_belongs_to_the_run(distill, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock(__spec__=True))
    settings = distill | {"logging.wandb_project": "mine", "steps": 1}
    tiny.train("distill", tmp_path / "run", settings)
    tiny.train("distill", tmp_path / "run", settings | {"steps": 2, "checkpoint.every": 7})
    shutil.rmtree(tmp_path / "run")
    tiny.train("distill", tmp_path / "run", settings)
    first, resumed, new = (call.kwargs["id"] for call in wandb.init.call_args_list)
    assert first == resumed != new


def test_each_extension_gets_its_own_helpers_wherever_they_are(tmp_path):
    for version in (1, 2):
        (tmp_path / f"v{version}/lib").mkdir(parents=True)
        (tmp_path / f"v{version}/namesake.py").write_text(f"VALUE = {version}")
        (tmp_path / f"v{version}/own.py").write_text("import namesake\ndef f(): return namesake.VALUE")
    loaded = [extensions.load(f"{tmp_path}/v{version}/own.py:f") for version in (1, 2, 1)]
    assert [each.function() for each in loaded] == [1, 2, 1]
    assert loaded[0] == loaded[2] and loaded[0].fingerprint != loaded[1].fingerprint

    (tmp_path / "far.py").write_text(
        f"import sys\nsys.path.append('{tmp_path}/v1/lib')\nimport afar\nf = lambda: afar.VALUE"
    )
    loaded = []
    for value in (1, 1, 22):
        (tmp_path / "v1/lib/afar.py").write_text(f"VALUE = {value}")
        loaded.append(extensions.load(f"{tmp_path}/far.py:f"))
    assert loaded[0] == loaded[1] != loaded[2]
    assert loaded[2].function() == 22


def test_samples_of_other_columns_or_stop_tokens_are_not_carried_on(prompts, tmp_path):
    model, data, options = (
        tiny.write_model(tmp_path / "m"),
        shutil.copy(prompts, tmp_path / "d.jsonl"),
        {"max_new_tokens": 8},
    )
    opd_jax.sample_to_file(model, data, tmp_path / "out.jsonl", dtype="float32", **options)
    data.write_text(prompts.read_text().replace('"answer": "0"', '"answer": "1"'))
    with pytest.raises(opd_jax.UserError, match="line 1 is not from"):
        opd_jax.sample_to_file(model, data, tmp_path / "out.jsonl", dtype="float32", **options)
    (model / "generation_config.json").write_text('{"eos_token_id": [10]}')
    with pytest.raises(opd_jax.UserError, match="line 1 is not from"):
        opd_jax.sample_to_file(model, prompts, tmp_path / "out.jsonl", dtype="float32", **options)


def test_thinning_leaves_what_the_user_put_in_a_checkpoint(copied, distill):
    (copied.path / "checkpoints/2/notes.txt").write_text("mine")
    for steps in (5, 6):
        tiny.train("distill", copied.path, distill | STRICT | {"steps": steps})
    assert [file.name for file in (copied.path / "checkpoints/2").iterdir()] == ["notes.txt"]
