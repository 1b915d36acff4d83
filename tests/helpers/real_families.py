"""Lowers each family's programs for a TPU, and names their kernels in JSON. Two layers are enough."""

import json
import re
import sys
from pathlib import Path

import jax

import opd_jax
from experiments.benchmark.random_models import OLMO3_7B, QWEN3_5_9B, QWEN3_8B, QWEN3_30B_A3B
from opd_jax.studies.programs import sampling_programs, updating_programs
from tests.helpers.pod import as_on_tpu, models_on


def sized(family, vocabulary, width, inner, heads, kv_heads, **others):
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner}
    return {"model_type": family, "num_attention_heads": heads, "num_key_value_heads": kv_heads} | sizes | others


SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"layer_types": ["full_attention", "linear_attention"]}  # prefill skips the last layer's attention
EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
MODELS = [
    sized("llama", 128256, 4096, 14336, 32, 8),  # Llama 3.1 8B
    sized("smollm3", 128256, 2048, 11008, 16, 4),
    sized("mistral", 32000, 4096, 14336, 32, 8, sliding_window=4096),
    OLMO3_7B | SLIDING,
    sized("gemma3_text", 262208, 3840, 15360, 16, 8, head_dim=256, sliding_window=1024, **SLIDING),  # 12B
    sized("qwen2", 152064, 3584, 18944, 28, 4),  # Qwen2.5-7B
    QWEN3_8B,
    QWEN3_30B_A3B,
    QWEN3_5_9B | LINEAR,
    QWEN3_5_9B | LINEAR | EXPERTS | {"model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_key_value_heads": 2},
]


def kernels_of(model, folder, kind):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model | {"num_hidden_layers": 2, "max_position_embeddings": 32768}))
    settings = {"student.model": str(folder), "teacher.model": str(folder), "mesh.tensor": 2, "sampling.tensor": 4}
    config = opd_jax.load_config("reasoning", settings)
    plan = opd_jax.plan(config, f"{kind}:4")
    with as_on_tpu(kind):
        models = models_on(jax.devices(), config, plan)
        programs = sampling_programs(config, models, plan.sampler.shape) | updating_programs(
            config, models, plan.row_length
        )
        texts = {x: programs[x].lower(lowering_platforms=("tpu",)).as_text() for x in ("prefill", "decode", "update")}
    kernels = r"ragged_paged_attention|splash_mha_(?:dkv|dq)|(?<=@)tgmm"
    return {name: sorted(set(re.findall(kernels, text))) for name, text in texts.items()}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    print(json.dumps({x["model_type"]: kernels_of(x, Path(sys.argv[1], x["model_type"]), "v6e") for x in MODELS}))
