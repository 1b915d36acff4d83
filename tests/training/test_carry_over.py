"""Rollouts that go on across steps: the same draws, a bounded lag, nothing dropped, and all in the checkpoint."""

import random
from collections import Counter
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import opd_jax
from opd_jax.checkpoints.run import Run
from opd_jax.errors import UserError
from opd_jax.training.carry_over import Group, choose
from tests.helpers import plain, tiny
from tests.runs.test_processes import launch, statuses, training  # noqa: F401
from tests.teachers.test_served import serve  # noqa: F401
from tests.training.test_seams import IDEAS


@pytest.fixture(scope="module")
def uneven(distill, eager):
    return distill | {
        "student.model": eager,
        "sampling.max_new_tokens": 70,
        "sampling.slots": 20,
        "sampling.carry_over": 2,
    }


def drawn(example):
    return example.row, example.sample, tuple(example.episode.completion.tolist())


@pytest.mark.slow
def test_at_a_rate_of_0_every_rollout_has_the_tokens_that_it_would_have_had(uneven):
    settings = uneven | {"optimizer.learning_rate": 0, "sampling.random_cut": True}
    carrying, without = (
        tiny.Stepper("distill", settings),
        tiny.Stepper("distill", settings | {"sampling.carry_over": 0}),
    )
    results = [carrying(step) for step in range(1, 7)]
    batches = [without(step)[1] for step in range(1, 9)]
    trained = Counter(drawn(example) for _, examples in results for example in examples)
    assert trained.total() == 6 * 16
    # No group starts later than its own batch's step, so none is trained over two steps after that.
    assert Counter(drawn(each) for batch in batches[:4] for each in batch) <= trained
    assert trained <= Counter(drawn(each) for batch in batches for each in batch)
    assert 0 < max(metrics["lag"] for metrics, _ in results) <= 2
    assert max(metrics["sampler_gap"] for metrics, _ in results) < 1e-5
    in_flight = sum(len(each.tokens) for each in carrying.state.sampling.in_flight.values())
    assert sum(metrics["sampled_tokens"] - metrics["tokens"] for metrics, _ in results) == in_flight > 0


@pytest.mark.parametrize("seed", range(20))
def test_every_step_finds_its_groups_and_none_is_late(seed):
    draw = random.Random(seed)
    lag, sizes = draw.randint(1, 4), [draw.randint(0, 3) for _ in range(40)]
    groups, read = [], 0
    for step in range(30):
        groups += [Group([], [SimpleNamespace(ended=False)], lag) for _ in range(sum(sizes[read : step + lag + 1]))]
        read, finished = step + lag + 1, [group for group in groups if group.ended]
        going = draw.sample([group for group in groups if not group.ended], len(groups) - len(finished))
        while (chosen := choose(groups, finished, sizes[step + 1 : read])) is None:
            finished.append(going.pop())
            finished[-1].rollouts[0].ended = True
        assert len(chosen) == sizes[step]
        assert all(group.ended for group in chosen)
        groups = [group for group in groups if group not in chosen]
        for group in groups:
            group.steps_left -= 1
            assert group.steps_left >= 0


@pytest.mark.slow
def test_a_token_keeps_the_log_probability_that_drew_it_and_the_advantage_is_the_current_students(uneven, teacher):
    stepper, students = tiny.Stepper("distill", uneven | {"sampling.carry_over": 1}), []
    for step in (1, 2):
        students.append(jax.tree.map(np.array, stepper.state.student.weights))
        metrics, examples = stepper(step)
    losses, lags = [], []
    for episode in (example.episode for example in examples):
        at = (
            np.arange(len(episode.completion)),
            np.select([episode.completion == 257, episode.completion > 255], [256, 257], episode.completion),
        )
        old, new, theirs = (
            np.asarray(plain.merged(plain.logprobs(weights, episode.prompt, episode.completion))[at])
            for weights in (*students, tiny.weights_of(teacher))
        )
        is_old = np.abs(episode.sampler_logprobs - old) < np.abs(episode.sampler_logprobs - new)
        assert is_old.tolist() == sorted(is_old, reverse=True)
        np.testing.assert_allclose(episode.sampler_logprobs, np.where(is_old, old, new), atol=1e-4)
        losses.extend(np.exp(new - episode.sampler_logprobs) * (new - theirs))
        lags.extend(is_old)
    assert metrics["loss"] == pytest.approx(np.mean(losses), rel=1e-3)
    assert 0 < metrics["lag"] == pytest.approx(np.mean(lags))


def test_an_environment_is_refused(uneven):
    with pytest.raises(UserError, match="carry_over=2 means nothing with an environment"):
        tiny.Stepper("distill", uneven | {"environment.name": "tests.helpers.environments:Lookup"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        {"sampling.random_cut": True, "batch.rollout_share": 0.6, "loss.name": "jsd"},
        {"reward.name": f"{IDEAS}:odd_length", "batch.hook": f"{IDEAS}:by_order", "optimizer.updates_per_batch": 2},
    ],
    ids=["cuts", "rewards"],
)
def test_a_run_resumes_bit_for_bit_whether_or_not_it_is_evaluated(uneven, prompts, tmp_path, more):
    settings = uneven | more | {"steps": 4}
    whole = tiny.train("distill", tmp_path / "whole", settings)
    tiny.train("distill", tmp_path / "resumed", settings | {"steps": 2})
    evaluated = {"eval.tasks": "kl", "eval.data.kl": prompts, "eval.every": 1, "eval.max_rows": 2}
    resumed = tiny.train("distill", tmp_path / "resumed", settings | evaluated)
    assert tiny.without_times(resumed.metrics()) == tiny.without_times(whole.metrics())
    assert whole.metrics()[2]["lag"] > 0
    jax.tree.map(np.testing.assert_array_equal, tiny.weights_of(resumed.path), tiny.weights_of(whole.path))


@pytest.mark.slow
def test_two_hosts_resume_a_mixture_with_a_served_teacher(uneven, prompts, serve, launch, tmp_path):  # noqa: F811
    settings = {key: value for key, value in uneven.items() if key != "data.path"} | {"teacher.url": serve().url}
    settings |= {"mixture.a.path": prompts, "mixture.b.path": prompts, "optimizer.learning_rate": 0}
    for steps in (2, 3):
        assert statuses(launch(*training(tmp_path, settings | {"steps": steps}), hosts=2)) == [0, 0]
    metrics = Run(tmp_path).metrics()
    assert 0 < metrics[2]["lag"] <= 2
    assert max(line["sampler_gap"] for line in metrics) < 1e-5
    assert all(line["tokens/a"] + line["tokens/b"] == line["tokens"] for line in metrics)


def test_the_plan_takes_lengths_from_an_option_or_a_run(distill, finished_run):
    config = opd_jax.load_config("distill", distill | {"sampling.max_new_tokens": 256, "data.max_prompt_tokens": 16})
    full, short = (opd_jax.plan(config, "h100:1", lengths=each) for each in ("", "64,0.1"))
    assert short.flops["update"] < full.flops["update"] / 4
    assert "median length 64 and sigma 0.1" in str(short)
    assert full.savings["sampling.random_cut=True"]["update"] < 0.6 * full.seconds["update"]
    fitted = opd_jax.plan(config, "h100:1", lengths=finished_run.path).lengths
    expected = np.mean([line["completion_length"] for line in finished_run.metrics()])
    assert fitted.sample(8).mean() == pytest.approx(expected, rel=0.01)
    with pytest.raises(UserError, match="--lengths takes"):
        opd_jax.plan(config, "h100:1", lengths="5k")
