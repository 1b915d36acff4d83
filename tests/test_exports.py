"""A model is read as transformers reads it, and an export is the model that was evaluated."""

import json

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file

import opd_jax
from opd_jax.checkpoints.resolve import resolve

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
    from test_references import write_variant

    out = opd_jax.export(write_variant(tmp_path / "m", "qwen3-moe"), tmp_path / "out")
    config = json.loads((out / "config.json").read_text())
    assert config["num_experts"] == config["num_local_experts"] == 6
