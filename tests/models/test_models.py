"""Opening a MODEL, LoRA, exports and FLOPs."""

import json
import shutil
from unittest import mock

import huggingface_hub
import jax
import numpy as np
import pytest

import opd_jax
from opd_jax.checkpoints import huggingface
from opd_jax.checkpoints.resolve import resolve
from opd_jax.data.batch import Episode, pack
from opd_jax.models.architecture import Lora, normalise_config, read_architecture
from opd_jax.models.flops import Work, flops
from opd_jax.models.initialise import add_adapter
from opd_jax.objectives.objective import Objective
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.teachers.compare import target_logprobs
from opd_jax.teachers.local import score_batch
from opd_jax.training.gradient import accumulate_gradients
from tests.helpers import tiny


def logprobs(model, teacher):
    (row,) = opd_jax.score(model, teacher, [{"messages": tiny.conversation("Q", "an answer")}], dtype="float32")
    return np.array(row["student_logprobs"])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_scaling": tiny.YARN | tiny.SHORT | {"mscale": 2.0}}, "mscale"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(opd_jax.UserError, match=f"{named}.* not implemented"):
        resolve(tiny.write_model(tmp_path / "m", **changes))


def test_weights_must_be_whole_and_described(tmp_path):
    edits = {
        "model.norm.weight is missing": lambda tensors: tensors.pop("model.norm.weight"),
        "has shape": lambda tensors: tensors.update({"model.norm.weight": np.ones(3, np.float32)}),
        "does not describe: lm_head": lambda tensors: tensors.update(
            {"lm_head.weight": np.ones((264, 32), np.float32)}
        ),
    }
    for number, (message, edit) in enumerate(edits.items()):
        with pytest.raises(opd_jax.UserError, match=message):
            tiny.load(tiny.edit_weights(tiny.write_model(tmp_path / str(number)), edit))
    weights = tmp_path / "0" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(opd_jax.UserError, match=r"cannot read model\.safetensors"):
        resolve(tmp_path / "0")
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(opd_jax.UserError, match="Only safetensors"):
        resolve(tmp_path / "0")


def test_hub_models_are_pinned_and_their_weights_fetched_last(tmp_path, monkeypatch):
    snapshot, asked = tiny.write_model(tmp_path / "abc123"), []

    def download(hub_id, revision, allow_patterns):
        if hub_id != "org/model":
            raise ConnectionError("no route\nand a long story")
        asked.append((revision, "model.safetensors" in allow_patterns))
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert resolve("org/model@v2").name == "org/model@abc123"
    tiny.load("org/model")
    assert asked == [("v2", False), (None, False), ("abc123", True)]
    with pytest.raises(opd_jax.UserError, match=r"org/other: .* the hub did not serve .*\(no route\)$"):
        resolve("org/other")


def test_a_moved_run_opens_at_any_saved_step(finished_run, tmp_path):
    moved = shutil.copytree(finished_run.path, tmp_path / "moved")
    np.testing.assert_equal(tiny.weights_of(moved), tiny.weights_of(f"{finished_run.path}@4"))
    np.testing.assert_equal(tiny.weights_of(moved / "checkpoints" / "2"), tiny.weights_of(f"{finished_run.path}@2"))
    with pytest.raises(opd_jax.UserError, match="saved steps: 2, 4"):
        resolve(f"{moved}@3")


def test_an_export_is_a_whole_folder_and_overwrites_nothing(finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface, "_SHARD_BYTES", 40_000)
    out = opd_jax.export(finished_run.path, tmp_path / "out", "float32")
    assert len(list(out.glob("*.safetensors"))) > 1
    np.testing.assert_equal(tiny.real_weights_of(out), tiny.real_weights_of(finished_run.path))
    assert (out / "chat_template.jinja").read_text() == tiny.CHATML
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [tiny.TURN_END, tiny.END_OF_TEXT]
    with pytest.raises(opd_jax.UserError, match="not an empty folder"):
        opd_jax.export(finished_run.path, out)


@pytest.fixture(scope="module")
def lora_run(distill, tmp_path_factory):
    return tiny.train("distill", tmp_path_factory.mktemp("lora"), distill | {"lora.rank": 4}).path


def test_lora_exports_give_the_trained_model(lora_run, student, teacher, tmp_path):
    trained = logprobs(lora_run, teacher)
    assert np.abs(trained - logprobs(student, teacher)).max() > 0.1
    for name, adapter in (("merged", False), ("adapter", True)):
        out = opd_jax.export(lora_run, tmp_path / name, "float32", adapter)
        np.testing.assert_allclose(logprobs(out, teacher), trained, atol=1e-4)
    tables = [tiny.real_weights_of(model)["embed_tokens.weight"] for model in (tmp_path / "merged", student)]
    assert (tables[0] == tables[1]).all()
    assert "embed_tokens" not in (lora_run / "checkpoints" / "2" / "weights" / "_METADATA").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4, 8])
def test_a_lora_run_starts_the_next_run(lora_run, distill, teacher, tmp_path, rank):
    tiny.train(
        "distill",
        tmp_path,
        distill | {"student.model": lora_run, "lora.rank": rank, "optimizer.learning_rate": 0, "steps": 1},
    )
    np.testing.assert_allclose(logprobs(tmp_path, teacher), logprobs(lora_run, teacher), atol=1e-4)
    base = resolve(tmp_path).base
    assert (base and base.name) == {0: None, 4: str(distill["student.model"]), 8: f"{lora_run}@2"}[rank]


def test_student_and_teacher_share_a_frozen_base(lora_run, distill, student):
    for teacher in (student, lora_run):
        stepper = tiny.Stepper("distill", distill | {"lora.rank": 4, "teacher.model": teacher})
        assert stepper.state.student.head is stepper.step.teachers[0].model.head


def test_an_adapter_never_lands_on_other_weights(distill, tmp_path):
    base = tiny.write_model(tmp_path / "base")
    tiny.train("distill", tmp_path / "run", distill | {"student.model": base, "lora.rank": 4})
    tiny.edit_weights(base, lambda tensors: tensors["model.norm.weight"].fill(2))
    with pytest.raises(opd_jax.UserError, match="trained on other weights"):
        resolve(tmp_path / "run")


@pytest.mark.parametrize(("name", "billions"), [("Qwen3-0.6B", 0.596), ("Qwen3-8B", 8.19), ("Qwen3-32B", 32.76)])
def test_real_architectures_have_their_published_sizes(public_data, student, name, billions):
    config = normalise_config(json.loads((public_data / "models" / name / "config.json").read_text()))
    shapes = tiny.load(student).replace(architecture=read_architecture(config)).shapes("float32")
    assert sum(shape.size for shape in shapes.values()) / 1e9 == pytest.approx(billions, rel=1e-3)


@pytest.mark.parametrize("rank", [0, 32])
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU analyses a program before compiling it")
def test_flops_agree_with_xlas_cost_analysis(tmp_path, rank):
    # XLA counts a loop's body once. With one layer, one attention block and one head chunk, that is all of it.
    sizes = {"num_hidden_layers": 1, "hidden_size": 512, "intermediate_size": 1536, "vocab_size": 512}
    model = tiny.load(tiny.write_model(tmp_path / "m", **sizes))
    model = add_adapter(model, Lora(rank, 32, model.architecture.matrices), 0) if rank else model
    episodes = [Episode(np.zeros(1, np.int32), np.ones(128, np.int32), True)]
    (batch,), vocabulary, work = pack(episodes, 1, 128), Vocabulary(512, 512, (0,)), Work.of(episodes)
    forward = jax.jit(lambda model: target_logprobs(model, batch, score_batch(model, batch), vocabulary, 1.0, False))
    forward = forward.lower(model)
    both = accumulate_gradients.trace(
        model.trainable, model, batch, None, Objective.of("cross_entropy"), vocabulary
    ).lower()
    assert flops(model, work) == pytest.approx(forward.cost_analysis()["flops"], rel=0.1)
    assert flops(model, work, backward=True) == pytest.approx(both.cost_analysis()["flops"], rel=0.1)


def test_a_gated_model_is_called_gated(monkeypatch):
    error = huggingface_hub.errors.GatedRepoError("401", response=mock.MagicMock())
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(opd_jax.UserError, match="org/model is gated"):
        resolve("org/model")
