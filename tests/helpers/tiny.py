"""Tiny random models in Hugging Face's format, written without opd_jax or PyTorch, and small helpers."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import opd_jax

HELPERS = Path(__file__).parent
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role[0] }}{{ message.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>a{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
FILLED = [*SPECIAL, *(f"<|{number}|>" for number in range(5))]  # leaves the 264 rows no padding
END_OF_TEXT, TURN_START, TURN_END = 256, 257, 258
TOKENS = 259  # every byte, then SPECIAL

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
SHORT = {"original_max_position_embeddings": 128}
VARIANTS = {
    "llama": {},
    "llama-biased": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    "llama3": {"rope_scaling": LLAMA3 | SHORT, "rope_theta": 5e5},
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e6},
    "qwen2-yarn": {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0} | SHORT},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": False},
    "qwen3-yarn": {
        "model_type": "qwen3",
        "head_dim": 16,
        "rope_parameters": YARN | SHORT | {"rope_theta": 1e6, "attention_factor": 1.3, "beta_fast": 16.0},
    },
}
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    **{"vocab_size": 264, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 16},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 12, "eos_token_id": TURN_END},
}


def write_tokenizer(folder, template=CHATML, eos="<|im_end|>", special=SPECIAL, swap=None, bos=None):
    vocabulary = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    if swap:
        vocabulary[swap[0]], vocabulary[swap[1]] = vocabulary[swap[1]], vocabulary[swap[0]]
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos, "pad_token": eos}
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
        config["bos_token"] = bos
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | ({"chat_template": template} if template else {}))
    )


def write_model(folder, seed=0, tokenizer=None, **changes):
    folder = Path(folder)
    folder.mkdir(parents=True)
    config = {
        "model_type": "llama",
        "vocab_size": 264,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "eos_token_id": None,
    } | changes
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, **(tokenizer or {}))

    width, inner, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    dim = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    matrices = {
        **{"self_attn.q_proj": (queries, width), "self_attn.k_proj": (keys, width), "self_attn.v_proj": (keys, width)},
        **{"self_attn.o_proj": (width, queries), "mlp.down_proj": (width, inner)},
        **{"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)},
    }
    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    norms |= {"self_attn.q_norm": dim, "self_attn.k_norm": dim} if family == "qwen3" else {}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}.weight": (size,) for name, size in norms.items()}
        for name, shape in matrices.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if config.get("attention_bias") or (family == "qwen2" and name[-6] in "qkv"):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    random = np.random.default_rng(seed)
    tensors = {name: random.normal("norm" in name, 0.15, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_untrained(folder, config, **tokenizer):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, **tokenizer)
    return folder


def edit_weights(folder, edit):
    tensors = {name: np.array(tensor) for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def conversation(*contents, system=None):
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": content} for index, content in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + messages


# Most tests use these sizes, so that they share compiled programs.
SMALL = {
    "steps": 2,
    "dtype": "float32",
    "deterministic": True,
    "batch.prompts": 4,
    "batch.samples_per_prompt": 4,
    "batch.micro_tokens": 128,
    "sampling.max_new_tokens": 8,
    "optimizer.learning_rate": 1e-2,
}


def train(name, workdir, settings):
    return opd_jax.train(opd_jax.load_config(name, SMALL | settings), workdir)


def flags(settings):
    return [f"--config.{key}={value}" for key, value in (SMALL | settings).items()]


def load(model, dtype="float32", mesh=None, **kernels):
    from opd_jax.checkpoints.load import Loader
    from opd_jax.checkpoints.resolve import resolve
    from opd_jax.kernels.table import Kernels
    from opd_jax.parallel.mesh import make_mesh

    return Loader(mesh or make_mesh(), dtype, Kernels(deterministic=True, **kernels)).student(resolve(model), None, 0)


def chat_of(student, *teachers, **settings):
    from opd_jax.checkpoints.compatibility import common_chat
    from opd_jax.checkpoints.resolve import resolve
    from opd_jax.config import ChatFormat

    return common_chat(resolve(student), [resolve(teacher) for teacher in teachers], ChatFormat.read(settings))


def weights_of(model):
    return {name: np.asarray(weight) for name, weight in load(model).weights.items()}


def real_weights_of(model):
    """Without the padding rows, which an export drops."""
    return {
        name: weight if name.startswith("block.") else weight[:TOKENS] for name, weight in weights_of(model).items()
    }


def without_times(metrics):
    """The sampler's `busy_share` follows how long tools take."""
    return [{key: line[key] for key in line if "second" not in key and key != "busy_share"} for line in metrics]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Stepper:
    """A run's step and state, without the loop around them."""

    def __init__(self, name, settings):
        from opd_jax.runs.setup import assemble, set_up

        self.setup = set_up(opd_jax.load_config(name, SMALL | settings))
        self.step, self.state = assemble(self.setup)

    def __call__(self, number):
        self.state, outcome = self.step(self.state, number)
        self.statistics = [outcome.statistics_of(example) for example in outcome.examples]
        return self.step.metrics(self.state, outcome, list(self.setup.config.sources)), outcome.examples


CALL = '<tool_call>{"name": "find", "arguments": {}}</tool_call>'
WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role[0] }}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>a{% endif %}"
)


def write_caller(folder):
    """Trains `folder`/run to call a tool once or twice. The whole call is one token."""
    model = write_model(folder / "model", tokenizer={"template": WITH_TOOLS})
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens([CALL])
    tokenizer.save(str(model / "tokenizer.json"))

    tools = [{"type": "function", "function": {"name": "find", "description": "", "parameters": {}}}]
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "find", "arguments": {}}]}
    rows = []
    for secret in "xyz":
        for calls in (1, 2):
            messages = [*conversation("Q?"), *[call, {"role": "tool", "content": secret}] * calls]
            rows.append({"messages": [*messages, {"role": "assistant", "content": secret}], "tools": tools})
    settings = {"student.model": model, "data.path": write_rows(folder / "sft.jsonl", rows), "steps": 50}
    train("sft", folder / "run", settings | {"batch.prompts": 6})
    write_rows(folder / "prompts.jsonl", [{"prompt": "Q", "secret": secret} for secret in "xyzxyz"])
    return folder
