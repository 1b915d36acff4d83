import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from opd_jax.config import Sampling
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.rollouts.draw import draw, nucleus
from opd_jax.rollouts.sampler import Sampler
from tests.helpers import plain, tiny

VOCABULARY = Vocabulary(tiny.TOKENS, 264, (tiny.TURN_END, tiny.END_OF_TEXT))
EAGER_TO_STOP = Vocabulary(tiny.TOKENS, 264, tuple(range(1, 250, 9)))
PROMPTS = [np.random.default_rng(length).integers(0, 256, length, np.int32) for length in (1, 2, 64, 65, 66, 150)]


def tokens(episodes):
    return [episode.completion.tolist() for episode in episodes]


def test_greedy_decoding_with_the_cache_equals_the_plain_model(teacher):
    model = tiny.load(teacher)
    episodes = Sampler(VOCABULARY, Sampling(max_new_tokens=70, temperature=0, slots=4))(model, PROMPTS)
    for episode in episodes:
        assert (
            episode.completion.tolist()
            == plain.logprobs(model.weights, episode.prompt, episode.completion).argmax(1).tolist()
        )


def test_logged_probabilities_are_the_whole_tempered_distributions(teacher):
    model = tiny.load(teacher)
    sampler = Sampler(VOCABULARY, Sampling(max_new_tokens=40, temperature=0.6, top_p=0.5))
    for episode in sampler(model, [prompt for prompt in PROMPTS for _ in range(2)]):
        expected = np.asarray(plain.logprobs(model.weights, episode.prompt, episode.completion, 0.6))
        chosen = expected[np.arange(len(expected)), episode.completion]
        assert (np.exp(expected) * (expected > chosen[:, None] + 1e-5)).sum(1).max() < 0.5
        if episode.finished:
            chosen[-1] = plain.merged(expected)[-1, -1]
        np.testing.assert_allclose(episode.sampler_logprobs, chosen, atol=1e-4)


def test_draws_depend_on_seed_step_and_number_but_not_on_the_slot(teacher):
    model, prompts = tiny.load(teacher), [prompt for prompt in PROMPTS for _ in range(8)]
    wide, narrow = (Sampler(EAGER_TO_STOP, Sampling(max_new_tokens=20, slots=slots), 0, 48, 150) for slots in (48, 3))
    episodes = wide(model, prompts)
    assert tokens(narrow(model, prompts)) == tokens(episodes)
    assert tokens(narrow(model, prompts[13:30], numbers=range(13, 30))) == tokens(episodes[13:30])

    other_seed = Sampler(EAGER_TO_STOP, wide.settings, 1, 48, 150)
    long = [
        tuple(ids)
        for ids in tokens(episodes + wide(model, prompts, step=1) + other_seed(model, prompts))
        if len(ids) > 3
    ]
    assert len(set(long)) == len(long) > 60

    assert len({episode.completion[-1] for episode in episodes if episode.finished}) > 5
    for episode in episodes:
        assert not np.isin(episode.completion[:-1], EAGER_TO_STOP.stop_ids).any()
        assert episode.finished or len(episode.completion) == 20
    limits = [1 + index % 5 for index in range(48)]
    out = narrow.roll_out(model, prompts, limits=limits)
    assert out.lengths.tolist() == [min(n, len(ids)) for ids, n in zip(tokens(episodes), limits, strict=True)]
    for tick in range(out.started.max()):  # no slot idles while a prompt waits
        assert ((out.started <= tick) & (tick < out.started + out.lengths)).sum() == 3


def test_bfloat16_sampling_is_uniform_over_equal_logits_and_never_draws_padding(tmp_path):
    def flatten(tensors):
        tensors["lm_head.weight"][:10_000] = 0
        tensors["lm_head.weight"][10_000:] *= 100

    folder = tiny.write_model(tmp_path / "flat", vocab_size=10_240, tie_word_embeddings=False)
    model = tiny.load(tiny.edit_weights(folder, flatten), "bfloat16")
    episodes = Sampler(Vocabulary(10_000, 10_240, (0,)), Sampling(max_new_tokens=50))(model, [PROMPTS[1]] * 40)
    drawn = np.concatenate(tokens(episodes))
    assert drawn.max() < 10_000
    assert drawn.mean() == pytest.approx(5000, abs=250)


def test_draws_follow_the_distribution():
    logprobs = jax.nn.log_softmax(np.random.default_rng(0).normal(size=600) + np.arange(600) / 400)
    drawn = jax.jit(jax.vmap(draw, (0, None)))(jax.random.split(jax.random.key(0), 40_000), logprobs)
    expected = np.exp(np.asarray(logprobs, float))
    assert stats.chisquare(np.bincount(drawn, minlength=600), expected / expected.sum() * 40_000).pvalue > 0.01


@pytest.mark.parametrize("top_p", [1e-6, 0.3, 0.9, 0.999])
def test_the_nucleus_is_the_one_found_by_sorting(top_p):
    for seed in range(10):
        logprobs = np.asarray(jax.nn.log_softmax(np.random.default_rng(seed).normal(0, 1 + 3 * seed, 300)))
        order = np.argsort(-logprobs)
        count = np.searchsorted(np.cumsum(np.exp(logprobs[order], dtype=float)), top_p) + 1
        assert set(np.flatnonzero(jax.jit(nucleus)(jnp.array(logprobs), top_p) > -1e29)) == set(order[:count])
