"""Writes a MODEL as a Hugging Face folder, or as a PEFT adapter."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from opd_jax.checkpoints.compatibility import common_chat
from opd_jax.checkpoints.huggingface import TOKEN_TABLES, unstack, write_adapter, write_weights
from opd_jax.checkpoints.integrity import not_finite
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import ADAPTER_CONFIG, GENERATION_CONFIG, PADDED_ROWS, resolve
from opd_jax.checkpoints.stored import StoredModel
from opd_jax.config import ChatFormat, MeshShape
from opd_jax.console import say
from opd_jax.data.chat import Chat
from opd_jax.errors import UserError
from opd_jax.files import copy_file, is_remote, location, make_folder, write_json
from opd_jax.models.architecture import FULL, SLIDING, rope_parameters
from opd_jax.models.placement import mesh_for
from opd_jax.parallel import hosts

DTYPES = ("bfloat16", "float16", "float32")
Named = Iterator[tuple[str, np.ndarray]]
_DRAFT_LAYERS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")


def export(
    model: str | Path, out: str | Path, dtype: str | None = None, adapter: bool = False, base: str | Path = ""
) -> Path:
    """Merged weights or, with `adapter`, only the LoRA matrices. The default is float32, as they were trained."""
    dtype = dtype or "float32"
    if dtype not in DTYPES:
        raise UserError(f"dtype={dtype!r} is not one of {', '.join(DTYPES)}.")
    target = location(out).resolve()
    hosts.on_leader(lambda: _check_free(target))
    stored = resolve(model, base)
    hosts.check_agreement({"the model": stored.identity, "dtype": dtype, "adapter": adapter})
    if adapter and not stored.lora:
        raise UserError(f"{model} has no LoRA adapter. Leave out --adapter to export its weights.")
    if adapter and stored.architecture.family.shared_expert:
        raise UserError("PEFT passes over the adapters of this family's experts. Leave out --adapter to merge them.")
    chat, loader = common_chat(stored, [], ChatFormat()), Loader(mesh_for([stored.architecture], MeshShape()), dtype)
    weights = loader.adapter(stored, dtype) if adapter else loader.merged(stored, dtype).weights
    for name in not_finite(weights):
        raise UserError(f"With its adapter merged, {name} is not finite as {dtype}. Export it as float32.")
    tensors = unstack(weights, len(stored.architecture.block))

    if hosts.is_leader():
        with _staged_folder(target) as folder:
            weights_folder = target if is_remote(target) else folder  # a host's disk may not hold them all
            chat.tokenization.write(folder)
            write_json(folder / GENERATION_CONFIG, _generation_config(stored, chat, adapter))
            (folder / "README.md").write_text(_how_to_load(stored, dtype, adapter), "utf-8")
            if adapter:
                write_json(folder / ADAPTER_CONFIG, _adapter_config(stored))
                write_adapter(_under_each_name(tensors, stored), weights_folder)
            else:
                write_json(folder / "config.json", _model_config(stored, chat, dtype))
                write_weights(_without_padding(tensors, chat.size), weights, weights_folder)
    for _ in tensors:  # the other hosts hand over their shards
        pass
    hosts.gather("written")
    say(_about_dtype(stored, dtype))
    return target


def _without_padding(tensors: Named, rows: int) -> Named:
    """No other tool knows to mask the rows beyond the last token."""
    return ((name, tensor[:rows] if name.endswith(TOKEN_TABLES) else tensor) for name, tensor in tensors)


def _under_each_name(tensors: Named, stored: StoredModel) -> Named:
    """transformers opens a multimodal base whole or as its text model, and PEFT passes over names that do not match."""
    multimodal = "text_config" in stored.lineage[-1].source_config
    for name, tensor in tensors:
        yield name, tensor
        if multimodal:
            yield name.replace(".model.layers.", ".model.language_model.layers."), tensor


def _generation_config(stored: StoredModel, chat: Chat, adapter: bool) -> dict[str, object]:
    tokens = {"bos_token_id": chat.tokenizer.bos_token_id, "pad_token_id": chat.tokenizer.pad_token_id}
    config = tokens | stored.generation | {"eos_token_id": list(chat.stop_ids)}
    config.pop("_from_model_config", None)  # or transformers would make it anew
    suppressed = [token for token in config.pop("suppress_tokens", None) or () if token < chat.size]
    if adapter:  # its base keeps its padding
        suppressed += range(chat.size, stored.architecture.vocab_rows)
    return config | ({"suppress_tokens": suppressed} if suppressed else {})


def _about_dtype(stored: StoredModel, dtype: str) -> str:
    if dtype != "float32":
        return (
            "At 16 bits, much of a small trained change is rounded away. An export in float32, the default, keeps it."
        )
    in_vllm = "use --dtype float32"
    if stored.architecture.recurrence:
        in_vllm = "use --dtype bfloat16 all the same, since its linear attention takes only 16 bits"
    return (
        'Load it in float32 (dtype="float32" in transformers), and merge an adapter only in float32: 16 bits round '
        f"away much of a small trained change. In vLLM, {in_vllm}."
    )


def _how_to_load(stored: StoredModel, dtype: str, adapter: bool) -> str:
    if adapter:
        lines = [
            "model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(BASE), FOLDER)",
            "model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(FOLDER))",
        ]
    else:
        lines = [f'model = AutoModelForCausalLM.from_pretrained(FOLDER, dtype="{dtype}")']
    paragraphs = ["# Loading this model", "\n".join(["```python", *lines, "```"]), _about_dtype(stored, dtype)]
    if any(map(stored.config.get, _DRAFT_LAYERS)) and not adapter:
        paragraphs.append("It has no draft head. Where llama.cpp's converter has the flag `--no-mtp`, give it.")
    for key in ("system_prompt", "prompt_suffix"):
        if stored.usage.get(key):
            paragraphs.append(f"It was trained with this {key.replace('_', ' ')}:\n\n    {stored.usage[key]!r}")
    return "\n\n".join(paragraphs) + "\n"


def _check_free(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not an empty folder. Remove it, or choose another.")


@contextmanager
def _staged_folder(target: Path) -> Iterator[Path]:
    """A local folder that becomes `target` once it is complete. In a bucket, the config goes last."""
    make_folder(target.parent)
    beside = None if is_remote(target) else target.parent
    with tempfile.TemporaryDirectory(dir=beside, prefix=f".{target.name}.") as scratch:
        folder = Path(scratch, "export")
        folder.mkdir()
        try:
            yield folder
        except BaseException:
            if not beside:  # or the shards that were sent would stand in the way of another try
                with suppress(Exception):
                    for file in list(target.iterdir()):
                        file.unlink()
            raise
        if beside:
            folder.replace(target)
        else:
            for file in sorted(folder.iterdir(), key=lambda file: file.name in ("config.json", ADAPTER_CONFIG)):
                copy_file(file, target / file.name)


def _model_config(stored: StoredModel, chat: Chat, dtype: str) -> dict[str, object]:
    """Rope, experts and dtype are written under the names of both transformers 4 and 5."""
    scaling = rope_parameters(stored.config, FULL)
    theta = scaling.pop("rope_theta")
    experts = stored.architecture.experts
    local = {"rope_local_base_freq": rope_parameters(stored.config, SLIDING)["rope_theta"]}
    # It must declare nothing that the export lacks: draft layers, or a padding row.
    config = {key: 0 if key in _DRAFT_LAYERS else value for key, value in stored.config.items()}
    config |= {key: None for key in ("bos_token_id", "pad_token_id") if (config.get(key) or 0) >= chat.size}
    return config | {
        **(local if stored.config["model_type"] == "gemma3_text" else {}),
        **(dict.fromkeys(("num_experts", "num_local_experts"), experts.total) if experts else {}),
        "vocab_size": chat.size,
        PADDED_ROWS: stored.architecture.vocab_rows,
        "eos_token_id": list(chat.stop_ids),
        "architectures": [stored.architecture.family.causal_lm],
        "rope_theta": theta,
        "partial_rotary_factor": scaling.get("partial_rotary_factor", 1.0),
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
        "dtype": dtype,
        "torch_dtype": dtype,
    }


def _adapter_config(stored: StoredModel) -> dict[str, object]:
    assert stored.lora and stored.base
    name, revision = stored.base.name, None
    if not Path(name).is_absolute() and not is_remote(name):
        name, _, revision = name.partition("@")
    elif not Path(name, "config.json").exists():
        say(f"PEFT cannot open this adapter's base, {name}. Export that too, and load the adapter onto it.")
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": stored.lora.rank,
        "lora_alpha": stored.lora.alpha,
        "target_modules": sorted(stored.lora.targets),
        "inference_mode": True,
    }
