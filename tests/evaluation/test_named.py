"""Several evaluations in one run, graders as tasks, and a sweep's best checkpoint."""

import shutil

import pytest

import opd_jax
from opd_jax.checkpoints.resolve import resolve
from opd_jax.checkpoints.run import Run
from opd_jax.checkpoints.scores import read_results
from opd_jax.config import Config
from opd_jax.files import write_json
from opd_jax.runs.checks import check_config
from tests.helpers import tiny
from tests.runs.test_watch import logged_scalars


def named(label, **settings):
    return {f"eval.named.{label}.{key}": value for key, value in settings.items()}


def test_an_evaluation_has_its_own_settings_over_the_shared_ones_also_once_saved():
    settings = {"eval.tasks": "gsm8k", "eval.samples": 16, "eval.every": 5}
    config = opd_jax.load_config(
        "distill", settings | named("z", task="aime24") | named("a", task="math500", samples=1)
    )
    for each in (config, Config.read(config.model_dump()), opd_jax.load_config(config)):
        found = [(name, one.task, one.samples, one.every) for name, one in each.eval.evaluations.items()]
        assert found == [("gsm8k", "gsm8k", 16, 5), ("a", "math500", 1, 5), ("z", "aime24", 16, 5)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (named("a", samples=2), "eval.named.a.task=TASK"),
        (named("a", task="qa"), "eval.named.a.data"),
        (named("a", task="aime"), "There is no task aime"),
        (named("a", task="aime24", smaples=2), "Did you mean eval.named.a.samples"),
        (named("a/b", task="aime24"), "only letters"),
        (named("aime24", task="aime24") | {"eval.tasks": "aime24"}, "another label"),
    ],
)
def test_mistakes_are_refused(settings, message):
    with pytest.raises(opd_jax.UserError, match=message):
        check_config(opd_jax.load_config("distill", settings))


@pytest.mark.slow
def test_one_task_runs_on_two_data_sets_and_may_be_added_on_resuming(distill, prompts, tmp_path):
    few = tiny.write_rows(tmp_path / "few.jsonl", [{"prompt": "1+1?", "answer": "2"}] * 3)
    settings = distill | {"eval.max_new_tokens": 8, "eval.samples": 2, "eval.every": 1}
    settings |= named("all", task="exact_match", data=prompts)
    tiny.train("distill", tmp_path / "run", settings | {"steps": 1})
    settings |= named("few", task="exact_match", data=few, samples=1, every=2)
    run = tiny.train("distill", tmp_path / "run", settings | {"steps": 3})
    found = {
        label.rpartition("-")[0]: {
            step: (each["problems"], each["samples"]) for step, each in read_results(run, label).items()
        }
        for label in run.record["evaluations"]
    }
    assert found == {"all": dict.fromkeys(range(4), (10, 2)), "few": dict.fromkeys([2, 3], (3, 1))}
    assert [step for step, _ in logged_scalars(run.path / "tensorboard", "eval/few/accuracy")] == [2, 3]


@pytest.mark.parametrize(
    ("task", "correct"),
    [pytest.param("math", [True, True, False], marks=pytest.mark.slow), ("exact_match", [False, True, False])],
)
def test_graders_are_tasks_on_the_users_data(tmp_path, task, correct):
    data = tiny.write_rows(tmp_path / "data.jsonl", [{"prompt": f"Q{n}", "answer": "12"} for n in range(3)])
    responses = tiny.write_rows(tmp_path / "r.jsonl", [{"response": text} for text in (r"So \boxed{24/2}", "12", "13")])
    result = opd_jax.evaluate_responses(responses, task, data)
    assert [row["correct"] for row in result["rows"]] == correct
    assert result["accuracy"] == sum(correct) / 3


@pytest.mark.parametrize(("key", "best"), [("accuracy", "b@2"), ("loss", "a@4")])
def test_a_sweeps_best_is_the_best_checkpoint_of_any_cell(finished_run, tmp_path, monkeypatch, key, best):
    monkeypatch.chdir(tmp_path)
    runs = {name: Run(shutil.copytree(finished_run.path, tmp_path / "sweep" / name)) for name in "abc"}
    with pytest.raises(opd_jax.UserError, match="none of its checkpoints has been evaluated"):
        resolve("sweep@best")
    for name, scores in {
        "a": {2: 0.5, 4: 0.1},
        "b": {0: 0.0, 2: 0.7, 3: 0.9, 4: 0.6},
    }.items():  # 0 and 3 were not saved
        for step, score in scores.items():
            write_json(runs[name].evaluation_file("qa-1111", step), {key: score})
    assert resolve("sweep@best").name == f"{tmp_path}/sweep/{best}"
    write_json(runs["c"].evaluation_file("qa-2222", 2), {key: 0.5})
    with pytest.raises(opd_jax.UserError, match="evaluated in different ways"):
        resolve("sweep@best")
