"""A model is read as transformers reads it, and an export is the model that was evaluated."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

import opd_jax
from opd_jax.checkpoints.resolve import resolve, resolve_untrained
from tests.cli.test_commands import SHORT, opd
from tests.helpers import tiny

DIALOGUE = [{"messages": tiny.conversation("Q", "an answer")}]


@pytest.mark.parametrize("row", [None, 0, 263])
def test_a_stored_head_of_a_tied_model_must_be_the_embedding(tmp_path, row):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
        tensors["lm_head.weight"][row, :1] += row is not None

    folder = tiny.edit_weights(tiny.write_model(tmp_path / "m"), add_head)
    if row is None:
        assert "lm_head.weight" not in tiny.load(folder).weights
    else:
        with pytest.raises(opd_jax.UserError, match="set tie_word_embeddings to false"):
            tiny.load(folder)


def test_by_default_an_export_keeps_a_small_change(distill, student, tmp_path, capsys):
    run = tiny.train("distill", tmp_path / "run", distill | {"lora.rank": 4, "optimizer.learning_rate": 1e-5})
    out, name = opd_jax.export(run.path, tmp_path / "out"), "block.0.mlp.up_proj.weight"
    assert "Load it in float32" in capsys.readouterr().err
    assert 'dtype="float32"' in (out / "README.md").read_text()
    adapter = opd_jax.export(run.path, tmp_path / "adapter", adapter=True) / "adapter_model.safetensors"
    a, b = (load_file(adapter)[f"base_model.model.model.layers.0.mlp.up_proj.lora_{side}.weight"] for side in "AB")
    change = tiny.weights_of(out)[name][0] - tiny.weights_of(student)[name][0]
    assert np.linalg.norm(change - 8 * b @ a) < 0.001 * np.linalg.norm(8 * b @ a)


def test_an_export_has_no_padding_rows_and_gets_them_back_here(tmp_path):
    folder = tiny.write_model(tmp_path / "m", tie_word_embeddings=False)
    out = opd_jax.export(folder, tmp_path / "out")
    tensors = load_file(out / "model.safetensors")
    assert len(tensors["lm_head.weight"]) == len(tensors["model.embed_tokens.weight"]) == tiny.TOKENS
    assert json.loads((out / "config.json").read_text())["vocab_size"] == tiny.TOKENS
    assert resolve(out).architecture == resolve(folder).architecture
    assert opd_jax.score(out, out, DIALOGUE) == opd_jax.score(folder, folder, DIALOGUE)


def test_exports_keep_the_generation_config_and_adapters_their_bases_stop_tokens(prompts, tmp_path):
    base = tiny.write_model(tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 106], "do_sample": True, "top_k": 20}))
    run = tiny.train("sft", tmp_path / "run", {"student.model": base, "data.path": prompts, "lora.rank": 4, "steps": 1})
    for adapter in (False, True):
        out = opd_jax.export(run.path, tmp_path / str(adapter), adapter=adapter)
        config = json.loads((out / "generation_config.json").read_text())
        assert (config["top_k"], set(config["eos_token_id"])) == (20, {1, 106, tiny.TURN_END})
        assert config.get("suppress_tokens") == (list(range(tiny.TOKENS, 264)) if adapter else None)
    (out / "generation_config.json").unlink()  # as PEFT saves it
    assert set(tiny.chat_of(out).stop_ids) == {1, 106, tiny.TURN_END}


@pytest.mark.reference
def test_a_mixture_of_experts_names_their_number_for_transformers_4_and_5(tmp_path):
    from tests.models.test_against_pytorch import write_variant

    out = opd_jax.export(write_variant(tmp_path / "m", "qwen3-moe"), tmp_path / "out")
    config = json.loads((out / "config.json").read_text())
    assert config["num_experts"] == config["num_local_experts"] == 6


@pytest.mark.slow
def test_a_base_that_has_moved_is_given_and_checked(student, teacher, prompts, tmp_path):
    base, moved = tiny.write_model(tmp_path / "base", 5), tmp_path / "moved"
    run = tiny.train("sft", tmp_path / "run", {"student.model": base, "data.path": prompts, "lora.rank": 4, "steps": 1})
    expected = tiny.real_weights_of(run.path)
    shutil.move(base, moved)
    with pytest.raises(opd_jax.UserError, match=r"give it as --base.*there is no such folder\.$"):
        opd_jax.export(run.path, tmp_path / "out")
    with pytest.raises(opd_jax.UserError, match="trained on other weights than those of --base"):
        opd_jax.export(run.path, tmp_path / "out", base=student)
    with pytest.raises(opd_jax.UserError, match="Leave out --base"):
        opd_jax.export(student, tmp_path / "out", base=moved)
    for name, flags in (("merged", []), ("adapter", ["--adapter"])):
        assert opd("export", "--model", run.path, "--base", moved, "--out", tmp_path / name, *flags) == 0
        np.testing.assert_equal(tiny.real_weights_of(tmp_path / name), expected)
    assert opd("score", "--student", run.path, "--base", moved, "--teacher", teacher, "--prompt", "a", *SHORT) == 0


def test_tokenizer_model_reaches_the_export_and_no_fingerprint(prompts, tmp_path):
    model, pieces = tiny.write_model(tmp_path / "m"), bytes(range(256))
    before = resolve_untrained(str(model), 0).fingerprint
    (model / "tokenizer.model").write_bytes(pieces)
    assert resolve_untrained(str(model), 0).fingerprint == before
    run = tiny.train("sft", tmp_path / "run", {"student.model": model, "data.path": prompts, "steps": 1})
    shutil.rmtree(model)
    out = opd_jax.export(run.path, tmp_path / "out")
    assert (out / "tokenizer.model").read_bytes() == pieces
    added = json.loads((out / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert {int(number): token["content"] for number, token in added.items()} == dict(enumerate(tiny.SPECIAL, 256))
    assert AutoTokenizer.from_pretrained(out).encode("a<|im_end|>")[1:] == [tiny.TURN_END]


@pytest.mark.parametrize(
    ("part", "rule", "first"),
    [
        ("pre_tokenizer", pre_tokenizers.Metaspace(prepend_scheme="first", split=False), "▁a"),  # Mistral v0.3
        ("normalizer", normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), "▁a"),  # v0.1
        ("normalizer", normalizers.Replace(" ", "▁"), "a"),  # Gemma
    ],
)
def test_an_export_says_whether_a_space_goes_before_a_text(tmp_path, part, rule, first):
    model = tiny.write_model(tmp_path / "m", tokenizer={"template": None}, model_type="mistral")
    tokenizer = Tokenizer(models.BPE({"<|im_end|>": 0, "▁": 1, "a": 2, "▁a": 3}, [("▁", "a")]))
    setattr(tokenizer, part, rule)
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<|im_end|>"])
    tokenizer.save(str(model / "tokenizer.json"))
    out = opd_jax.export(model, tmp_path / "out")
    assert json.loads((out / "tokenizer_config.json").read_text())["add_prefix_space"] == (first == "▁a")
    assert AutoTokenizer.from_pretrained(out).tokenize("a a") == [first, "▁a"]


def test_a_qwen3_5_export_declares_only_what_it_holds_and_is_not_sent_to_vllm_in_float32(tmp_path, monkeypatch):
    declared = {"mtp_num_hidden_layers": 1, "pad_token_id": 263}
    stored = resolve_untrained(str(tiny.write_untrained(tmp_path / "m", tiny.QWEN3_5 | declared)), 0)
    monkeypatch.setattr("opd_jax.checkpoints.export.resolve", lambda *_: stored)
    out = opd_jax.export("m", tmp_path / "out")
    config, advice = json.loads((out / "config.json").read_text()), (out / "README.md").read_text()
    assert [config.get(key) for key in declared] == [0, None]
    assert "--dtype bfloat16" in advice and "--dtype float32" not in advice
