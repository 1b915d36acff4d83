"""Runs as a whole: what they write, resuming, and bad input."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest

import opd_jax
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.lock import locked
from opd_jax.checkpoints.run import Run
from opd_jax.cli import main
from opd_jax.runs.saved_state import restore_state
from opd_jax.runs.setup import set_up
from tests.helpers import tiny


def assert_same_weights(first, second):
    np.testing.assert_equal(tiny.weights_of(first), tiny.weights_of(second))


def test_a_run_directory(finished_run):
    metrics = finished_run.metrics()
    assert [line["step"] for line in metrics] == [1, 2, 3, 4]
    assert metrics[0].keys() >= {
        *("loss", "reverse_kl", "sampler_gap", "completion_length", "stop_rate", "grad_norm", "step_seconds"),
        *("student_entropy", "teacher_entropy", "top_k_overlap", "truncated_share"),
    }
    assert metrics[3]["total_flops_score"] == sum(line["flops_score"] for line in metrics)
    assert json.loads(finished_run.config_file.read_text())["versions"]["jax"] == jax.__version__
    assert {path.name for path in (finished_run.path / "checkpoints").iterdir()} == {"2", "4"}
    assert tiny.read_lines(finished_run.path / "samples" / "1.jsonl")[0]["prompt"].endswith("<|im_start|>a")


def test_four_steps_equal_two_a_restart_and_two(finished_run, distill, tmp_path):
    tiny.train("distill", tmp_path, distill)
    run = tiny.train("distill", tmp_path, distill | {"steps": 4})  # across the end of the first epoch
    assert tiny.without_times(run.metrics()) == tiny.without_times(finished_run.metrics())
    assert_same_weights(tmp_path, finished_run.path)


def test_after_a_crash_each_step_is_logged_once(finished_run, distill, tmp_path):
    run = Run(shutil.copytree(finished_run.path, tmp_path / "run"))
    (run.path / "checkpoints" / "4").rename(run.path / "checkpoints" / "4.orbax-checkpoint-tmp")
    run.metrics_file.write_text(run.metrics_file.read_text()[:-30])
    tiny.train("distill", run.path, distill | {"steps": 4})
    assert tiny.without_times(run.metrics()) == tiny.without_times(finished_run.metrics())
    assert_same_weights(run.path, finished_run.path)


@pytest.mark.slow
def test_evaluating_during_training_changes_nothing(finished_run, distill, prompts, tmp_path):
    tasks = {"eval.tasks": "kl,qa", "eval.data.kl": prompts, "eval.data.qa": prompts, "eval.max_new_tokens": 8}
    run = tiny.train("distill", tmp_path, distill | tasks | {"steps": 4, "eval.every": 3})
    assert_same_weights(tmp_path, finished_run.path)
    (folder,) = run.path.glob("evaluations/kl-*")
    results = {path.stem: json.loads(path.read_text()) for path in folder.iterdir()}
    assert results.keys() == {"0", "3", "4"}
    again = opd_jax.evaluate(tmp_path, "kl", prompts, distill["teacher.model"], max_new_tokens=8, dtype="float32")
    assert again["reverse_kl"] == pytest.approx(results["4"]["reverse_kl"])


@pytest.mark.parametrize(("dtype", "gap"), [("float32", 1e-5), ("bfloat16", 0.02)])
def test_a_teacher_equal_to_the_student_gives_zero_kl(teacher, distill, tmp_path, dtype, gap):
    settings = {"student.model": teacher, "sampling.temperature": 0.6, "dtype": dtype, "steps": 1}
    (line,) = tiny.train("distill", tmp_path, distill | settings).metrics()
    assert abs(line["reverse_kl"]) < 1e-6
    assert line["sampler_gap"] < gap


def test_a_generation_config_does_not_decide_sampling(tmp_path):
    folder = tiny.write_model(tmp_path / "m")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "do_sample": False}))
    rows = opd_jax.sample(folder, ["hi"], samples=8, max_new_tokens=8)
    assert len({row["messages"][-1]["content"] for row in rows}) == 8


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_nothing_compiles_after_the_first_step_or_a_restore(distill, tmp_path, rank, caplog):
    settings = distill | {"lora.rank": rank}
    tiny.train("distill", tmp_path, settings | {"steps": 1})
    trainer = tiny.Stepper("distill", settings | {"steps": 5})
    trainer.state = restore_state(trainer.state, tmp_path, 1)
    with jax.log_compiles():
        gaps = [trainer(step)[0]["sampler_gap"] for step in range(2, 6)]
    assert "Compiling" not in caplog.text
    assert max(gaps) < 1e-5  # the sampler has seen every update


def test_several_updates_per_batch(distill, tmp_path):
    settings = {"optimizer.updates_per_batch": 2, "loss.clip": 0.2, "steps": 1}
    trainer = tiny.Stepper("distill", distill | settings)
    trainer(1)
    gaps = [each["sampler_gap"].max() for each in trainer.statistics]
    assert optax.tree.get(trainer.state.optimizer, "count") == 2
    assert max(gaps[:8]) < 1e-4 < min(gaps[8:])


def test_a_broken_teacher_never_reaches_a_checkpoint(distill, student, tmp_path):
    broken = tiny.edit_weights(
        tiny.write_model(tmp_path / "nan"), lambda tensors: tensors["model.norm.weight"].fill(3e38)
    )
    with pytest.raises(opd_jax.UserError, match="5 steps in a row were not finite"):
        tiny.train("distill", tmp_path / "run", distill | {"teacher.model": broken, "steps": 9, "checkpoint.every": 2})
    assert Run(tmp_path / "run").metrics()[0]["loss"] is None
    assert_same_weights(f"{tmp_path}/run@4", student)


def test_old_checkpoints_are_thinned_to_weights_or_removed(distill, tmp_path):
    retention = {"checkpoint.minutes": 1e-9, "checkpoint.keep": 1, "checkpoint.keep_weights_every": 2}
    tiny.train("distill", tmp_path, distill | retention | {"steps": 5})
    kept = {path.name: (path / "optimizer").exists() for path in (tmp_path / "checkpoints").iterdir()}
    assert kept == {"2": False, "4": False, "5": True}
    assert tiny.weights_of(f"{tmp_path}@2").keys() == tiny.weights_of(tmp_path).keys()


def test_a_live_run_and_a_foreign_folder_are_refused(distill, tmp_path):
    with locked(tmp_path), pytest.raises(opd_jax.UserError, match="Another process"):
        tiny.train("distill", tmp_path, distill)
    with pytest.raises(opd_jax.UserError, match="other files than a run's"):
        tiny.train("distill", distill["student.model"], distill)


@pytest.fixture(scope="module")
def bad(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    (folder / "empty.jsonl").touch()
    (folder / "broken.jsonl").write_text('{"prompt": "a"}\n{"prompt"\n')
    (folder / "other.jsonl").write_text('{"prompt": "a"}\n')
    tiny.write_model(folder / "swapped", tokenizer={"swap": "ab"})
    tiny.write_model(folder / "another", seed=5)
    return folder


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.path": "{}/missing.jsonl"}, "There is no file"),
        ({"data.path": "{}/empty.jsonl"}, "has no rows"),
        ({"data.path": "{}/broken.jsonl"}, "line 2 is not valid JSON"),
        ({"data.column": "query"}, "Its columns are: prompt, answer"),
        ({"loss.discont": 0.5}, "There is no setting loss.discont. Did you mean loss.discount?"),
        ({"optimiser.learning_rate": 1}, "Did you mean optimizer.learning_rate?"),
        ({"mixture.a.shares": 1}, "Did you mean mixture.a.share?"),
        ({"loss": "jsd"}, "loss is a group of settings"),
        ({"loss.discount": 1.5}, "loss.discount='1.5': input should be less than or equal to 1"),
        ({"optimizer.learning_rate": "nan"}, "finite number"),
        ({"loss.name": "kl"}, "There is no loss kl"),
        ({"chat.template": "{}/swapped"}, "The tokenizers differ"),
        ({"teacher.model": "{}/absent"}, "there is no such folder"),
        ({"teacher.model": ""}, "needs a teacher"),
        ({"mesh.tensor": 2}, "needs 2 devices"),
        ({"sampling.max_new_tokens": 600}, "context of 512"),
        (
            {"loss.name": "forward_kl", "loss.discount": 0.5},
            "loss.discount=0.5 means nothing with loss.name=forward_kl",
        ),
        ({"loss.top_k": 5}, "loss.top_k=5 means nothing"),
        ({"loss.name": "reverse_kl", "loss.beta": 0.1}, "loss.beta=0.1 means nothing"),
        ({"loss.name": "cross_entropy"}, "means nothing with loss.name=cross_entropy"),
        ({"lora.alpha": 8}, "means nothing without lora.rank"),
        ({"sampling.top_p": 0.5}, "biased by sampling.top_p"),
        ({"sampling.temperature": 0}, "must be above 0"),
        ({"batch.rollout_share": 0.5}, "needs the student's own samples"),
        ({"reward.name": "math", "batch.samples_per_prompt": 1}, "at least 2"),
        ({"reward.name": "math", "data.path": "{}/other.jsonl"}, "answer_column"),
        ({"reward.name": "nowhere:reward"}, "Cannot load nowhere:reward"),
        ({"eval.tasks": "qa"}, "eval.data.qa"),
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"data.path": "{}/other.jsonl"}, "the content of source 1 (data) has changed"),
        ({"student.model": "{}/another"}, "the content of student.model has changed"),
    ],
)
def test_bad_input_gets_one_message_before_any_weights_load(
    finished_run, distill, bad, settings, message, capsys, monkeypatch
):
    monkeypatch.setattr(Loader, "_empty", lambda *_: pytest.fail("weights were loaded"))
    before = tiny.snapshot(finished_run.path)
    settings = distill | {"steps": 6} | {key: str(value).format(bad) for key, value in settings.items()}
    assert main(["train", "--config", "distill", "--workdir", str(finished_run.path), *tiny.flags(settings)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert tiny.snapshot(finished_run.path) == before


def test_changed_answers_are_another_experiment(distill, prompts, tmp_path):
    settings = distill | {"reward.name": "contains", "data.path": shutil.copy(prompts, tmp_path / "d.jsonl")}
    experiment = set_up(opd_jax.load_config("distill", tiny.SMALL | settings))
    assert (
        experiment.inputs
        == set_up(opd_jax.load_config("distill", tiny.SMALL | settings | {"data.path": prompts})).inputs
    )
    (tmp_path / "d.jsonl").write_text(prompts.read_text().replace('"answer": "0"', '"answer": "1"'))
    assert experiment.inputs != set_up(opd_jax.load_config("distill", tiny.SMALL | settings)).inputs


@pytest.mark.slow
def test_sft_may_have_a_teacher_for_the_kl_task_alone(distill, prompts, tmp_path):
    settings = {"loss.name": "cross_entropy", "eval.tasks": "kl", "eval.data.kl": prompts, "eval.max_new_tokens": 8}
    run = tiny.train("sft", tmp_path, distill | settings)
    assert run.metrics()[-1]["total_flops_score"] == 0
    assert len(list(tmp_path.glob("evaluations/kl-*/*.json"))) == 2
