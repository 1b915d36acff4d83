"""Rows are as long as the batch needs, out of a few lengths."""

import json

import numpy as np
import pytest

import opd_jax
from experiments.benchmark.random_models import QWEN3_0_6B, QWEN3_8B
from opd_jax.data.batch import FEW, Episode, unpack
from opd_jax.models.feed import micro_batches
from opd_jax.parallel.chips import CHIPS
from opd_jax.parallel.devices import assuming
from opd_jax.parallel.mesh import make_mesh
from opd_jax.planning.abstract import abstract_models
from opd_jax.planning.costs import Lengths, best_costs
from opd_jax.runs.parts import optimizer_of
from opd_jax.studies.plan import read_architectures
from tests.helpers import tiny


@pytest.fixture(scope="module")
def packer(tmp_path_factory):
    """Packs as a run of Qwen3-0.6B from 8B would, on one chip of some kind."""
    models = {}
    for role, config in (("student", QWEN3_0_6B), ("teacher", QWEN3_8B)):
        (folder := tmp_path_factory.mktemp(role)).joinpath("config.json").write_text(json.dumps(config))
        models[f"{role}.model"] = str(folder)

    def make(kind, limit, prompts, mean_prompt, longest_prompt, **settings):
        settings |= {"sampling.max_new_tokens": limit, "batch.prompts": prompts, "remat": True}
        config, chip = opd_jax.load_config("distill", models | settings), CHIPS[kind]
        architectures, lengths = (
            read_architectures(config),
            Lengths(longest_prompt, 1, longest_prompt - 1 + limit, mean_prompt),
        )
        with assuming(chip.platform, chip.capability):
            tokens = best_costs(config, optimizer_of(config), architectures, lengths, chip, 1).micro_tokens
            abstract = abstract_models(config, architectures, make_mesh())

        def pack(episodes):
            with assuming(chip.platform, chip.capability):
                batches = micro_batches(episodes, abstract.all, lengths.longest, tokens)
            return [batch.on_host for batch in batches]

        return pack

    return make


def rollouts(prompts, lengths):
    """Four for each prompt."""
    return [
        Episode(np.full(prompts[index // 4], index // 4, np.int32), np.full(length, index, np.int32), False)
        for index, length in enumerate(lengths)
    ]


def padding_share(batches):
    return np.concatenate([batch.inputs.segments < 0 for batch in batches], axis=1).mean()


@pytest.mark.parametrize("kind", ["h100", "a100", "v5p"])
def test_rollouts_that_all_reach_their_limit_fill_their_rows(packer, kind):
    batches = packer(kind, 1024, 16, 97, 97)(rollouts([97] * 16, [1024] * 64))
    assert len(batches) == 16 and padding_share(batches) < 0.03
    assert batches[0].inputs.offsets is None  # sharing the prompt saves more than cuDNN would

    prompts = np.random.default_rng(0).integers(50, 200, 16)
    assert padding_share(packer(kind, 1024, 16, 125, 1000)(rollouts(prompts, [1024] * 64))) < 0.08


@pytest.mark.parametrize("kind", ["h100", "a100", "v5p"])
@pytest.mark.parametrize("count", [32, 256])
@pytest.mark.parametrize("median", [300, 5000])
def test_long_tails_pad_little_and_take_few_lengths(packer, kind, count, median):
    pack, random, shares, lengths = packer(kind, 16384, count // 4, 150, 1024), np.random.default_rng(0), [], set()
    for _ in range(20):
        drawn = np.clip(random.lognormal(np.log(median), 0.8, count), 1, 16384).astype(int)
        batches = pack(rollouts(random.integers(50, 250, count // 4), drawn))
        shares.append(padding_share(batches))
        lengths |= {batch.mask.shape[1] for batch in batches}

        found = [each for batch in batches for each in unpack(batch, {"targets": batch.targets}).items()]
        assert sorted((index, len(own["targets"])) for index, own in found) == list(enumerate(drawn))
        assert (batches[0].inputs.offsets is not None) == (kind == "h100" and median == 5000)
    assert np.mean(shares) < 0.06 and np.max(shares) < 0.08
    assert len(lengths) <= 6


def test_rows_for_cudnn_hold_a_few_whole_sequences_whose_offsets_are_their_segments(packer):
    episodes = rollouts([20] * 10, [9000] * 20 + [1] * 20)
    for batch in packer("h100", 16384, 10, 20, 20)(episodes):
        (offsets,), (segments,) = batch.inputs.offsets, batch.inputs.segments
        assert len(offsets) == FEW + 1 and (batch.inputs.prefixes < 0).all()
        assert np.unique(offsets).tolist() == [0, *np.flatnonzero(np.diff(segments)) + 1, len(segments)]
        assert np.array_equal(batch.teacher_inputs.offsets, batch.inputs.offsets)
    assert packer("h100", 16384, 10, 20, 20, deterministic=True)(episodes)[0].inputs.offsets is None


def test_a_run_logs_its_padding_and_learns_the_same_in_shorter_rows(cpu_tiles, teacher, tmp_path):
    rows = [{"messages": tiny.conversation(str(length), "a" * length)} for length in (400, 300, 200, 100, 50)]
    settings = {
        "student.model": teacher,
        "data.path": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "batch.prompts": 5,
    }
    (mixed, examples), (single, _) = (
        tiny.Stepper("sft", settings | {"batch.micro_tokens": n})(1) for n in (1024, 1152)
    )
    columns = sum(example.episode.columns for example in examples)
    assert mixed["padding_share"] == pytest.approx(1 - columns / (1024 + 128))
    assert single["padding_share"] == pytest.approx(1 - columns / 1152)
    assert (mixed["loss"], mixed["grad_norm"]) == pytest.approx((single["loss"], single["grad_norm"]), rel=1e-5)
