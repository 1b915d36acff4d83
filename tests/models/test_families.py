"""Families with sliding windows, shared experts or FP8 weights, against transformers."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import opd_jax
from opd_jax.config import Sampling
from opd_jax.data.batch import Episode
from opd_jax.kernels.attention_blockwise import PackedRows
from opd_jax.models.flops import Work
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.rollouts.sampler import Sampler
from opd_jax.teachers.compare import compare
from tests.helpers import tiny
from tests.models.test_against_pytorch import assert_scores_equal, open_model, their_logprobs, torch, transformers

pytestmark = pytest.mark.reference
SIZES = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SIZES |= {
    "initializer_range": 0.15,
    "num_hidden_layers": 2,
    "eos_token_id": tiny.TURN_END,
    "pad_token_id": None,
    "bos_token_id": None,
}
WINDOW = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "mistral": {"sliding_window": 24},
    "olmo3": WINDOW | {"rope_scaling": tiny.YARN | tiny.SHORT, "max_position_embeddings": 512},
    "smollm3": {"no_rope_layer_interval": 2},
    "gemma3_text": WINDOW
    | {"head_dim": 16, "query_pre_attn_scalar": 9, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "qwen3_5_moe_text": {key: value for key, value in tiny.QWEN3_5.items() if key.startswith(("linear", "head_dim"))}
    | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 6, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40},
}


def write_family(folder, family):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SIZES | CONFIGS[family])
    )
    return save(model, folder)


def save(model, folder, **options):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1 or name.endswith("gate.weight"):  # norms and routers start at a constant
                weight += 0.2 * torch.randn_like(weight) - 5 * name.endswith("A_log")
    model.save_pretrained(folder, **options)
    tiny.write_tokenizer(folder, special=tiny.FILLED)
    return folder


@pytest.mark.parametrize("family", CONFIGS)
def test_it_equals_transformers_beyond_its_window(tmp_path, family):
    folder, random = write_family(tmp_path / "m", family), np.random.default_rng(0)
    model, theirs, vocabulary = tiny.load(folder), open_model(folder), Vocabulary(264, 264, (263,))
    shared = random.integers(0, 263, 200, np.int32)
    episodes = [Episode(shared, random.integers(0, 263, length, np.int32), False) for length in (150, 30, 1)]
    for episode, result in zip(episodes, compare(model, model, episodes, vocabulary), strict=True):
        expected = their_logprobs(theirs, episode.prompt, episode.completion)
        np.testing.assert_allclose(result["student_logprobs"], expected, atol=1e-3)
    (greedy,) = Sampler(vocabulary, Sampling(max_new_tokens=40, temperature=0))(model, [shared])
    np.testing.assert_allclose(greedy.sampler_logprobs, their_logprobs(theirs, shared, greedy.completion), atol=1e-3)
    prompt = torch.tensor([shared.tolist()])
    written = theirs.generate(prompt, attention_mask=prompt >= 0, max_new_tokens=40, eos_token_id=263)
    assert written[0, 200:].tolist() == greedy.completion.tolist()


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("family", CONFIGS)
def test_it_trains_and_exports(tmp_path, family, rank):
    from peft import PeftModel

    folder = write_family(tmp_path / "m", family)
    data = tiny.write_rows(tmp_path / "d.jsonl", [{"text": "a text that is longer than the window is"}])
    run = tiny.train(
        "sft",
        tmp_path / "run",
        {"student.model": folder, "data.path": data, "lora.rank": rank, "optimizer.learning_rate": 2e-3},
    )
    assert run.metrics()[1]["loss"] < run.metrics()[0]["loss"]
    out = opd_jax.export(run.path, tmp_path / "out")
    models = [open_model(out)]
    if rank and "moe" in family:
        with pytest.raises(opd_jax.UserError, match="PEFT passes over"):
            opd_jax.export(run.path, tmp_path / "adapter", adapter=True)
    elif rank:
        models.append(
            PeftModel.from_pretrained(open_model(folder), opd_jax.export(run.path, tmp_path / "adapter", adapter=True))
        )
    for theirs in models:
        assert_scores_equal(run.path, theirs, transformers.AutoTokenizer.from_pretrained(out), size=None)


@pytest.mark.parametrize("original", [True, False], ids=["hub names", "names in memory"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
def test_the_text_model_of_a_multimodal_folder_is_read(tmp_path, family, original):
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if family == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 2}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, text_config=SIZES | CONFIGS[f"{family}_text"], vision_config=vision
    )
    theirs = transformers.AutoModelForImageTextToText.from_config(config).eval()
    folder = save(theirs, tmp_path / "m", save_original_format=original)
    if not original and family != "gemma3":
        assert any(name.endswith("experts.gate_up_proj") for name in load_file(folder / "model.safetensors"))
    assert_scores_equal(folder, theirs, transformers.AutoTokenizer.from_pretrained(folder), size=None)


def test_fp8_blocks_are_widened(tmp_path):
    from safetensors.torch import save_file as save_with_torch

    plain, narrow = (tiny.write_model(tmp_path / name, **tiny.VARIANTS["qwen3"]) for name in ("plain", "narrow"))
    widened, stored = load_file(plain / "model.safetensors"), {}
    for name, weight in widened.items():
        stored[name] = torch.tensor(weight)
        if name.endswith("proj.weight"):  # in blocks of 24 x 16, of which the last is not full
            scales = (
                torch.rand(-(-len(weight) // 24), weight.shape[1] // 16, generator=torch.manual_seed(0)) / 100 + 0.002
            )
            each = scales.repeat_interleave(24, 0).repeat_interleave(16, 1)[: len(weight)]
            stored[name], stored[f"{name}_scale_inv"] = (stored[name] / each).to(torch.float8_e4m3fn), scales
            widened[name] = (stored[name].float() * each).numpy()
    save_file(widened, plain / "model.safetensors")
    save_with_torch(stored, narrow / "model.safetensors")
    with pytest.raises(opd_jax.UserError, match="is F8_E4M3"):
        tiny.load(narrow)
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [24, 16]}
    (narrow / "config.json").write_text(
        json.dumps(json.loads((plain / "config.json").read_text()) | {"quantization_config": fp8})
    )
    np.testing.assert_equal(tiny.weights_of(narrow), tiny.weights_of(plain))
    out = opd_jax.export(narrow, tmp_path / "out")
    assert_scores_equal(narrow, open_model(out), transformers.AutoTokenizer.from_pretrained(out))


def test_a_window_saves_blocks_and_flops(cpu_tiles):
    segments, positions = jnp.zeros((1, 384), int), jnp.arange(384)[None]
    assert PackedRows.of(segments, segments - 1).within(positions, 50).pair_count == 5
    behind, work = positions.T - positions, Work.of([Episode(np.zeros(1, int), np.zeros(384, int), False)])
    assert work.pairs_within(50) == ((behind >= 0) & (behind < 50)).sum()
