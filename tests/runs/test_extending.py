"""Losses, optimizers and rewards from the user's own file, the built-in optimizers, and a teacher that follows."""

import gzip
import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import opd_jax
from opd_jax.checkpoints import store
from opd_jax.evaluation.tasks import headline
from opd_jax.training.optimizer import OptimizerSpec
from tests.helpers import tiny

MINE = """
import jax
import jax.numpy as jnp
import optax


def by_returns(tokens):
    return -tokens.ratio * jax.lax.stop_gradient(tokens.teacher_returns)


def chosen(tokens):
    gap = tokens.student_logprobs - tokens.teacher_logprobs
    return (jnp.exp(tokens.student) * (tokens.student - tokens.teacher)).sum(-1), {"gap": gap}


def by_column(tokens):
    return jnp.take_along_axis(tokens.student - tokens.teacher, tokens.targets[:, None], -1)[:, 0]


def branching(tokens, power=1.0):
    difference = tokens.student_logprobs - tokens.teacher_logprobs
    return difference**2 if power > 1 else difference


def averaged(tokens):
    return by_returns(tokens).mean()


def whitened(tokens):
    a = jax.lax.stop_gradient(tokens.teacher_returns)
    return -tokens.ratio * (a - a.mean()) / a.std()


def hardest_fifth(tokens):
    losses = by_returns(tokens)
    return losses, {"kept": losses > jnp.quantile(losses, 0.8)}


def shadowing(tokens):
    return by_returns(tokens), {"reverse_kl": tokens.ratio}


def wants_reward(tokens):
    return -tokens.ratio * tokens.task_advantages


def injected(learning_rate):
    return optax.inject_hyperparams(optax.sgd)(0.5 * learning_rate)


def noisy(lr, momentum=0.5):
    return optax.chain(optax.add_noise(0.1, 0.5, 0), optax.sgd(lr, momentum))


def fixed_rate():
    return optax.sgd(0.1)


def parts(response, row, finished, length):
    return {"ended": finished, "brevity": -length / 8}
"""


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    file = tmp_path_factory.mktemp("code") / "mine.py"
    file.write_text(MINE)
    return file


@pytest.mark.parametrize("discount", [0, 0.5])
@pytest.mark.slow
def test_a_users_loss_gets_the_teachers_returns(distill, mine, discount):
    ours, theirs = (
        tiny.Stepper("distill", distill | {"loss.discount": discount} | loss)(1)[0]
        for loss in ({"loss.options.centre_future": False} if discount else {}, {"loss.name": f"{mine}:by_returns"})
    )
    assert (theirs["loss"], theirs["grad_norm"]) == pytest.approx((ours["loss"], ours["grad_norm"]), rel=1e-5)
    assert abs(ours["loss"]) > 0.1


def test_top_k_leaves_the_sampled_tokens_log_probabilities_whole(distill, mine):
    metrics, _ = tiny.Stepper("distill", distill | {"loss.name": f"{mine}:chosen", "loss.top_k": 4})(1)
    assert metrics["gap"] == pytest.approx(tiny.Stepper("distill", distill)(1)[0]["loss"], rel=1e-4)
    assert 0 < metrics["loss"] < metrics["reverse_kl"]


def test_a_loss_may_branch_on_an_option(distill, mine):
    metrics, _ = tiny.Stepper("distill", distill | {"loss.name": f"{mine}:branching", "loss.options.power": "0.5"})(1)
    assert metrics["loss"] == pytest.approx(tiny.Stepper("distill", distill)(1)[0]["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss.name": "{}:by_column", "loss.top_k": 4}, "there are no tokens.targets"),
        ({"loss.name": "{}:by_returns", "teacher.model": ""}, "needs a teacher"),
        ({"loss.name": "{}:by_returns", "batch.rollout_share": 0}, "needs the student's own samples"),
        ({"loss.name": "reverse_kl", "loss.discount": 0.5, "batch.rollout_share": 0.5}, "needs the student's own"),
        ({"loss.name": "{}:wants_reward"}, "reads tokens.task_advantages"),
        ({"loss.name": "{}:averaged"}, "one number for each token"),
        ({"loss.name": "{}:whitened"}, "mixes tokens"),
        ({"loss.name": "{}:hardest_fifth"}, "mixes tokens: the metric kept"),
        ({"loss.name": "{}:shadowing"}, "a name that is taken"),
        ({"loss.name": "{}:branching", "loss.options.powr": 2}, "Its options: power"),
        ({"loss.name": "{}:chosen", "loss.discount": 0.5}, "loss.discount=0.5 means nothing"),
        ({"optimizer.name": "{}:noisy", "optimizer.weight_decay": 0.1}, "weight_decay=0.1 means nothing"),
        ({"optimizer.name": "{}:fixed_rate"}, "should be the learning rate"),
        ({"optimizer.name": "adafactor", "optimizer.beta1": 0.5}, "beta1=0.5 means nothing"),
        ({"optimizer.name": "adam"}, "Choose adamw, muon, adafactor"),
        ({"teacher.ema": 0.9, "lora.rank": 4}, "with LoRA its weights too"),
    ],
)
def test_what_cannot_be_computed_or_means_nothing_is_refused(distill, mine, tmp_path, settings, message):
    settings = {key: str(value).format(mine) for key, value in settings.items()}
    with pytest.raises(opd_jax.UserError, match=message):
        tiny.train("distill", tmp_path / "run", distill | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_exact_loss_is_quieter_and_its_discount_costs_nothing_at_0(distill):
    configs = [
        opd_jax.load_config("distill", tiny.SMALL | distill | {"loss.name": name})
        for name in ("reverse_kl", "sampled_reverse_kl")
    ]
    exact, sampled = (opd_jax.gradient_variance(config, 4) for config in configs)
    assert exact.variance < sampled.variance / 2
    objective = tiny.Stepper("distill", distill | {"loss.name": "reverse_kl"}).step.objective
    assert objective.discount is None  # so the step has no second pass over the head
    assert not objective.needs.own_samples


@pytest.mark.parametrize("name", ["muon", "adafactor", "{}:noisy", "{}:injected", "optax:sgd"])
def test_every_optimizer_resumes_bit_for_bit(distill, mine, tmp_path, name):
    settings = distill | {"optimizer.name": name.format(mine), "optimizer.warmup_steps": 3, "steps": 3}
    tiny.train("distill", tmp_path / "whole", settings)
    for steps in (1, 3):
        tiny.train("distill", tmp_path / "resumed", settings | {"steps": steps})
    np.testing.assert_equal(tiny.weights_of(tmp_path / "resumed"), tiny.weights_of(tmp_path / "whole"))
    before, after = tiny.weights_of(distill["student.model"]), tiny.weights_of(tmp_path / "whole")
    assert all((before[name] != after[name]).any() for name in before)


def test_a_users_optimizer_follows_the_schedule(distill, mine):
    stepper = tiny.Stepper("distill", distill | {"optimizer.name": f"{mine}:injected", "optimizer.warmup_steps": 2})
    for number, rate in ((1, 0.0025), (2, 0.005)):
        before = jax.device_get(stepper.state.student.weights)
        before = {name: weight.copy() for name, weight in before.items()}
        norm = min(1, stepper(number)[0]["grad_norm"])
        assert optax.tree.norm(optax.tree.sub(stepper.state.student.weights, before)) == pytest.approx(
            rate * norm, rel=1e-3
        )


def test_muon_orthogonalises_each_layer_on_its_own_and_decays_only_matrices():
    random = np.random.default_rng(0)
    shapes = {
        "block.0.mlp.up_proj.weight": (2, 24, 8),
        "block.0.input_layernorm.weight": (2, 8),
        "embed_tokens.weight": (20, 8),
    }
    weights, gradients = (
        {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()} for _ in "ab"
    )
    gradients["block.0.mlp.up_proj.weight"][1] *= 100

    def updates(decay):
        muon = OptimizerSpec.of("muon", {"weight_decay": decay}, {}, clip_norm=0)(0.5)
        return muon.update(gradients, muon.init(weights), weights)[0]

    plain, decayed = updates(0.0), updates(0.1)
    for update, gradient in zip(
        plain["block.0.mlp.up_proj.weight"], gradients["block.0.mlp.up_proj.weight"], strict=True
    ):
        left, _, right = np.linalg.svd(gradient, full_matrices=False)
        assert np.corrcoef(update.ravel(), -(left @ right).ravel())[0, 1] > 0.97
        assert np.sqrt(np.mean(update**2)) == pytest.approx(0.5 * 0.2, rel=0.3)
    assert (np.sign(plain["embed_tokens.weight"]) == -np.sign(gradients["embed_tokens.weight"])).all()
    for name in shapes:
        np.testing.assert_allclose(decayed[name] - plain[name], -0.05 * weights[name] * ("norm" not in name), atol=1e-6)


def test_a_reward_may_ask_about_the_rollout_and_return_parts(distill, mine, prompts, tmp_path):
    name = f"{mine}:parts"
    settings = {"reward.name": name, "eval.tasks": name, f"eval.data.{name}": prompts, "eval.max_new_tokens": 8}
    run = tiny.train("distill", tmp_path / "run", distill | settings)
    for line in run.metrics():
        assert line["reward/ended"] == line["stop_rate"]
        assert line["reward/brevity"] == pytest.approx(-line["completion_length"] / 8)
        assert line["reward"] == pytest.approx(line["reward/ended"] + line["reward/brevity"])
    result = json.loads(run.evaluation_files()[-1].read_text())
    assert result["score"] == pytest.approx(1 - result["truncated_share"] - result["mean_length"] / 8)
    assert "accuracy" not in result and "accuracy" not in headline(result)
    page = opd_jax.report(run.path, tmp_path / "report.html").read_text()
    assert "Reward: brevity" in page and "accuracy" not in page


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "dtype"), [(0, "bfloat16"), (4, "float32")])
def test_the_teacher_follows_the_student_and_resumes(teacher, prompts, tmp_path, rank, dtype):
    settings = {"student.model": teacher, "data.path": prompts, "teacher.system_prompt": "S", "teacher.ema": 0.99}
    settings |= {"lora.rank": rank, "dtype": dtype, "steps": 3}
    stepper = tiny.Stepper("distill", settings)
    expected = {name: np.array(weight, float) for name, weight in stepper.state.student.trainable.items()}
    for number in (1, 2, 3):
        stepper(number)
        expected = {
            name: 0.99 * expected[name] + 0.01 * np.array(weight)
            for name, weight in stepper.state.student.trainable.items()
        }
    for steps in (1, 3):
        tiny.train("distill", tmp_path, settings | {"steps": steps})
    ema_teacher = stepper.state.ema_teacher.trainable
    for name, saved in store.restore(
        tmp_path, 3, "teacher", store.released(jax.tree.map(lambda x: x + 0, ema_teacher))
    ).items():
        np.testing.assert_array_equal(saved, ema_teacher[name])
        np.testing.assert_allclose(saved, expected[name], atol=1e-6)
    assert stepper.step.teachers_at(stepper.state)[0].model is stepper.state.ema_teacher


def test_each_update_has_its_share_of_rollouts_and_the_true_share_is_logged(distill):
    settings = {"loss.name": "jsd", "batch.rollout_share": 0.5, "optimizer.updates_per_batch": 2}
    metrics, examples = tiny.Stepper("distill", distill | settings)(1)
    for update in (0, 1):
        assert sorted(example.sampled for example in examples if example.update == update) == [False, *[True] * 4]
    assert metrics["rollout_share"] == 0.8


def test_a_profile_labels_the_three_phases(distill, tmp_path):
    tiny.train("distill", tmp_path, distill | {"logging.profile": 2})
    assert [folder.name for folder in (tmp_path / "profile").iterdir()] == ["2"]
    (trace,) = Path(tmp_path, "profile").rglob("*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert {event.get("name") for event in events} >= {"sample", "score", "update"}
