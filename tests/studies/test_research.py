"""Training from scratch, the three steps, the search for a rate, and the gradient's variance."""

import json
import math

import numpy as np
import pytest

import opd_jax
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import resolve_untrained
from opd_jax.cli import main
from opd_jax.evaluation.evaluate import TaskRunner
from opd_jax.parallel.mesh import make_mesh
from tests.helpers import tiny


@pytest.fixture
def weightless(tmp_path):
    folder = tiny.write_model(tmp_path / "weightless", initializer_range=0.05)
    (folder / "model.safetensors").unlink()
    return folder


def untrained(model, seed=0):
    weights = Loader(make_mesh(), "float32").student(resolve_untrained(str(model), seed), None, 0).weights
    return {name: np.asarray(weight) for name, weight in weights.items()}


def test_random_weights_follow_the_config_and_the_seed(weightless):
    first, again, other = untrained(weightless), untrained(weightless / "config.json"), untrained(weightless, 1)
    for name, weight in first.items():
        np.testing.assert_array_equal(weight, again[name])
        if "norm" in name:
            assert (weight == 1).all()
        else:
            assert weight.std() == pytest.approx(0.05, rel=0.1)
            assert abs(np.corrcoef(weight.ravel(), other[name].ravel())[0, 1]) < 0.15
    assert not np.allclose(*(first[f"block.0.mlp.{name}_proj.weight"] for name in ("up", "gate")))


def test_random_weights_replace_those_of_a_run(finished_run):
    assert untrained(finished_run.path)["embed_tokens.weight"].std() == pytest.approx(0.02, rel=0.1)


@pytest.mark.reference
def test_a_recurrent_model_starts_as_in_transformers(tmp_path):
    import transformers

    transformers.set_seed(0)
    wide = {"hidden_size": 256, "linear_value_head_dim": 128}  # so that each tensor's deviation is well measured
    folder = tiny.write_untrained(tmp_path / "untrained", tiny.QWEN3_5 | wide)
    config = transformers.AutoConfig.from_pretrained(folder)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    ours = untrained(folder)
    for name, theirs in tiny.weights_of(folder).items():
        if not theirs.std():
            np.testing.assert_array_equal(ours[name], theirs, name)
        elif theirs.size > 200:
            assert ours[name].std() == pytest.approx(theirs.std(), rel=0.1), name


def test_a_model_learns_from_scratch_and_resumes(weightless, tmp_path):
    data = tiny.write_rows(tmp_path / "data.jsonl", [{"prompt": "?", "completion": "hello"}])
    settings = {"student.model": weightless, "student.random_init": True, "data.path": data}
    settings |= {"optimizer.schedule": "constant"}
    tiny.train("sft", tmp_path / "run", settings)
    run = tiny.train("sft", tmp_path / "run", settings | {"steps": 30})
    assert run.metrics()[0]["loss"] == pytest.approx(math.log(tiny.TOKENS), abs=0.3)
    assert opd_jax.sample(run.path, ["?"], temperature=0, max_new_tokens=8)[0]["messages"][-1]["content"] == "hello"

    with pytest.raises(opd_jax.UserError, match=r"model\.safetensors is missing"):
        tiny.train("sft", tmp_path / "other", settings | {"student.random_init": False})
    with pytest.raises(opd_jax.UserError, match="would stay random"):
        tiny.train("sft", tmp_path / "other", settings | {"lora.rank": 2})


def test_the_three_steps_train_as_the_loop_does(distill, finished_run, tmp_path):
    steps = opd_jax.Steps(opd_jax.load_config("distill", tiny.SMALL | distill))
    for expected in finished_run.metrics()[:2]:
        rollouts = steps.sample()
        advantages = [
            theirs - ours.sampler_logprobs for ours, theirs in zip(rollouts, steps.score(rollouts), strict=True)
        ]
        with pytest.raises(opd_jax.UserError, match="for each of its tokens"):
            steps.update(rollouts, [each[1:] for each in advantages])
        with pytest.raises(opd_jax.UserError, match="not finite"):
            steps.update(rollouts, [each * np.nan for each in advantages])
        metrics = steps.update(rollouts, advantages)
        assert metrics == pytest.approx({name: expected[name] for name in metrics}, rel=1e-4)
    theirs = tiny.weights_of(f"{finished_run.path}@2")
    for name, weight in tiny.weights_of(steps.save(tmp_path / "saved")).items():
        np.testing.assert_allclose(weight, theirs[name], atol=1e-4)
    with pytest.raises(opd_jax.UserError, match="new or empty"):
        steps.save(tmp_path / "saved")
    for key, value in {"loss.discount": 0.5, "teacher.coefficient": 2, "eval.tasks": "kl"}.items():
        with pytest.raises(opd_jax.UserError, match=f"does not use {key}"):
            opd_jax.Steps(opd_jax.load_config("distill", tiny.SMALL | distill | {key: value}))


@pytest.mark.parametrize("best", [1e-5, 1e-4, 3e-4, 1e-3, 1e-2])
def test_the_search_ends_at_the_best_rate_with_both_neighbours_tried(best):
    scores = opd_jax.tune(lambda rate: -abs(math.log(rate / best)), 2.5e-4)
    assert next(iter(scores)) == best
    assert min(scores) < best < max(scores)


def test_the_search_is_bounded_and_passes_over_nan():
    assert len(opd_jax.tune(lambda rate: rate, 1e-6)) == 7
    assert list(opd_jax.tune(lambda rate: 0.0, 1e-3)) == [1e-3, 3e-4, 3e-3]
    assert next(iter(opd_jax.tune(lambda rate: math.nan if rate > 5e-4 else rate, 1e-3))) == 3e-4


def test_the_search_survives_a_rate_that_diverges(distill, tmp_path):
    def score(rate):
        settings = distill | {"steps": 7, "optimizer.learning_rate": 1e38 if rate > 5e-4 else rate}
        return tiny.train("distill", tmp_path / str(rate), settings).last_step * rate

    assert list(opd_jax.tune(score, 1e-3).items())[::2] == [(3e-4, 7 * 3e-4), (1e-3, -math.inf)]


def test_variance_and_signal_add_up_to_the_mean_squared_gradient(distill, tmp_path):
    settings = distill | {"steps": 5, "optimizer.learning_rate": 0}
    norms = np.array([line["grad_norm"] for line in tiny.train("distill", tmp_path, settings).metrics()])
    noise = opd_jax.gradient_variance(opd_jax.load_config("distill", tiny.SMALL | settings), 5)
    assert noise.variance + noise.signal == pytest.approx(np.mean(norms**2), rel=1e-4)
    assert noise.variance > noise.signal / 2


def test_a_fixed_batch_has_no_variance(student, tmp_path):
    data = tiny.write_rows(tmp_path / "data.jsonl", [{"prompt": "?", "completion": "hello"}])
    config = opd_jax.load_config("sft", tiny.SMALL | {"student.model": student, "data.path": data})
    noise = opd_jax.gradient_variance(config, 3)
    assert noise.variance == 0 < noise.signal


def test_a_kept_evaluation_is_redone_only_for_other_weights(prompts, tmp_path):
    model = tiny.write_model(tmp_path / "model")
    evaluator = TaskRunner("qa", prompts, "", {"max_new_tokens": 8, "dtype": "float32"})
    first = evaluator.kept(model, tmp_path / "kept", rows=True)
    (file,) = (tmp_path / "kept").glob("*/*.json")
    file.write_text(json.dumps(first | {"accuracy": 0.5}))
    assert evaluator.kept(model, tmp_path / "kept")["accuracy"] == 0.5
    tiny.edit_weights(model, lambda tensors: tensors["model.norm.weight"].fill(3))
    assert evaluator.kept(model, tmp_path / "kept", rows=True)["rows"] != first["rows"]


def test_a_config_takes_a_variant(teacher, tmp_path, monkeypatch, prompts):
    assert opd_jax.load_config("reasoning:qwen35").teacher.model == "Qwen/Qwen3.5-9B"
    with pytest.raises(opd_jax.UserError, match="give qwen35"):
        opd_jax.load_config("reasoning:qwen4")
    monkeypatch.chdir(tmp_path)
    settings = {"student.model": teacher, "chat.template": teacher, "data.path": prompts, "remat": False}
    assert main(["train", "--config", "off_policy:qwen35", *tiny.flags(settings)]) == 0
    assert (tmp_path / opd_jax.load_config("reasoning:qwen35").student.model / "checkpoints").is_dir()
