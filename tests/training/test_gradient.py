"""Scoring and the update, with packing, shared prompts, blocks and chunks, against the plain model."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from opd_jax.config import Config, Optimizer
from opd_jax.data.batch import Episode, pack, unpack
from opd_jax.kernels.attention_blockwise import PackedRows
from opd_jax.objectives.objective import Objective
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.runs.parts import optimizer_of, schedule_of
from opd_jax.teachers.compare import compare
from opd_jax.teachers.local import score_batch
from opd_jax.training.clock import Clock
from opd_jax.training.gradient import Gradient, accumulate_gradients, zero_gradients
from opd_jax.training.optimizer import State, initial_state
from opd_jax.training.step import Step
from tests.helpers import plain, tiny

VOCABULARY = Vocabulary(tiny.TOKENS, 264, (tiny.TURN_END, tiny.END_OF_TEXT))
UNCENTRED = {"centre_future": False}  # the baseline reads facts that only the step supplies; see test_seams.py


def random_episodes(seed, groups=3, longest=60):
    """Ragged groups with one-token prompts and completions, holes in the mask, and teachers' own prompts."""
    random = np.random.default_rng(seed)

    def ids(count):
        return random.integers(0, 256, count, np.int32)

    episodes = []
    for group in range(groups):
        prompt = ids(random.integers(1, longest) if group else 1)
        teacher_prompt = ids(random.integers(1, longest)) if random.random() < 0.5 else None
        for length in (1, *random.integers(2, longest, 2)):
            completion, mask = ids(length), random.random(length) < 0.8
            completion[-1], mask[-1] = random.choice([5, tiny.END_OF_TEXT, tiny.TURN_END]), True
            sampler = random.normal(-5.5, 0.2, length).astype(np.float32)
            episodes.append(Episode(prompt, completion, True, mask, teacher_prompt, sampler, random.normal()))
    return episodes


def gradients_of(student, teacher, episodes, objective, rows=1, length=128, normalise="token", **options):
    gradients, loss = zero_gradients(student), 0.0
    weights = [1 / (e.trained_tokens * len(episodes)) for e in episodes] if normalise == "sequence" else ()
    for batch in pack(episodes, rows, length, weights):
        scores = teacher and score_batch(teacher, batch)
        gradients, statistics = accumulate_gradients(
            gradients, student, batch, scores, objective, VOCABULARY, **options
        )
        loss += statistics["loss"].sum()
    return loss, gradients


def plain_loss(weights, teacher, episodes, objective, normalise="token", temperature=1.0):
    sums = []
    for episode in episodes:
        at = np.flatnonzero(episode.mask)
        raw = plain.logprobs(weights, episode.prompt, episode.completion, temperature)
        ours = plain.merged(raw)
        theirs = plain.merged(plain.logprobs(teacher.weights, episode.prompts[1], episode.completion, temperature))
        outcome = np.minimum(episode.completion[at], 256) + (episode.completion[at] > 255)
        if objective.name == "cross_entropy":
            sums.append(-raw[at, episode.completion[at]].sum())
        elif objective.name == "reverse_kl":
            divergences, steps = (jnp.exp(ours) * (ours - theirs))[at].sum(1), np.arange(len(at))
            later = np.triu((objective.discount or 0) ** np.abs(steps - steps[:, None]), 1) @ divergences
            ratios = jnp.exp(ours[at, outcome] - episode.sampler_logprobs[at])
            sums.append(divergences.sum() + ratios @ jax.lax.stop_gradient(later))
        else:
            steps = np.arange(len(at))
            rewards = theirs[at, outcome] - episode.sampler_logprobs[at]
            advantages = np.triu(objective.discount ** np.abs(steps - steps[:, None])) @ rewards + episode.advantage
            sums.append(-jnp.exp(ours[at, outcome] - episode.sampler_logprobs[at]) @ advantages)
    counts = np.array([episode.mask.sum() for episode in episodes])
    return sum(sums) / counts.sum() if normalise == "token" else jnp.mean(jnp.stack(sums) / counts)


def assert_close(ours, expected, tolerance=1e-4):
    assert ours.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(
            ours[name], expected[name], atol=tolerance * np.abs(expected[name]).max(), err_msg=name
        )


@pytest.mark.parametrize(
    ("objective", "normalise", "temperature"),
    [
        (Objective.of("sampled_reverse_kl", UNCENTRED, discount=0.9, rewarded=True), "token", 0.6),
        (Objective.of("reverse_kl", UNCENTRED, discount=0.7), "token", 1.0),
        (Objective.of("reverse_kl"), "sequence", 1.0),
        (Objective.of("cross_entropy"), "token", 1.0),
    ],
    ids=["sampled", "exact-discounted", "exact", "sft"],
)
def test_loss_and_gradients_equal_the_plain_ones(student, teacher, objective, normalise, temperature):
    student, teacher, episodes = tiny.load(student), tiny.load(teacher), random_episodes(0, groups=2)
    reference = jax.jit(
        jax.value_and_grad(lambda weights: plain_loss(weights, teacher, episodes, objective, normalise, temperature))
    )
    expected_loss, expected = reference(student.weights)
    scorer = None if objective.name == "cross_entropy" else teacher
    loss, gradients = gradients_of(student, scorer, episodes, objective, normalise=normalise, temperature=temperature)
    assert loss == pytest.approx(float(expected_loss), rel=1e-4)
    assert_close(gradients, expected)


@pytest.mark.parametrize("seed", range(4))
def test_micro_batching_packing_and_remat_change_nothing(student, teacher, seed):
    models, episodes = (tiny.load(student), tiny.load(teacher)), random_episodes(seed, groups=5)
    loss, gradients = gradients_of(*models, episodes, Objective.of("sampled_reverse_kl", UNCENTRED, discount=0.9))
    other_loss, others = gradients_of(
        *models, episodes[::-1], Objective.of("sampled_reverse_kl", UNCENTRED, discount=0.9), 2, 384, remat=True
    )
    assert other_loss == pytest.approx(float(loss), rel=1e-5)
    assert_close(others, gradients, 1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_packing_holds_every_trained_token_once(seed):
    episodes = random_episodes(seed, groups=6)
    batches = list(pack(episodes, 1 + seed % 3, 128))
    found = {}
    for batch in batches:
        new = unpack(batch, {"targets": batch.targets})
        assert not new.keys() & found.keys()
        found |= new
    assert [found[n]["targets"].tolist() for n in range(len(episodes))] == [
        e.completion[e.mask].tolist() for e in episodes
    ]
    assert sum(batch.weights.sum() for batch in batches) == pytest.approx(1)


def test_a_group_shares_its_prompt():
    prompt = np.arange(50, dtype=np.int32)
    (batch,) = pack([Episode(prompt, np.full(19, n, np.int32), True) for n in range(4)], 1, 128)
    assert (batch.inputs.segments >= 0).sum() == 49 + 4 * 19


@pytest.mark.usefixtures("cpu_tiles")
def test_attention_skips_blocks_that_nothing_sees():
    segments = np.repeat(np.arange(4), 256)[None]
    assert PackedRows.of(segments, np.full_like(segments, -1)).pair_count == 4 * 3
    assert PackedRows.of(segments, np.where(segments > 0, 0, -1)).pair_count == 4 * 3 + 3 * 4


def test_scores_equal_the_plain_ones(student, teacher):
    student, teacher, episodes = tiny.load(student), tiny.load(teacher), random_episodes(7, longest=180)
    for episode, result in zip(episodes, compare(student, teacher, episodes, VOCABULARY), strict=True):
        ours = np.asarray(plain.logprobs(student.weights, episode.prompt, episode.completion))[episode.mask]
        theirs = np.asarray(plain.logprobs(teacher.weights, episode.prompts[1], episode.completion))[episode.mask]
        chosen = np.arange(len(ours)), episode.completion[episode.mask]
        np.testing.assert_allclose(result["student_logprobs"], ours[chosen], atol=1e-4)
        np.testing.assert_allclose(result["teacher_logprobs"], theirs[chosen], atol=1e-4)
        assert result["teacher_top_ids"][:, 0].tolist() == theirs.argmax(1).tolist()
        ours, theirs = np.asarray(plain.merged(ours)), np.asarray(plain.merged(theirs))
        np.testing.assert_allclose(result["reverse_kl"], (np.exp(ours) * (ours - theirs)).sum(1), atol=1e-4)


def test_models_that_differ_only_in_their_stop_token_and_padding_have_zero_kl(tmp_path):
    def swap_and_pad(tensors):
        head = tensors["lm_head.weight"]
        head[[tiny.END_OF_TEXT, tiny.TURN_END]] = head[[tiny.TURN_END, tiny.END_OF_TEXT]]
        head[tiny.TOKENS :] = 30
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            tensors[name] = np.pad(tensors[name], ((0, 8), (0, 0)), constant_values=30)

    base = tiny.write_model(tmp_path / "base", 0, {"eos": "<|endoftext|>"}, tie_word_embeddings=False)
    chat = tiny.edit_weights(tiny.write_model(tmp_path / "chat", tie_word_embeddings=False), swap_and_pad)
    (chat / "config.json").write_text((chat / "config.json").read_text().replace("264", "272"))
    vocabulary = tiny.chat_of(base, chat).vocabulary
    assert vocabulary == VOCABULARY
    episodes = [replace(episode, teacher_prompt=None) for episode in random_episodes(0)]
    for result in compare(tiny.load(base), tiny.load(chat), episodes, vocabulary):
        np.testing.assert_allclose([result["reverse_kl"], result["penalty"]], 0, atol=1e-5)


@pytest.mark.usefixtures("cpu_tiles")
def test_no_buffer_is_tokens_by_vocabulary_or_length_by_length(student, teacher):
    student, teacher = tiny.load(student), tiny.load(teacher)
    (batch,) = pack(random_episodes(0), 1, 4096)
    scores = score_batch(teacher, batch)
    program = (
        accumulate_gradients.trace(
            student.weights, student, batch, scores, Objective.of("sampled_reverse_kl"), VOCABULARY
        )
        .lower()
        .as_text()
    )
    assert "128x264x" in program
    assert not any(shape in program for shape in ("4096x264", "4096x4096", "32x1x128x264"))


def initial_moments(model):
    return initial_state(model, optimizer_of(Config())).optimizer


def step(model, moments, gradient, loss=1.0, **settings):
    """The step's own update, on a given gradient and loss."""
    gradients = jax.tree.map(lambda weight: jnp.full_like(weight, gradient), model.trainable)
    config = Config(optimizer=Optimizer(**settings))
    parts = SimpleNamespace(optimizer=optimizer_of(config), learning_rate=schedule_of(config), ema=0.0, clock=Clock())
    after, _ = Step.update(parts, State(model, moments), Gradient(gradients, loss, 1, 0.0, {}), 1)
    return after.student, after.optimizer


def test_weights_that_are_stored_in_bfloat16_still_get_their_gradient(student, teacher):
    ours, theirs, episodes, objective = (
        tiny.load(student),
        tiny.load(teacher),
        random_episodes(0),
        Objective.of("reverse_kl"),
    )
    narrow = ours.with_weights({name: weight.astype(jnp.bfloat16) for name, weight in ours.weights.items()})
    assert_close(
        gradients_of(narrow, theirs, episodes, objective)[1], gradients_of(ours, theirs, episodes, objective)[1], 0.05
    )


def test_small_updates_add_up_under_bfloat16_computation(student):
    model = tiny.load(student, "bfloat16")
    model = model.with_weights(jax.tree.map(jnp.ones_like, model.weights))
    state = initial_moments(model)
    for _ in range(100):
        model, state = step(model, state, 1.0, learning_rate=1e-6)
    np.testing.assert_allclose(model.weights["norm.weight"], 1 - 1e-4, atol=3e-6)


@pytest.mark.parametrize(("gradient", "loss"), [(np.nan, 1.0), (np.inf, 1.0), (1e30, 1.0), (1.0, np.nan)])
def test_nothing_that_is_not_finite_reaches_the_weights(student, gradient, loss):
    model, state = step(tiny.load(student), initial_moments(tiny.load(student)), gradient, loss)
    assert_close(model.weights, tiny.weights_of(student), 0)
    assert all(not np.any(leaf) for leaf in jax.tree.leaves(state))


def test_the_optimizer_is_clipped_adamw_that_spares_norms(student):
    expected, model = tiny.weights_of(student), tiny.load(student)
    decayed = {name: "norm" not in name for name in expected}
    adamw = optax.chain(optax.clip_by_global_norm(2), optax.adamw(0.1, 0.9, 0.95, weight_decay=0.3, mask=decayed))
    state, expected_state = initial_moments(model), adamw.init(expected)
    for gradient in (1e-3, -5.0, 0.1):
        model, state = step(model, state, gradient, learning_rate=0.1, clip_norm=2, weight_decay=0.3)
        gradients = {name: np.full_like(weight, gradient) for name, weight in expected.items()}
        updates, expected_state = jax.jit(adamw.update)(gradients, expected_state, expected)
        expected = optax.apply_updates(expected, updates)
    assert_close(model.weights, expected)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.85355, 0.5, 0.14645])],
)
def test_schedules(schedule, rates):
    settings = Optimizer(learning_rate=1, schedule=schedule, warmup_steps=2)
    assert [schedule_of(Config(optimizer=settings, steps=6))(step) for step in range(1, 7)] == pytest.approx(
        [0.5, 1, *rates], abs=1e-5
    )
