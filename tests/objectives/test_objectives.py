import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr, softmax

from opd_jax.objectives.advantages import Horizons, along_sequence, discounted_returns, group_centred
from opd_jax.objectives.divergences import top_k, top_k_overlap
from opd_jax.objectives.inputs import LossInputs
from opd_jax.objectives.objective import Objective
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.devices import assuming


def objective(name="sampled_reverse_kl", **options):
    settings = {key: options.pop(key) for key in ("top_k", "discount", "teacher_coefficient") if key in options}
    options = {key: value for key, value in options.items() if key != "beta" or name == "jsd"}
    return functools.partial(Objective.of, name, options, **settings)


def losses(logits, teacher, make, targets=None, sampler=0.0, task=None, sum_up=None, facts=()):
    """`sum_up` stands for the step's pass over whole sequences."""
    chosen, targets = make(rewarded=task is not None), jnp.zeros(logits.shape[:-1], int) if targets is None else targets
    given = LossInputs(
        jax.nn.log_softmax(logits), targets, jax.nn.log_softmax(teacher), sampler, task, facts=dict(facts)
    )
    values = chosen.values_to_sum(given)
    sums = {number: sum_up(span, values[number]) for each in chosen.needs.passes for number, span in each}
    return chosen(given._replace(sums=sums))[0]


def float64_divergence(name, logits, teacher_logits, beta, k):
    student, teacher = softmax(logits), softmax(teacher_logits)
    if k:
        order = np.argsort(-teacher)
        student, teacher = (np.append(p[order[:k]], p[order[k:]].sum()) for p in (student, teacher))
    mixture = beta * teacher + (1 - beta) * student
    return {
        "reverse_kl": rel_entr(student, teacher),
        "forward_kl": rel_entr(teacher, student),
        "jsd": beta * rel_entr(teacher, mixture) + (1 - beta) * rel_entr(student, mixture),
    }[name].sum()


@pytest.mark.parametrize("name", ["reverse_kl", "forward_kl", "jsd"])
@pytest.mark.parametrize("k", [0, 1, 4, 12, 50])
def test_divergences_and_gradients_match_float64(name, k):
    chosen = objective(name, top_k=k, beta=0.3)
    ours = jax.jit(jax.value_and_grad(lambda logits, teacher: losses(logits, teacher, chosen)))
    for seed, spread in enumerate([0.1, 1, 3, 10]):
        logits, teacher = np.random.default_rng(seed).normal(0, spread, (2, 12))
        value, gradient = ours(logits, teacher)
        sides = [
            [float64_divergence(name, logits + sign * step, teacher, 0.3, k) for step in 1e-6 * np.eye(12)]
            for sign in (1, -1)
        ]
        assert value == pytest.approx(float64_divergence(name, logits, teacher, 0.3, k), rel=1e-5, abs=1e-6)
        np.testing.assert_allclose(gradient, np.subtract(*sides) / 2e-6, rtol=1e-4, atol=1e-5)


def test_top_k_keeps_the_tail_so_it_is_never_negative():
    student, teacher = np.log([0.9, 0.05, 0.05]), np.log([0.5, 0.25, 0.25])
    value = losses(student, teacher, objective("reverse_kl", top_k=1))
    assert value == pytest.approx(0.9 * np.log(0.9 / 0.5) + 0.1 * np.log(0.1 / 0.5), rel=1e-5)
    nearly_certain = jnp.array([40.0, 0, 0])  # 1 - p rounds to zero
    assert losses(jnp.zeros(3), nearly_certain, objective("reverse_kl", top_k=1)) == pytest.approx(25.568, abs=1e-3)


@pytest.mark.parametrize("baseline", [False, True])
def test_at_discount_0_the_expected_gradient_is_that_of_the_exact_kl(baseline):
    logits, teacher = np.random.default_rng(0).normal(size=(2, 5))
    sampler = log_softmax(logits)

    def expected(logits):
        each = losses(
            jnp.tile(logits, (5, 1)),
            jnp.tile(teacher, (5, 1)),
            objective(baseline=baseline),
            jnp.arange(5),
            sampler,
        )
        return np.exp(sampler) @ each

    exact = jax.grad(lambda x: jax.nn.softmax(x) @ (jax.nn.log_softmax(x) - log_softmax(teacher)))(logits)
    np.testing.assert_allclose(jax.grad(expected)(logits), exact, atol=1e-6)


class Enumerated:
    """Every sequence of up to three tokens from {0, 1, stop}, under models with a table of logits per prefix."""

    def __init__(self):
        sequences = sorted({s[: s.index(2) + 1] if 2 in s else s for s in itertools.product(range(3), repeat=3)})
        prefixes = sorted({s[:n] for s in sequences for n in range(len(s))})
        self.logits, self.teacher = np.random.default_rng(0).normal(size=(2, len(prefixes), 3))
        self.mask = np.array([[n < len(s) for n in range(3)] for s in sequences])
        self.targets = np.array([s + (0,) * (3 - len(s)) for s in sequences])
        self.states = np.array([[prefixes.index(s[: min(n, len(s) - 1)]) for n in range(3)] for s in sequences])

    def logprobs(self, logits):
        return jax.nn.log_softmax(logits)[self.states, self.targets] * self.mask

    def expected_gradient(self, make):
        sampler = self.logprobs(self.logits)

        def sum_up(span, values):
            return along_sequence(span, values, self.mask, np.zeros_like(self.targets), make().discount)

        # Each sequence is in a batch with the same three others.
        horizons = [Horizons([length, 1, 3, 3], make().discount or 0).of(length) for length in self.mask.sum(1)]
        facts = {
            "position": np.arange(3) * self.mask,
            "horizon": np.array([np.pad(h, (0, 3 - len(h))) for h in horizons]),
        }

        def expected(logits):
            each = losses(
                logits[self.states], self.teacher[self.states], make, self.targets, sampler, None, sum_up, facts
            )
            return jnp.exp(sampler.sum(1)) @ (each * self.mask).sum(1)

        return jax.jit(jax.grad(expected))(self.logits)


@pytest.mark.parametrize("baseline", [False, True])
def test_at_discount_1_the_expected_gradient_is_that_of_the_sequence_kl(baseline):
    world = Enumerated()

    def sequence_kl(logits):
        ours, theirs = world.logprobs(logits).sum(1), world.logprobs(world.teacher).sum(1)
        return jnp.exp(ours) @ (ours - theirs)

    exact = jax.jit(jax.grad(sequence_kl))(world.logits)
    assert np.exp(world.logprobs(world.logits).sum(1)).sum() == pytest.approx(1)
    np.testing.assert_allclose(world.expected_gradient(objective(discount=1.0, baseline=baseline)), exact, atol=1e-6)
    assert np.abs(world.expected_gradient(objective(discount=0.0, baseline=baseline)) - exact).max() > 0.01


@pytest.mark.parametrize("discount", [0.0, 0.5, 1.0])
def test_the_exact_loss_has_the_sampled_ones_expected_gradient(discount):
    world = Enumerated()
    exact, sampled = (
        world.expected_gradient(objective(name, discount=discount)) for name in ("reverse_kl", "sampled_reverse_kl")
    )
    np.testing.assert_allclose(exact, sampled, atol=1e-6)
    assert np.abs(exact - world.expected_gradient(objective("reverse_kl", discount=0.75))).max() > 0.005


def test_the_baseline_changes_no_expectation_in_between():
    gradients = [Enumerated().expected_gradient(objective(discount=0.5, baseline=on)) for on in (False, True)]
    np.testing.assert_allclose(*gradients, atol=1e-6)


@pytest.mark.parametrize("name", ["reverse_kl", "sampled_reverse_kl"])
@pytest.mark.parametrize("discount", [0.5, 1.0])
def test_the_futures_baseline_changes_no_expectation(name, discount):
    gradients = [
        Enumerated().expected_gradient(objective(name, discount=discount, centre_future=on)) for on in (False, True)
    ]
    np.testing.assert_allclose(*gradients, atol=1e-6)


@pytest.mark.parametrize("discount", [0.5, 1.0])
def test_a_horizon_is_the_mean_over_the_other_rollouts_that_got_as_far(discount):
    lengths = np.random.default_rng(0).integers(1, 40, 9).tolist()
    for own, length in enumerate(lengths):
        others = lengths[:own] + lengths[own + 1 :]
        to_come = [[sum(discount**k for k in range(1, n - t)) for n in others if n > t] or [0] for t in range(length)]
        np.testing.assert_allclose(Horizons(lengths, discount).of(length), list(map(np.mean, to_come)), atol=1e-9)


@pytest.mark.parametrize("discount", [0.0, 0.5, 0.9, 1.0])
def test_returns_stay_inside_their_sequence(discount):
    random = np.random.default_rng(1)
    segments = np.cumsum(random.random((2, 2048)) < [[0.02], [0]], axis=1)
    mask = random.random(segments.shape) < 0.8
    rewards = np.where(mask, random.normal(size=mask.shape), -np.inf)
    expected = np.zeros(mask.shape)
    for row, column in np.argwhere(mask):
        later = rewards[row, column:][mask[row, column:] & (segments[row, column:] == segments[row, column])]
        expected[row, column] = later @ discount ** np.arange(len(later))
    np.testing.assert_allclose(jax.jit(discounted_returns)(rewards, mask, segments, discount), expected, atol=1e-4)


@pytest.mark.parametrize("advantage", [-2.0, 2.0])
@pytest.mark.parametrize("ratio", [0.5, 0.9, 1.1, 1.5])
def test_clipping_is_ppos(ratio, advantage):
    sampler = np.log(0.5 / ratio)

    def ppo(logits):
        now = jnp.exp(jax.nn.log_softmax(logits)[0] - sampler)
        return -jnp.minimum(now * advantage, jnp.clip(now, 0.8, 1.2) * advantage)

    def ours(logits, clip=0.2):
        return losses(logits, logits, objective("policy_gradient", clip=clip), sampler=sampler, task=advantage)

    assert ours(jnp.zeros(2)) == pytest.approx(float(ppo(jnp.zeros(2))), rel=1e-5)
    np.testing.assert_allclose(jax.grad(ours)(jnp.zeros(2)), jax.grad(ppo)(jnp.zeros(2)), atol=1e-6)
    assert ours(jnp.zeros(2), clip=0.0) == pytest.approx(-ratio * advantage, rel=1e-5)


def test_teacher_and_task_reward_add_up_by_their_coefficients():
    logits, teacher = np.log([0.2, 0.8]), np.log([0.5, 0.5])
    given, liked = {"sampler": np.log(0.2), "task": 0.25}, 0.2 * np.exp(0.7)  # a reward of 0.7 from the teacher
    assert losses(logits, np.log([liked, 1 - liked]), objective(teacher_coefficient=3.0), **given) == pytest.approx(
        -2.35, rel=1e-5
    )
    exact = losses(logits, teacher, objective("reverse_kl", teacher_coefficient=3.0), **given)
    assert exact == pytest.approx(3 * rel_entr([0.2, 0.8], 0.5).sum() - 0.25, rel=1e-5)
    assert group_centred(np.array([[1.0, 0], [1, 1]])).tolist() == [[0.5, -0.5], [0, 0]]


def test_padding_rows_are_impossible_and_stops_are_one_event():
    vocabulary = Vocabulary(size=60, rows=64, stop_ids=(7, 3))
    logits = np.random.default_rng(0).normal(size=72)
    logits[[62, 70]] = 50
    expected = np.pad(softmax(logits[:60]), (0, 4))
    expected[7], expected[3] = expected[7] + expected[3], 0
    merged = vocabulary.logprobs(logits, 1.0, merge_stops=True)
    np.testing.assert_allclose(np.exp(merged), expected, atol=1e-6)
    assert vocabulary.merged_ids(np.array([3, 7, 5])).tolist() == [7, 7, 5]


def test_top_k_overlap():
    assert top_k_overlap(jnp.array([4.0, 3, 2, 1]), jnp.array([1.0, 4, 3, 2]), 2) == 0.5


@pytest.mark.parametrize(("size", "k"), [(151_936, 16), (49_153, 5), (300, 7)])
def test_top_k_is_what_sorting_finds_at_real_vocabulary_sizes(size, k):
    values = np.random.default_rng(0).normal(size=(2, 3, size)).astype(np.float32)
    values[0, 0, -k:] += 10  # all in the last blocks
    found, ids = jax.jit(top_k, static_argnums=1)(values, k)
    np.testing.assert_array_equal(ids, np.argsort(-values)[..., :k])
    np.testing.assert_array_equal(found, -np.sort(-values)[..., :k])


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("stop_ids", [(151_645,), (151_645, 7, 151_643)])
def test_the_heads_passes_are_a_softmax_and_its_gradient_at_a_real_vocabularys_size(platform, stop_ids):
    vocabulary, random, stops = Vocabulary(151_669, 151_936, stop_ids), np.random.default_rng(0), list(stop_ids)
    logits = (random.normal(size=(3, 152_064)) * [[1], [8], [60]]).astype(np.float32)
    logits[:2, stops], logits[:, 151_700] = logits[:2].max(1, keepdims=True) + np.arange(len(stops)), 1e4
    direction, weights = random.normal(size=(3, 151_936)).astype(np.float32), np.float32([1, 2, 3])
    direction[:, stops[1:]] = direction[:, 151_669:] = 0

    def both_passes(logits):
        gradient = vocabulary.gradient(logits, 0.5, True, lambda weights: weights[:, None] * direction, weights)
        return vocabulary.logprobs(logits, 0.5, merge_stops=True), gradient

    with assuming(platform):
        logprobs, gradient = map(np.asarray, jax.jit(both_passes)(logits))
    expected = log_softmax(logits[:, :151_669].astype(float) / 0.5, axis=1)
    stopping = np.logaddexp.reduce(expected[:, stops], axis=1, keepdims=True)
    to_logprobs = direction[:, :151_669].astype(float)
    to_logprobs[:, stops] = to_logprobs[:, stops[:1]] * np.exp(expected[:, stops] - stopping)
    to_logits = weights[:, None] * (to_logprobs - np.exp(expected) * to_logprobs.sum(1, keepdims=True)) / 0.5
    np.testing.assert_allclose(logprobs[:, 8:151_643], expected[:, 8:151_643], rtol=1e-6, atol=1e-4)
    np.testing.assert_allclose(logprobs[:, stops[:1]], stopping, rtol=1e-6, atol=1e-4)
    np.testing.assert_allclose(gradient[:, :151_669], to_logits, rtol=1e-3, atol=1e-3)
    assert not gradient[:, 151_669:].any()
