"""Models with random weights and a made-up tokenizer, for machines with no hub."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from opd_jax.checkpoints.huggingface import stacked_axes, tensor_names, write_weights
from opd_jax.config import MeshShape
from opd_jax.files import json_line, write_json
from opd_jax.models.architecture import normalise_config, read_architecture
from opd_jax.models.initialise import random_weights
from opd_jax.models.model import Model, is_matrix
from opd_jax.models.placement import job_for, kernels_for, mesh_for
from opd_jax.parallel.mesh import abstract_mesh
from opd_jax.parallel.storage import to_storage

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8}
QWEN3_0_6B = _QWEN3 | {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "tie_word_embeddings": True,
}
QWEN3_8B = _QWEN3 | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
}
QWEN3_30B_A3B = _QWEN3 | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
QWEN3_5_9B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
OLMO3_7B = {
    "model_type": "olmo3",
    "vocab_size": 100278,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}
SMALL = {
    "model_type": "llama",
    "vocab_size": 8192,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
MODELS = {
    "8B": QWEN3_8B,
    "0.6B": QWEN3_0_6B,
    "30B-A3B": QWEN3_30B_A3B,
    "3.5-9B": QWEN3_5_9B,
    "olmo3-7B": OLMO3_7B,
    "small": SMALL,
}


def with_layers(config: dict, layers: int) -> dict:
    """0 leaves it whole."""
    return config | {"num_hidden_layers": layers or config["num_hidden_layers"]}


def random_model(config: dict) -> Model:
    """In bfloat16, drawn on the devices."""
    spec = read_architecture(normalise_config(config))
    mesh = mesh_for([spec], MeshShape())
    model = Model({}, spec, None, "bfloat16", mesh, kernels_for([spec], job_for([spec], "bfloat16"), mesh))
    weights = random_weights(spec, 0.02, 0, model.shapes("bfloat16"))
    return replace(model, frozen={name: to_storage(weights.pop(name)) for name in list(weights)})


def write_random_model(config: dict, folder: Path) -> Path:
    """Uses no device, so that the contenders have theirs to themselves."""
    spec = read_architecture(normalise_config(config))
    config = normalise_config(config) | {
        "eos_token_id": 0,
        "bos_token_id": None,
        "pad_token_id": 0,
        "dtype": "bfloat16",
    }
    write_json(folder / "config.json", config)
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(spec.vocab_rows)}, "w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.content }} w2 {% endfor %}"
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "w0",
        "pad_token": "w0",
        "chat_template": template,
    }
    write_json(folder / "tokenizer_config.json", settings)

    shapes = Model({}, spec, None, "bfloat16", abstract_mesh()).shapes("bfloat16")
    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype("bfloat16")

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for name, names in tensor_names(shapes, len(spec.block)).items():
            shape = shapes[name].shape[stacked_axes(name) :]
            values = np.resize(noise, shape) if is_matrix(name) else np.ones(shape, "bfloat16")
            yield from ((tensor, values) for tensor in names)

    write_weights(tensors(), shapes, folder)
    return folder


def write_random_prompts(path: Path, count: int, length: int = 96) -> Path:
    words = np.random.default_rng(0).integers(3, 200, (count, length))
    rows = ({"messages": [{"role": "user", "content": " ".join(f"w{word}" for word in row)}]} for row in words)
    path.write_text("".join(map(json_line, rows)))
    return path
