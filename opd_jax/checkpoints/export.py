"""Writes a MODEL as a Hugging Face folder, or as a PEFT adapter."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opd_jax.checkpoints.compatibility import common_chat
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import ADAPTER_CONFIG, StoredModel, resolve
from opd_jax.config import ChatFormat, MeshShape
from opd_jax.console import say
from opd_jax.errors import UserError
from opd_jax.files import copy_file, is_remote, location, make_folder, write_json
from opd_jax.models.architecture import FAMILIES
from opd_jax.models.huggingface import unstack, write_adapter, write_weights
from opd_jax.parallel import hosts

DTYPES = ("bfloat16", "float16", "float32")


def export(model: str | Path, out: str | Path, dtype: str | None = None, adapter: bool = False) -> Path:
    """Merged weights, in bfloat16 by default; or with `adapter`, only the LoRA matrices, in float32 by default."""
    dtype = dtype or ("float32" if adapter else "bfloat16")
    if dtype not in DTYPES:
        raise UserError(f"dtype={dtype!r} is not one of {', '.join(DTYPES)}.")
    target = location(out).resolve()
    hosts.on_leader(lambda: _check_free(target))
    stored = resolve(model)
    if adapter and not stored.lora:
        raise UserError(f"{model} has no LoRA adapter. Leave out --adapter to export its weights.")
    chat, loader = common_chat(stored, [], ChatFormat()), Loader.suited_to([stored], MeshShape(), dtype)
    weights = loader.adapter(stored, dtype) if adapter else loader.merged(stored, dtype).weights
    tensors = unstack(weights, len(stored.architecture.block))

    if hosts.is_leader():
        with _staged_folder(target) as folder:
            chat.tokenization.write(folder)
            stops = {"eos_token_id": list(chat.stop_ids)}
            tokens = {"bos_token_id": chat.tokenizer.bos_token_id, "pad_token_id": chat.tokenizer.pad_token_id}
            write_json(folder / "generation_config.json", stops | tokens)
            if adapter:
                write_json(folder / ADAPTER_CONFIG, _adapter_config(stored))
                write_adapter(tensors, folder)
            else:
                write_json(folder / "config.json", _model_config(stored, dtype) | stops)
                write_weights(tensors, folder)
            for file in folder.glob("*.safetensors"):  # safetensors makes its files private, whatever the umask
                shutil.copymode(folder / "generation_config.json", file)
    for _ in tensors:  # the other hosts hand over their shards
        pass
    hosts.gather("written")
    return target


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
        yield folder
        if beside:
            folder.replace(target)
        else:
            for file in sorted(folder.iterdir(), key=lambda file: file.name in ("config.json", ADAPTER_CONFIG)):
                copy_file(file, target / file.name)


def _model_config(stored: StoredModel, dtype: str) -> dict[str, object]:
    """Rope and dtype are written under the names of both transformers 4 and 5."""
    scaling = dict(stored.config["rope_parameters"])
    theta = scaling.pop("rope_theta")
    return stored.config | {
        "architectures": [FAMILIES[stored.config["model_type"]]],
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
