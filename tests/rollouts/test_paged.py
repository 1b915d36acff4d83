"""The paged cache on real programs: kernels, small pools, int8 pages, pauses, and the work that is counted."""

import threading
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import resolve_untrained
from opd_jax.config import Config, Sampling
from opd_jax.errors import DivergedError
from opd_jax.models.layers import Memory
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.parallel.mesh import make_mesh
from opd_jax.planning.abstract import AbstractModels
from opd_jax.rollouts.cache import Memories
from opd_jax.rollouts.forecast import Demand, predict_counts
from opd_jax.rollouts.sampler import Sampler, shape_for
from opd_jax.studies.programs import sampling_programs
from opd_jax.teachers.compare import compare
from tests.helpers import tiny
from tests.helpers.interpreter import tpu_interpreter  # noqa: F401

STOPS_SOMETIMES = Vocabulary(tiny.TOKENS, 264, (3, 70, 140, 210))
NEVER_STOPS = Vocabulary(tiny.TOKENS, 264, (263,))
GROUPS = [np.random.default_rng(length).integers(0, 256, length, np.int32) for length in (1, 33, 50, 100)]
PROMPTS = [prompt for prompt in GROUPS for _ in range(3)]
ROOMY = Sampling(max_new_tokens=150)
CRAMPED = Sampling(max_new_tokens=150, cache_tokens=400)


@pytest.fixture(scope="module", params=["llama", pytest.param("qwen3.5", marks=pytest.mark.slow)])
def model(request, teacher, tmp_path_factory):
    if request.param == "llama":
        return tiny.load(teacher)
    folder = tiny.write_untrained(tmp_path_factory.mktemp("hybrid") / "m", tiny.QWEN3_5 | {"initializer_range": 0.2})
    return Loader(make_mesh(), "float32").student(resolve_untrained(str(folder), 0), None, 0)


def tokens(episodes):
    return [episode.completion.tolist() for episode in episodes]


def gaps(model, episodes, vocabulary):
    """Between the sampler's log-probabilities and the trainer's, at each drawn token but the stops."""
    found = []
    for episode, scored in zip(episodes, compare(model, model, episodes, vocabulary, 256), strict=True):
        drawn = slice(None) if episode.mask is None else episode.mask
        gap = np.abs(episode.sampler_logprobs[drawn] - scored["student_logprobs"])
        found.append(gap[~np.isin(episode.completion[drawn], vocabulary.stop_ids)])
    return np.concatenate(found)


@pytest.mark.slow
@pytest.mark.usefixtures("tpu_interpreter")
@pytest.mark.parametrize("kernel", ["triton", "tpu"])
def test_sampling_through_a_kernel_has_the_trainers_probabilities(teacher, kernel):
    model = tiny.load(teacher, "bfloat16", paged=kernel)
    episodes = Sampler(NEVER_STOPS, Sampling(max_new_tokens=6)).roll_out(model, GROUPS, limits=[6, 2, 3, 6]).episodes
    assert gaps(model, episodes, NEVER_STOPS).max() < 0.03


@pytest.mark.usefixtures("cpu_tiles")
def test_a_pool_so_small_that_rollouts_are_redone_gives_the_same_tokens(model):
    for step in range(3):
        roomy, cramped = (Sampler(STOPS_SOMETIMES, each).roll_out(model, PROMPTS, step) for each in (ROOMY, CRAMPED))
        assert roomy.counters.evictions == 0 < cramped.counters.evictions
        assert roomy.counters.prefilled == sum(len(prompt) - 1 for prompt in GROUPS)
        assert tokens(cramped.episodes) == tokens(roomy.episodes)
        assert gaps(model, cramped.episodes, STOPS_SOMETIMES).max() < 1e-3


@pytest.mark.usefixtures("cpu_tiles")
def test_the_last_few_rollouts_take_a_narrower_program_and_draw_the_same_tokens(model):
    shape = shape_for(model, ROOMY, len(PROMPTS), 100)
    wide, narrowing = (
        Sampler(STOPS_SOMETIMES, ROOMY, 0, 12, 100, shape._replace(tail=tail)).roll_out(model, PROMPTS)
        for tail in (0, 5)
    )
    assert tokens(narrowing.episodes) == tokens(wide.episodes)
    assert gaps(model, narrowing.episodes, STOPS_SOMETIMES).max() < 1e-3
    assert narrowing.counters.rows < 0.8 * wide.counters.rows


class Environment:
    """Answers three stops with tokens that depend on the text, each within `delay` seconds."""

    def __init__(self, delay):
        self.delay, self.stops = delay, [0] * len(PROMPTS)

    def __call__(self, index, completion):
        assert completion[-1] in STOPS_SOMETIMES.stop_ids
        self.stops[index] += 1
        random = np.random.default_rng([index, *completion])
        reply = random.integers(0, 256, random.choice([0, 5, 70])) if self.stops[index] <= 3 else None
        future = Future()
        if self.delay:
            threading.Timer(self.delay * random.random(), future.set_result, [reply]).start()
        else:
            future.set_result(reply)
        return future


def test_paused_rollouts_go_on_from_their_pages_whenever_the_replies_come(model):
    def run(settings, delay):
        return Sampler(STOPS_SOMETIMES, settings).roll_out(model, PROMPTS, on_stop=Environment(delay))

    prompt, late, cramped = run(ROOMY, 0), run(ROOMY, 0.1), run(CRAMPED, 0.1)
    assert tokens(prompt.episodes) == tokens(late.episodes) == tokens(cramped.episodes)
    for ours, theirs in zip(prompt.episodes, late.episodes, strict=True):
        np.testing.assert_array_equal(ours.sampler_logprobs, theirs.sampler_logprobs)
        assert ours.finished or len(ours.completion) == 150
    assert gaps(model, late.episodes + cramped.episodes, STOPS_SOMETIMES).max() < 1e-3

    given = sum(len(episode.completion) - episode.trained_tokens for episode in late.episodes)
    assert given > 300
    assert late.counters.prefilled <= given + sum(len(prompt) - 1 for prompt in GROUPS)


def test_a_narrower_program_leaves_the_state_of_other_slots_alone():
    memory = Memory(jnp.arange(4.0), jnp.arange(4.0))
    layer, places = Memories(memory, memory), jnp.array([2, -1, 1])
    changed = jax.tree.map(lambda x: x + 10, layer.narrowed(places))
    assert layer.widened(changed, places).slots.matrix.tolist() == [0, 11, 12, 3]


def test_the_others_decode_while_one_rollout_is_paused(teacher):
    stops, first = [], Future()

    def on_stop(index, completion):
        stops.append(index)
        if len(stops) == 1:
            return first
        if len(stops) == 6:
            first.set_result(None)
        ended = Future()
        ended.set_result(None)
        return ended

    sampler, model = Sampler(STOPS_SOMETIMES, ROOMY), tiny.load(teacher)
    assert tokens(sampler(model, PROMPTS, on_stop=on_stop)) == tokens(sampler(model, PROMPTS))
    assert len(stops) > 6


def test_int8_pages_stay_close_to_the_trainer(model):
    episodes = Sampler(NEVER_STOPS, CRAMPED.model_copy(update={"cache_dtype": "int8"}))(model, PROMPTS)
    assert 1e-4 < gaps(model, episodes, NEVER_STOPS).mean() < 0.02


def test_outputs_that_are_not_finite_are_an_error(teacher):
    model = tiny.load(teacher)
    broken = model.with_weights({"norm.weight": model.weights["norm.weight"] * jnp.nan})
    with pytest.raises(DivergedError, match="outputs are not finite"):
        Sampler(STOPS_SOMETIMES, ROOMY)(broken, PROMPTS)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator's pool takes all that is free")
def test_a_huge_limit_costs_short_rollouts_neither_slots_nor_memory(teacher):
    config, model = Config(sampling={"max_new_tokens": 32_768}), tiny.load(teacher)
    shape = shape_for(model, config.sampling, 256, 100)
    assert shape.slots == 64
    assert shape.pages * shape.page <= 2 * 32_768
    one_layers_keys = shape.pages * shape.page * 2 * 8 * 4
    for name, program in sampling_programs(config, AbstractModels(model, [], {}, []), shape).items():
        compiled = program.lower().compile()
        assert compiled.memory_analysis().temp_size_in_bytes < one_layers_keys, name


@pytest.mark.slow
def test_long_tails_read_only_live_pages_and_three_times_as_many_fit(teacher):
    """In the memory that 16 rollouts of full length take."""
    limit, prompts = 512, [np.full(33, index // 4, np.int32) for index in range(256)]
    limits = np.clip(np.random.default_rng(0).lognormal(np.log(limit / 8), 1, 256), 1, limit).astype(int)
    sampler = Sampler(NEVER_STOPS, Sampling(max_new_tokens=limit, cache_tokens=16 * (64 + limit)))
    out = sampler.roll_out(tiny.load(teacher), prompts, limits=limits.tolist())
    live = sum(33 * count + count * (count - 1) // 2 for count in limits)
    assert live <= out.counters.cache_read <= 1.25 * live
    while_queued = np.minimum(out.lengths, out.started.max() - out.started).sum() / out.started.max()
    assert while_queued >= 3 * 16
    fixed_batches = 16 * limits.reshape(-1, 16).max(1).sum()
    assert limits.sum() <= out.counters.rows < fixed_batches / 2


@pytest.mark.slow
@pytest.mark.parametrize("cache_tokens", [0, 3000, 9000])
def test_the_forecast_is_within_a_tenth_of_what_the_scheduler_does(teacher, cache_tokens):
    model, settings = tiny.load(teacher), Sampling(max_new_tokens=400, slots=32, cache_tokens=cache_tokens)
    prompts = [np.full(64, index // 4, np.int32) for index in range(80)]
    counters = Sampler(NEVER_STOPS, settings).roll_out(model, prompts).counters
    expected = predict_counts(shape_for(model, settings, 80, 64), Demand(80, 64, 400, samples=4))
    assert (counters.evictions > 0) == (cache_tokens > 0)
    assert expected.ticks == pytest.approx(counters.ticks, rel=0.1)
    assert expected.cache_read == pytest.approx(counters.cache_read, rel=0.1)
