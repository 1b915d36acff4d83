"""`opd sample`, `score`, `eval` and `sweep`, as a user types them."""

import itertools
import json
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
from scipy import stats

import opd_jax
from opd_jax.checkpoints.run import Run
from opd_jax.cli import main
from opd_jax.evaluation.statistics import mean_interval, pass_at_k
from opd_jax.studies import sweep
from tests.helpers import tiny

SHORT = ["--max-new-tokens", "8", "--dtype", "float32"]


def opd(*words):
    return main([str(word) for word in words])


def test_sampling_carries_on_where_it_was_interrupted(teacher, prompts, tmp_path, capsys):
    out = tmp_path / "out.jsonl"
    command = ["sample", "--model", teacher, "--data", prompts, "--out", out, "--samples", 2, "--slots", 2, *SHORT]
    assert opd(*command) == 0
    whole, rows = out.read_bytes(), tiny.read_lines(out)
    assert [(row["messages"][0]["content"], row["answer"]) for row in rows[::2]] == [
        (row["prompt"], row["answer"]) for row in tiny.read_lines(prompts)
    ]
    out.write_bytes(whole[: len(whole) // 3])
    assert opd(*command) == 0
    assert out.read_bytes() == whole
    assert opd(*command, "--seed", 1) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert out.read_bytes() == whole
    assert opd(*command, "--seed", 1, "--overwrite") == 0
    assert len(tiny.read_lines(out)) == 20
    assert out.read_bytes() != whole


def test_outputs_overwrite_nothing_unasked(teacher, prompts, tmp_path):
    (out := tmp_path / "mine.jsonl").write_text("my notes")
    for command in (
        ["sample", "--model", teacher],
        ["score", "--student", teacher, "--teacher", teacher],
        ["eval", "--model", teacher, "--task", "qa"],
    ):
        assert opd(*command, "--data", prompts, "--out", out) == 2
    assert out.read_text() == "my notes"
    assert opd("sample", "--model", teacher, "--data", prompts, "--out", prompts, "--overwrite") == 2


def test_text_cannot_drive_the_terminal(teacher, capsys):
    assert opd("sample", "--model", teacher, "--prompt", "[red]\x1b[2J", "--prompt", "b", *SHORT) == 0
    assert "> [red]\\x1b[2J\n" in capsys.readouterr().out


def test_score_takes_the_last_turn_and_samples_for_bare_prompts(student, teacher, tmp_path):
    rows = [
        {"messages": tiny.conversation("Q", "one", "R", "你")},
        {"prompt": "bare"},
        {"prompt": "Q", "response": "A"},
    ]
    data, out, page = tiny.write_rows(tmp_path / "d.jsonl", rows), tmp_path / "out.jsonl", tmp_path / "view.html"
    assert (
        opd("score", "--student", student, "--teacher", teacher, "--data", data, "--out", out, "--html", page, *SHORT)
        == 0
    )
    given, sampled, response = tiny.read_lines(out)
    assert given["tokens"] == ["", "", "你", "<|im_end|>"]
    assert response["tokens"] == ["A", "<|im_end|>"]
    for row in (given, sampled):
        assert len({len(row[key]) for key in ("token_ids", "student_logprobs", "teacher_logprobs", "reverse_kl")}) == 1
    (expected,) = opd_jax.sample(student, ["bare"], template=teacher, max_new_tokens=8, dtype="float32")
    assert sampled["messages"] == expected["messages"]
    assert "你" in page.read_text()


def test_eval_grades_a_file_of_responses(tmp_path, capsys):
    data = tiny.write_rows(tmp_path / "d.jsonl", [{"problem": "a", "answer": "016"}, {"problem": "b", "answer": "11"}])
    texts = ["\\boxed{16}", "", "\\boxed{711}", "<think>\\boxed{11}</think>No idea."]
    responses = tiny.write_rows(tmp_path / "r.jsonl", [{"response": text} for text in texts])
    command = ["eval", "--responses", responses, "--task", "aime24", "--data", data]
    assert opd(*command) == 2
    assert "4 responses, but there are 2 problems" in capsys.readouterr().err
    assert opd(*command, "--samples", 2, "--out", tmp_path / "out.json") == 0
    result = json.loads((tmp_path / "out.json").read_text())
    assert [row["correct"] for row in result["rows"]] == [True, False, False, False]
    assert (result["accuracy"], result["pass_at_k"]) == (0.25, {"1": 0.25, "2": 0.5})


def test_eval_with_a_task_of_ones_own(teacher, prompts, tmp_path):
    (tmp_path / "task.py").write_text("def even(response, row): return int(row['answer']) % 2 == 0")
    result = opd_jax.evaluate(
        teacher, f"{tmp_path}/task.py:even", prompts, samples=2, max_new_tokens=8, dtype="float32"
    )
    assert result["accuracy"] == np.mean([int(row["answer"]) % 2 == 0 for row in tiny.read_lines(prompts)])
    assert result["mean_length"] == np.mean([row["length"] for row in result["rows"]])
    assert result["truncated_share"] == pytest.approx(np.mean([not row["finished"] for row in result["rows"]]))
    assert result["settings"]["max_new_tokens"] == 8


def test_a_length_beyond_the_context_names_the_setting_that_extends_it(teacher, prompts):
    with pytest.raises(opd_jax.UserError, match=r"context of 512.*--yarn-factor"):
        opd_jax.evaluate(teacher, "qa", prompts, max_new_tokens=600)
    assert opd_jax.evaluate(teacher, "qa", prompts, max_new_tokens=600, yarn_factor=2, max_rows=1)["problems"] == 1


@pytest.mark.slow
def test_every_checkpoint_is_evaluated_once(finished_run, teacher, prompts, tmp_path, capsys):
    shutil.copytree(finished_run.path, tmp_path / "run")
    command = [
        "eval",
        "--model",
        tmp_path,
        "--all-checkpoints",
        "--task",
        "kl",
        "--teacher",
        teacher,
        "--data",
        prompts,
        *SHORT,
    ]
    assert opd(*command) == 0
    first, last = sorted(tmp_path.glob("run/evaluations/kl-*/*.json"))
    assert (first.stem, last.stem) == ("2", "4")
    last.unlink()
    capsys.readouterr()
    assert opd(*command) == 0
    assert ["done before" in line for line in capsys.readouterr().err.splitlines()] == [True, False]
    assert "Evaluation kl" in opd_jax.report(tmp_path, tmp_path / "report.html").read_text()


def test_pass_at_k_is_the_mean_over_all_subsets():
    correct = np.random.default_rng(0).random((7, 6)) < 0.3
    for k, estimate in pass_at_k(correct).items():
        assert estimate == pytest.approx(
            np.mean([any(s) for row in correct for s in itertools.combinations(row, int(k))])
        )


@pytest.mark.parametrize("right", [0, 7, 30])
def test_with_one_sample_the_interval_is_wilsons(right):
    expected = stats.binomtest(right, 30).proportion_ci(method="wilson")
    assert mean_interval((np.arange(30) < right).astype(float), True) == pytest.approx(list(expected), abs=1e-9)


def test_the_interval_covers_the_truth_with_many_samples_per_problem():
    random = np.random.default_rng(0)
    intervals = [mean_interval(random.binomial(16, random.beta(0.4, 0.6, 30)) / 16, True) for _ in range(1000)]
    assert np.mean([low < 0.4 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.025)


def test_ifeval_reports_its_four_figures(public_data):
    folder = public_data / "ifeval"
    result = opd_jax.evaluate_responses(folder / "gpt4_responses.jsonl", "ifeval", folder / "prompts.jsonl")
    names = ("prompt_strict", "prompt_loose", "instruction_strict", "instruction_loose")
    assert [result[name] for name in names] == pytest.approx([0.7689, 0.7930, 0.8357, 0.8537], abs=0.005)


@pytest.mark.slow
def test_a_sweep_lists_meaningless_cells_and_goes_on_past_a_failure(distill, tmp_path, capsys):
    (tmp_path / "loss.discount=0,loss.name=sampled_reverse_kl,seed=1" / "samples").mkdir(parents=True)
    distill = {key: value for key, value in distill.items() if key != "loss.name"}
    grids = ["--grid=loss.name=sampled_reverse_kl,forward_kl", "--grid=loss.discount=0.5,0", "--grid=seed=0,1"]
    assert opd("sweep", "--config", "distill", "--workdir", tmp_path, *tiny.flags(distill), *grids) == 2
    table, messages = capsys.readouterr()
    assert messages.count("means nothing") == 2
    assert "These cells failed" in messages
    assert len(list(tmp_path.glob("*/checkpoints/2"))) == 5
    finals = [Run(path).metrics()[-1]["reverse_kl"] for path in tmp_path.glob("*forward_kl*")]
    assert f"{np.mean(finals):.4g} ± {np.std(finals, ddof=1):.2g}" in table


def test_a_sweep_checks_every_cell_first(distill, tmp_path):
    with pytest.raises(opd_jax.UserError, match=r"loss\.discount='1\.5'"):
        opd_jax.sweep("distill", tmp_path, {"loss.discount": [0, 1.5]}, tiny.SMALL | distill)
    assert not list(tmp_path.iterdir())


def test_cells_side_by_side_get_their_own_gpus(distill, tmp_path, monkeypatch):
    launch = mock.Mock(return_value=mock.Mock(returncode=0))
    monkeypatch.setattr(sweep.subprocess, "run", launch)
    opd_jax.sweep("distill", tmp_path, {"seed": [0, 1]}, distill, gpus=["0,1", "2,3"])
    assert {call.kwargs["env"]["CUDA_VISIBLE_DEVICES"] for call in launch.call_args_list} == {"0,1", "2,3"}
    assert {call.args[0][-1] for call in launch.call_args_list} == {"--config.seed=0", "--config.seed=1"}


def test_metrics_go_to_tensorboard_and_wandb(distill, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock(__spec__=True))
    run = tiny.train("distill", tmp_path, distill | {"logging.wandb_project": "mine"})
    logged = [(call.kwargs["step"], call.args[0]["loss"]) for call in wandb.init.return_value.log.call_args_list]
    assert logged == [(line["step"], line["loss"]) for line in run.metrics()]
    (events,) = (tmp_path / "tensorboard").iterdir()
    assert np.float32(run.metrics()[-1]["loss"]).tobytes() in events.read_bytes()
