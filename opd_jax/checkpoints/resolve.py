"""Finds what a MODEL names, and reads everything about it except its weights."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import filelock
import huggingface_hub
import jax
from upath import UPath

from opd_jax.caches import pruned_cache
from opd_jax.checkpoints import store
from opd_jax.checkpoints.huggingface import ADAPTER_FILE, INDEX_FILE, SINGLE_FILE, Tensors
from opd_jax.checkpoints.integrity import not_finite
from opd_jax.checkpoints.run import Run, sweep_runs
from opd_jax.checkpoints.scores import best_checkpoint
from opd_jax.checkpoints.stored import ServedModel, StoredModel
from opd_jax.checkpoints.usage import usage_in_format_1
from opd_jax.console import console
from opd_jax.data.tokenization import SENTENCEPIECE_FILE, TEMPLATE_FILE, TOKENIZER_FILES, Tokenization
from opd_jax.errors import DivergedError, UserError
from opd_jax.files import copy_file, is_remote, location, read_json
from opd_jax.fingerprints import checksum
from opd_jax.hub import hub_error
from opd_jax.models.architecture import Architecture, Lora, fp8_block, normalise_config, read_architecture
from opd_jax.models.initialise import random_weights
from opd_jax.models.model import Weights, WeightShapes

ADAPTER_CONFIG, GENERATION_CONFIG = "adapter_config.json", "generation_config.json"
PADDED_ROWS = "padded_vocab_size"  # in an export's config: the rows that its tables had, with padding
_SMALL_FILES = ["config.json", GENERATION_CONFIG, ADAPTER_CONFIG, INDEX_FILE]
_SMALL_FILES += [TEMPLATE_FILE, SENTENCEPIECE_FILE, *TOKENIZER_FILES]
_UNSUPPORTED_PEFT = (
    *("use_dora", "use_qalora", "lora_bias", "fan_in_fan_out", "modules_to_save", "rank_pattern", "alpha_pattern"),
    *("layers_to_transform", "layer_replication", "trainable_token_indices", "alora_invocation_tokens"),
)


class _Chain(NamedTuple):
    """The way from an adapter down to its base."""

    above: tuple[str, ...] = ()
    moved_base: StoredModel | None = None


def resolve(model: str | Path, base: str | Path = "") -> StoredModel:
    """A hub id (with an optional @REVISION), a Hugging Face folder, a PEFT adapter, a run, RUN@STEP or RUN@best.

    `base` is where an adapter's base is now.
    """
    moved = resolve(base) if base else None
    stored = _resolve(str(model), _Chain(moved_base=moved))
    if moved and not stored.base:
        raise UserError(f"{model} has no LoRA adapter, and so no base. Leave out --base.")
    if moved and not any(each is moved for each in stored.lineage):
        raise UserError(f"The adapter of {model} was trained on other weights than those of --base {base}.")
    return stored


def _resolve(name: str, chain: _Chain) -> StoredModel:
    if name in chain.above:
        raise UserError(f"{name} is its own base model.")
    chain = chain._replace(above=(*chain.above, name))
    stem, _, version = name.rpartition("@") if "@" in name and not location(name).exists() else (name, "", "")
    path = location(stem).resolve()
    try:
        if not stem or path.is_file():
            raise UserError("give a hub id, or the folder that holds config.json.")
        if Run(path).exists or ((path / "checkpoints").is_dir() and not (path / "config.json").exists()):
            stored = _from_run(path, version, chain)
        elif path.parent.name == "checkpoints" and (path / "metadata").is_dir():
            stored = _from_run(path.parent.parent, path.name, chain)
        elif version == "best" and (runs := sweep_runs(path)):
            run, step = best_checkpoint(runs)
            stored = _from_run(run.path, str(step), chain)
        elif is_remote(path):
            stored = _from_bucket(path, chain)
        elif path.is_dir() and not version:
            stored = _from_folder(path, str(path), chain)
        elif version == "best" and path.is_dir():
            raise UserError("only a run or a sweep has a best checkpoint, and this folder holds no run.")
        elif re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", stem):
            stored = _from_hub(stem, version, chain)
        else:
            raise UserError(
                f"only a run has steps, such as @{version}." if path.is_dir() else "there is no such folder."
            )
        _ = stored.architecture
    except UserError as error:
        raise UserError(f"Cannot use the model {name}: {error}") from error
    return replace(stored, read=functools.partial(_read_finite, stored))


def _read_finite(stored: StoredModel, targets: WeightShapes) -> Weights:
    weights = stored.read(targets)
    for name in not_finite(weights):
        raise DivergedError(
            f"Cannot use the model {stored.name}: as {weights[name].dtype}, its {name} is not all finite."
        )
    return weights


def resolve_architecture(model: str) -> Architecture:
    """Needs only a config.json, in a folder or on the hub; any other MODEL will do too."""
    file = _config_file(model, ["config.json"])
    return read_architecture(normalise_config(read_json(file))) if file else resolve(model).architecture


def resolve_untrained(model: str, seed: int) -> StoredModel:
    """Random weights for a config.json with a tokenizer beside it, or in place of those of any other MODEL."""
    if file := _config_file(model, _SMALL_FILES):
        try:
            config = normalise_config(read_json(file))
            tokenization = Tokenization.read(file.parent, config)
        except UserError as error:
            raise UserError(f"Cannot use the model {model}: {error}") from error
    else:
        trained = resolve(model)
        config, tokenization = trained.config, trained.tokenization
    read = functools.partial(random_weights, read_architecture(config), config["initializer_range"], seed)
    described = {key: value for key, value in config.items() if key != "transformers_version"}
    fingerprint = checksum([json.dumps(described, sort_keys=True), tokenization, seed])
    return StoredModel(f"{model} (untrained)", fingerprint, config, tokenization, read)


def resolve_served(model: str | Path, url: str) -> ServedModel:
    """Reads only the tokenizer, the template and the stop tokens."""
    file = _config_file(str(model), _SMALL_FILES)
    if not file:
        return ServedModel(str(model), resolve(model).tokenization, url)
    config = read_json(file)
    try:
        return ServedModel(str(model), Tokenization.read(file.parent, config.get("text_config", {}) | config), url)
    except UserError as error:
        raise UserError(f"Cannot use the model {model}: {error}") from error


def _config_file(model: str, files: list[str]) -> Path | None:
    """Hugging Face's config.json, if `model` is that file, its folder, or a hub id. Fetches only `files`."""
    path = location(model)
    if not path.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        path = _download(model, "", files)
    file = path if path.suffix == ".json" else path / "config.json"
    return file if file.is_file() and "model_type" in read_json(file) else None


def _from_run(run: Path, version: str, chain: _Chain) -> StoredModel:
    steps = store.saved_steps(run)
    if version == "best":
        version = str(best_checkpoint([Run(run)])[1])
    if not steps or (version and version not in map(str, steps)):
        raise UserError(f"the run has no such checkpoint. Its saved steps: {', '.join(map(str, steps)) or 'none'}.")
    step = int(version or steps[-1])
    metadata = store.read_metadata(run, step)
    tokenization, lora, base = metadata["tokenization"], None, None
    if metadata["lora"]:
        lora = Lora(**metadata["lora"] | {"targets": frozenset(metadata["lora"]["targets"])})
        base = _base(metadata["base"]["name"], metadata["base"]["fingerprint"], chain)
        tokenization.setdefault("sentencepiece", base.tokenization.sentencepiece)  # earlier releases did not keep it
    return StoredModel(
        name=f"{run}@{step}",
        fingerprint=metadata["fingerprint"],
        config=metadata["config"],
        tokenization=Tokenization(**tokenization | {"stop_ids": tuple(tokenization["stop_ids"])}),
        read=functools.partial(store.restore, run, step, "weights"),
        lora=lora,
        base=base,
        source_config=metadata["config"],
        generation=metadata.get("generation", base.generation if base else {}),
        usage=metadata["usage"] if "usage" in metadata else usage_in_format_1(Run(run).record),
        checkpoint=(run, step),
    )


def _base(name: str, pin: str, chain: _Chain) -> StoredModel:
    """`pin` is the fingerprint of the weights that the adapter was trained on. PEFT's files have none."""
    moved = chain.moved_base
    if moved and pin in ("", moved.fingerprint):
        return moved
    try:
        base = _resolve(name, chain)
        if pin not in ("", base.fingerprint):
            raise UserError("It was trained on other weights than those now there.")
    except UserError as error:
        if moved:
            raise UserError(f"its adapter was trained on other weights than those of --base {moved.name}.") from error
        raise UserError(f"its adapter's base was {name}. If that has moved, give it as --base. {error}") from error
    return base


def _download(hub_id: str, revision: str, files: list[str]) -> Path:
    large = console.is_terminal and any(file.endswith(".safetensors") for file in files)
    try:
        with nullcontext() if large else huggingface_hub.utils.disable_progress_bars():
            return Path(huggingface_hub.snapshot_download(hub_id, revision=revision or None, allow_patterns=files))
    except huggingface_hub.errors.GatedRepoError as error:
        raise UserError(
            f"{hub_id} is gated. Accept its terms on the hub, and set HF_TOKEN to that account's."
        ) from error
    except Exception as error:  # the hub client and the network each have errors of their own
        reason = str(error).strip().partition("\n")[0]
        advice = f"Check the name, the network and HF_TOKEN. ({reason})"
        raise hub_error(f"there is no such folder, and the hub did not serve {hub_id}. {advice}", error) from None


def _from_hub(hub_id: str, revision: str, chain: _Chain) -> StoredModel:
    folder = _download(hub_id, revision, _SMALL_FILES)
    name = f"{hub_id}@{folder.name}"

    def fetch(files: list[str]) -> Path:
        """A pod's hosts have small disks and need only a part each, so they read from the hub in place."""
        if jax.process_count() > 1 and not all((folder / file).exists() for file in files):
            return cast(Path, UPath(f"hf://{name}"))
        return _download(hub_id, folder.name, files)

    return _from_folder(folder, name, chain, fetch)


def _from_bucket(path: Path, chain: _Chain) -> StoredModel:
    """The small files are copied into a cache, under a name that changes when any file does. Weights stay there."""
    if not path.is_dir():
        raise UserError("there is no such folder.")
    files = {file.name: file.stat().as_info() for file in path.iterdir() if file.is_file()}  # type: ignore[attr-defined]
    contents = sorted((name, info["size"], info.get("crc32c") or info["mtime"]) for name, info in files.items())
    folder = pruned_cache("models") / hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)

    with filelock.FileLock(folder / ".lock"):
        for name in files.keys() & set(_SMALL_FILES) - {file.name for file in folder.iterdir()}:
            copy_file(path / name, folder / ".partial")
            (folder / ".partial").rename(folder / name)
    return _from_folder(folder, str(path), chain, lambda _: path)


def _from_folder(
    folder: Path, name: str, chain: _Chain, fetch: Callable[[list[str]], Path] | None = None
) -> StoredModel:
    """If the weights are not in `folder`, `fetch` says where those files can be read."""

    def tensors(files: list[str], block: tuple[int, ...] = (), together: bool = False) -> Tensors:
        home = fetch(files) if fetch else folder
        listed = {file.name for file in home.iterdir()} if is_remote(home) else set()  # one request for all of them
        if missing := [file for file in files if file not in listed and not (home / file).exists()]:
            raise UserError(f"{missing[0]} is missing. Only safetensors weights are read.")
        return Tensors([home / file for file in files], block, together)

    if (folder / ADAPTER_CONFIG).exists():
        return _from_adapter(folder, name, tensors([ADAPTER_FILE]), chain)
    if not (folder / "config.json").exists():
        raise UserError("the folder has no config.json, adapter_config.json or checkpoints. For a sweep, add @best.")
    source = read_json(folder / "config.json")
    config = normalise_config({key: value for key, value in source.items() if key != PADDED_ROWS})
    padding = max(0, source.get(PADDED_ROWS, 0) - config["vocab_size"])  # put back, so that the tables shard evenly
    config["vocab_size"] += padding
    architecture = read_architecture(config)
    sharded = (folder / INDEX_FILE).exists() and not (folder / SINGLE_FILE).exists()
    files = sorted(set(read_json(folder / INDEX_FILE)["weight_map"].values())) if sharded else [SINGLE_FILE]

    def read(targets: WeightShapes) -> Weights:
        try:
            return tensors(files, fp8_block(source), together=True).read(targets, len(architecture.block), padding)
        except UserError as error:
            raise UserError(f"Cannot use the model {name}: {error}") from error

    fingerprint = folder.name if fetch else tensors(files).fingerprint()
    tokenization, generation = Tokenization.read(folder, config), _generation_config(folder)
    return StoredModel(name, fingerprint, config, tokenization, read, source_config=source, generation=generation)


def _generation_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).exists() else {}


def _from_adapter(folder: Path, name: str, tensors: Tensors, chain: _Chain) -> StoredModel:
    peft = read_json(folder / ADAPTER_CONFIG)
    # Some initialisations, such as PiSSA, also change the base's weights.
    supported = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, False, "gaussian")}
    for key, value in peft.items():
        if (key in _UNSUPPORTED_PEFT and value) or value not in supported.get(key, [value]):
            raise UserError(f"the adapter setting {key}={value!r} is not implemented.")
    if not peft.get("base_model_name_or_path"):
        raise UserError(f"{ADAPTER_CONFIG} does not give base_model_name_or_path.")
    base = _base("@".join(filter(None, [peft["base_model_name_or_path"], peft.get("revision")])), "", chain)
    alpha = peft["lora_alpha"] * (math.sqrt(peft["r"]) if peft.get("use_rslora") else 1)
    lora = Lora(peft["r"], alpha, frozenset(tensor.split(".")[-3] for tensor in tensors.by_name))
    own = Tokenization.read(folder, base.config) if (folder / "tokenizer_config.json").exists() else base.tokenization
    stop_ids = tuple(dict.fromkeys(own.stop_ids + base.tokenization.stop_ids))
    return replace(
        base,
        name=name,
        fingerprint=tensors.fingerprint(),
        tokenization=replace(own, template=own.template or base.tokenization.template, stop_ids=stop_ids),
        read=functools.partial(tensors.read, period=len(base.architecture.block)),
        lora=lora,
        base=base,
        generation=base.generation | _generation_config(folder),
        checkpoint=None,
    )
