"""Random cuts sample fewer tokens, and change no expectation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from opd_jax.errors import UserError
from opd_jax.training.random_cut import draw_limits, token_weights
from tests.helpers import tiny
from tests.objectives.test_objectives import Enumerated, losses, objective
from tests.training.test_seams import IDEAS, divergences


@pytest.mark.parametrize("name", ["reverse_kl", "sampled_reverse_kl"])
def test_the_expected_summed_gradient_stays(name):
    world = Enumerated()
    sampler = world.logprobs(world.logits)
    limits, counts = np.unique(draw_limits(0, 1, 30_000, 3), return_counts=True)
    assert limits.tolist() == [1, 2, 3]
    assert counts == pytest.approx(10_000, rel=0.03)

    def expected(logits):
        each = losses(logits[world.states], world.teacher[world.states], objective(name), world.targets, sampler)
        cut = [(each * world.mask)[:, :limit] @ token_weights(limit, 3) for limit in limits]
        return jnp.exp(sampler.sum(1)) @ sum(cut) / 3

    np.testing.assert_allclose(jax.grad(expected)(world.logits), world.expected_gradient(objective(name)), atol=1e-6)


@pytest.mark.parametrize("most", [1, 12, 1000, 16_384])
def test_a_tokens_weight_is_one_over_the_chance_that_it_is_reached(most):
    limits = draw_limits(3, 2, 400_000, most)
    reached = len(limits) - np.bincount(limits).cumsum()[:-1]
    np.testing.assert_allclose(token_weights(most, most), len(limits) / reached, rtol=0.06)
    assert most < 512 or set((limits[limits < most] % 64).tolist()) == {0}
    assert most == 1 or not np.array_equal(limits, draw_limits(3, 3, 400_000, most))


@pytest.mark.slow
def test_the_loss_and_metrics_are_weighted_and_the_divisor_is_the_last_steps(distill, eager, teacher):
    settings = distill | {"student.model": eager, "loss.name": "reverse_kl", "optimizer.learning_rate": 0}
    cut, whole = tiny.Stepper("distill", settings | {"sampling.random_cut": True}), tiny.Stepper("distill", settings)
    ours, theirs, mean_length = tiny.weights_of(eager), tiny.weights_of(teacher), 8
    for step in (1, 2):
        (metrics, examples), (_, uncut) = cut(step), whole(step)
        episodes = [example.episode for example in examples]
        for episode, other in zip(episodes, uncut, strict=True):
            assert episode.completion.tolist() == other.episode.completion[: len(episode.completion)].tolist()
        weights = [8 / (8 - np.arange(len(episode.completion))) for episode in episodes]
        total = sum(each @ divergences(ours, theirs, episode) for each, episode in zip(weights, episodes, strict=True))
        assert metrics["loss"] == pytest.approx(total / (16 * mean_length), rel=1e-4)
        mean_length = sum(map(sum, weights)) / 16
        assert metrics["completion_length"] == pytest.approx(mean_length)
        assert metrics["reverse_kl"] == pytest.approx(total / (16 * mean_length), rel=1e-4)
        stops = [each[-1] * episode.finished for each, episode in zip(weights, episodes, strict=True)]
        assert metrics["stop_rate"] == pytest.approx(np.mean(stops))
        assert metrics["sampled_tokens"] == metrics["tokens"] < sum(len(each.episode.completion) for each in uncut)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward.name": "math"}, "would bias a task reward"),
        ({"loss.discount": 0.5}, "would bias loss.discount"),
        ({"loss.normalise": "sequence"}, "would bias loss.normalise"),
        ({"loss.name": f"{IDEAS}:above_its_mean"}, "length or mean"),
        ({"environment.name": "tests.helpers.environments:Lookup"}, "means nothing with an environment"),
    ],
)
def test_what_it_would_bias_is_refused(distill, settings, message):
    with pytest.raises(UserError, match=message):
        tiny.Stepper("distill", distill | {"sampling.random_cut": True} | settings)
