"""Against transformers, PEFT and TRL."""

import json

import jax
import numpy as np
import pytest

import opd_jax
from opd_jax.checkpoints.huggingface import unstack, write_weights
from opd_jax.config import Sampling
from opd_jax.data.batch import Episode
from opd_jax.models.feed import micro_batches
from opd_jax.objectives.divergences import jsd
from opd_jax.objectives.objective import Objective
from opd_jax.objectives.vocabulary import Vocabulary
from opd_jax.rollouts.sampler import Sampler
from opd_jax.teachers.compare import compare
from opd_jax.training.gradient import accumulate_gradients, zero_gradients
from tests.helpers import tiny

pytestmark = pytest.mark.reference
torch = pytest.importorskip("torch")

import transformers  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

MESSAGES = tiny.conversation("What is the capital of Norway?", "The capital of Norway is Oslo, on the Oslofjord.")


def open_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def their_logprobs(model, prompt, completion, size=None):
    with torch.no_grad():
        logits = model(torch.tensor([[*map(int, prompt), *map(int, completion)]])).logits[
            0, len(prompt) - 1 : -1, :size
        ]
    return logits.log_softmax(-1).numpy()[np.arange(len(completion)), completion]


def assert_scores_equal(ours, theirs, tokenizer, size=tiny.TOKENS):
    (row,) = opd_jax.score(ours, ours, [{"messages": MESSAGES}], dtype="float32")
    prompt = tokenizer.apply_chat_template(MESSAGES[:1], add_generation_prompt=True, return_dict=False)
    assert prompt + row["token_ids"] == tokenizer.apply_chat_template(MESSAGES, return_dict=False)[:-1]
    np.testing.assert_allclose(
        row["student_logprobs"], their_logprobs(theirs, prompt, row["token_ids"], size), atol=1e-3
    )


def write_variant(folder, variant):
    """The mixture of experts and the hybrid are written by transformers itself."""
    if variant in tiny.VARIANTS:
        return tiny.write_model(folder, **tiny.VARIANTS[variant])
    sizes = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "initializer_range": 0.15}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": tiny.TURN_END}
    torch.manual_seed(0)
    if variant == "qwen3-moe":
        experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(num_hidden_layers=2, **sizes, **experts))
    else:
        linear = {
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 12,
        }
        rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
        text = sizes | linear | {"num_hidden_layers": 8, "rope_parameters": rope}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        model = transformers.Qwen3_5ForConditionalGeneration(
            transformers.Qwen3_5Config(text_config=text, vision_config=vision)
        )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:  # norms start at a constant, and the decays too fast to test the memory
                weight += 0.2 * torch.randn_like(weight) - 5 * name.endswith("A_log")
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


@pytest.mark.parametrize("variant", [*tiny.VARIANTS, "qwen3-moe", "qwen3.5"])
def test_tiny_models_and_their_exports_equal_transformers(tmp_path, variant):
    folder = write_variant(tmp_path / "m", variant)
    tiny.write_tokenizer(folder, special=tiny.FILLED)
    exported = opd_jax.export(folder, tmp_path / "new", "float32")
    model, vocabulary, random = tiny.load(folder), Vocabulary(264, 264, (263,)), np.random.default_rng(0)
    episodes = [
        Episode(*(random.integers(0, 263, n, np.int32) for n in sizes), False) for sizes in ((200, 150), (1, 9), (7, 1))
    ]
    results = compare(model, model, episodes, vocabulary)
    greedy = Sampler(vocabulary, Sampling(max_new_tokens=20, temperature=0))(model, [episodes[0].prompt])[0]

    def check(theirs):
        for episode, result in zip(episodes, results, strict=True):
            np.testing.assert_allclose(
                result["student_logprobs"], their_logprobs(theirs, episode.prompt, episode.completion), atol=1e-3
            )
        np.testing.assert_allclose(
            greedy.sampler_logprobs, their_logprobs(theirs, greedy.prompt, greedy.completion), atol=1e-3
        )
        prompt = torch.tensor([greedy.prompt.tolist()])
        written = theirs.generate(prompt, attention_mask=prompt >= 0, max_new_tokens=20, eos_token_id=263)
        assert written[0, 200:].tolist() == greedy.completion.tolist()

    check(open_model(folder))
    config = json.loads((exported / "config.json").read_text())
    for unread in ({"rope_parameters"}, {"rope_theta", "rope_scaling"}):  # as transformers 4, then 5, read it
        (exported / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - unread}))
        check(open_model(exported))


@pytest.mark.parametrize("variant", ["qwen3-moe", "qwen3.5"])
def test_gradients_on_packed_rows_equal_transformers(tmp_path, variant):
    folder, random = write_variant(tmp_path / "m", variant), np.random.default_rng(0)
    episodes = [
        Episode(*(random.integers(0, 263, n, np.int32) for n in sizes), False) for sizes in ((30, 50), (2, 9), (7, 1))
    ]
    model, theirs = tiny.load(folder), open_model(folder)
    (batch,) = micro_batches(episodes, [model], 128, 128)
    gradients, _ = accumulate_gradients(
        zero_gradients(model),
        model,
        batch.on_devices,
        None,
        Objective.of("cross_entropy"),
        Vocabulary(264, 264, (263,)),
    )
    for episode in episodes:
        tokens = torch.tensor([[*episode.prompt, *episode.completion]]).long()
        logits = theirs(tokens).logits[0, len(episode.prompt) - 1 : -1]
        (torch.nn.functional.cross_entropy(logits, tokens[0, len(episode.prompt) :], reduction="sum") / 60).backward()

    # Read back as a model's weights, our gradients take transformers' own layout.
    tiny.write_tokenizer(folder, special=tiny.FILLED)
    out = opd_jax.export(folder, tmp_path / "gradients", "float32")
    write_weights(unstack(gradients, len(model.architecture.block)), gradients, out)
    ours = open_model(out).state_dict()
    for name, weight in theirs.named_parameters():
        np.testing.assert_allclose(ours[name], weight.grad, atol=1e-3 * float(weight.grad.abs().max()), err_msg=name)


@pytest.mark.parametrize("variant", ["qwen3-moe", "qwen3.5"])
def test_experts_and_hybrids_train_with_lora_and_export(tmp_path, variant, prompts):
    from peft import PeftModel

    folder = write_variant(tmp_path / "m", variant)
    settings = {"student.model": folder, "teacher.model": folder, "teacher.system_prompt": "S", "data.path": prompts}
    run = tiny.train("distill", tmp_path / "run", settings | {"lora.rank": 4, "optimizer.learning_rate": 2e-3})
    assert max(line["sampler_gap"] for line in run.metrics()) < 1e-4
    merged = opd_jax.export(run.path, tmp_path / "merged", "float32")
    adapter = opd_jax.export(run.path, tmp_path / "adapter", adapter=True)
    bases = [open_model(folder)]
    if variant == "qwen3.5":  # the class that its config names
        bases.append(transformers.Qwen3_5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).eval())
    for theirs in (open_model(merged), *(PeftModel.from_pretrained(base, adapter) for base in bases)):
        assert_scores_equal(run.path, theirs, AutoTokenizer.from_pretrained(merged))


def test_a_trained_export_loads_in_transformers(finished_run, tmp_path):
    out = opd_jax.export(finished_run.path, tmp_path / "out", "float32")
    theirs = open_model(out)
    assert_scores_equal(finished_run.path, theirs, AutoTokenizer.from_pretrained(out))
    assert theirs.generation_config.eos_token_id == [tiny.TURN_END, tiny.END_OF_TEXT]
    for dtype, expected in ((None, torch.float32), ("bfloat16", torch.bfloat16)):
        out = opd_jax.export(finished_run.path, tmp_path / str(dtype), dtype)
        assert AutoModelForCausalLM.from_pretrained(out).dtype == expected


def test_an_exported_adapter_loads_in_peft(distill, tmp_path):
    from peft import PeftConfig, PeftModel

    run = tiny.train("distill", tmp_path / "run", distill | {"lora.rank": 4}).path
    out = opd_jax.export(run, tmp_path / "adapter", adapter=True)
    theirs = PeftModel.from_pretrained(open_model(PeftConfig.from_pretrained(out).base_model_name_or_path), out)
    assert_scores_equal(run, theirs, AutoTokenizer.from_pretrained(out))


@pytest.mark.parametrize("options", [{"target_modules": ["q_proj", "down_proj"]}, {"use_rslora": True}], ids=str)
def test_an_adapter_made_by_peft_is_a_model(teacher, tmp_path, options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    theirs = get_peft_model(open_model(str(teacher)), LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **options))
    theirs.save_pretrained(tmp_path)
    assert_scores_equal(tmp_path, theirs, AutoTokenizer.from_pretrained(teacher))
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    with pytest.raises(opd_jax.UserError, match="use_dora"):
        tiny.load(tmp_path)


@pytest.mark.parametrize("beta", [0.1, 0.5, 0.9])
def test_jsd_equals_trls(beta):
    from trl.experimental.gkd import GKDTrainer

    student, teacher = np.random.default_rng(0).normal(0, 2, (2, 3, 5, 11))
    expected = GKDTrainer.generalized_jsd_loss(
        torch.tensor(student), torch.tensor(teacher), beta=beta, reduction="none"
    )
    np.testing.assert_allclose(
        jsd(jax.nn.log_softmax(student), jax.nn.log_softmax(teacher), beta), expected.sum(-1), rtol=1e-4
    )


@pytest.mark.slow
def test_smollm2_equals_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs, tokenizer = open_model(name), AutoTokenizer.from_pretrained(name)
    assert_scores_equal(name, theirs, tokenizer, size=None)
    inputs = tokenizer.apply_chat_template(MESSAGES[:1], add_generation_prompt=True, return_tensors="pt")
    written = theirs.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    (row,) = opd_jax.sample(name, [MESSAGES[0]["content"]], max_new_tokens=30, temperature=0, dtype="float32")
    assert row["messages"][-1]["content"] == tokenizer.decode(written, skip_special_tokens=True)
