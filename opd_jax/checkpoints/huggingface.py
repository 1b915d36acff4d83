"""Reads and writes weights as Hugging Face and PEFT safetensors, where each layer has tensors of its own."""

import functools
import hashlib
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from upath import UPath

from opd_jax.checkpoints.remote_weights import RemoteFile
from opd_jax.checkpoints.stored_forms import FP8, as_the_decoder_has_them
from opd_jax.errors import UserError
from opd_jax.files import is_remote, write_json
from opd_jax.models.model import Weights, WeightShapes
from opd_jax.parallel.storage import to_storage

ADAPTER_FILE = "adapter_model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
TOKEN_TABLES = ("embed_tokens.weight", "lm_head.weight")
_SHARD_BYTES = 4 << 30
_UNUSED = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector)\.|mtp\.")  # for images, and a draft head
_TEXT_MODEL = re.compile(r"(?<=model\.)language_model\.|^language_model\.")  # within a multimodal one
_FLOATS = ("F32", "BF16", "F16")


def stacked_axes(name: str) -> int:
    """The leading axes, over repeats and experts, along which a weight is separate tensors in a file."""
    return name.startswith("block.") + (".experts." in name)


def tensor_names(shapes: Mapping[str, Any], period: int) -> dict[str, list[str]]:
    """For each weight, the names of its tensors in row-major order."""
    names = {}
    for name, weight in shapes.items():
        if not name.startswith("block."):
            names[name] = [name if name.startswith("lm_head.") else f"model.{name}"]
            continue
        _, place, rest = name.split(".", 2)
        pattern = (
            f"base_model.model.model.layers.{{}}.{rest}.weight" if ".lora_" in name else f"model.layers.{{}}.{rest}"
        )
        names[name] = [
            pattern.replace(".experts.", ".experts.{}.").format(repeat * period + int(place), *expert)
            for repeat, *expert in np.ndindex(weight.shape[: stacked_axes(name)])
        ]
    return names


class Tensors:
    """The tensors of some safetensors files. Opening them reads only their headers."""

    def __init__(self, files: Sequence[Path], fp8_block: tuple[int, ...] = ()):
        self._stored: dict[str, Any] = {}
        for file in files:
            try:
                opened: Any = RemoteFile(file) if is_remote(file) else safe_open(file, framework="numpy")
            except (SafetensorError, OSError, ValueError) as error:
                raise UserError(f"cannot read {file.name} ({error}). Download or copy it again.") from error
            by_ranges = functools.cache(functools.partial(RemoteFile, UPath(file)))  # safetensors cannot give NumPy FP8
            for name in opened.keys():  # noqa: SIM118
                tensor = opened.get_slice(name)
                if not _UNUSED.match(name):
                    self._stored[_TEXT_MODEL.sub("", name)] = (
                        by_ranges().get_slice(name) if tensor.get_dtype() == FP8 else tensor
                    )
        self.slices = as_the_decoder_has_them(self._stored, fp8_block)

    def fingerprint(self) -> str:
        """A hash of the first and last row of every tensor: quick, and changed by any training."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._stored.items()):
            if (shape := tensor.get_shape()) and tensor.get_dtype() in (*_FLOATS, FP8):
                count = 1 if len(shape) > 1 else shape[0]
                digest.update(name.encode() + tensor[:count].tobytes() + tensor[shape[0] - count :].tobytes())
        return digest.hexdigest()[:16]

    def read(self, targets: WeightShapes, period: int, padding: int = 0) -> Weights:
        """Each device's shard is read straight from the file.

        `period` is the number of layers in a block. The token tables gain `padding` rows of zeros.
        """
        names = tensor_names(targets, period)
        shapes = {name: x.shape[stacked_axes(name) :] for name, x in targets.items()}
        shapes |= {name: (shapes[name][0] - padding, shapes[name][1]) for name in TOKEN_TABLES if name in shapes}
        self._check({tensor: shapes[name] for name in targets for tensor in names[name]})

        return {name: self._read_one(names[name], stacked_axes(name), target) for name, target in targets.items()}

    def _read_one(self, tensors: list[str], stacked: int, target: jax.ShapeDtypeStruct) -> jax.Array:
        """Reads only the tensors, and of each only the rows, that this host's devices hold; and those once."""
        indices = target.sharding.addressable_devices_indices_map(target.shape)
        spans: dict[Any, tuple[Any, ...]] = {
            device: tuple(map(operator.getitem, map(range, target.shape), index)) for device, index in indices.items()
        }
        shards = {span: np.zeros(tuple(map(len, span)), target.dtype) for span in spans.values()}
        for place, tensor in zip(np.ndindex(target.shape[:stacked]), tensors, strict=True):
            wanted = [span for span in shards if all(map(operator.contains, span, place))]
            first = min((span[stacked].start for span in wanted), default=0)
            last = min(max((span[stacked].stop for span in wanted), default=0), self.slices[tensor].get_shape()[0])
            if first >= last:
                continue
            rows = self.slices[tensor][first:last]
            for span in wanted:
                own, *others = span[stacked:]
                part = rows[
                    (slice(own.start - first, own.stop - first), *(slice(axis.start, axis.stop) for axis in others))
                ]
                at = tuple(index - axis.start for index, axis in zip(place, span, strict=False))
                with np.errstate(over="ignore"):  # the caller refuses what is not finite
                    shards[span][(*at, slice(len(part)))] = part  # the rest is padding
        arrays = [jax.device_put(shards[span], device) for device, span in spans.items()]
        return jax.make_array_from_single_device_arrays(target.shape, target.sharding, arrays)

    def _check(self, expected: dict[str, tuple[int, ...]]) -> None:
        for name, shape in expected.items():
            if name not in self.slices:
                raise UserError(f"the tensor {name} is missing from the weights.")
            if (found := tuple(self.slices[name].get_shape())) != shape:
                raise UserError(f"the tensor {name} has shape {found}, but the config implies {shape}.")
            if (dtype := self.slices[name].get_dtype()) not in _FLOATS:
                raise UserError(
                    f"the tensor {name} is {dtype}; of quantised weights, only FP8 in blocks is implemented."
                )
        for name in sorted(self.slices.keys() - expected.keys()):
            if not (name.endswith("rotary_emb.inv_freq") or self._is_tied_copy(name)):
                untie = " It differs from the embedding; to use it, set tie_word_embeddings to false in config.json."
                hint = untie if name == "lm_head.weight" else ""
                raise UserError(f"the weights hold a tensor that the config does not describe: {name}.{hint}")

    def _is_tied_copy(self, name: str) -> bool:
        embedding = "model.embed_tokens.weight"
        if name != "lm_head.weight" or embedding not in self.slices:
            return False
        head, table = self.slices[name], self.slices[embedding]
        rows = head.get_shape()[0]
        spans = (slice(first, min(first + 4096, rows)) for first in range(0, rows, 4096))
        return head.get_shape() == table.get_shape() and all(np.array_equal(head[span], table[span]) for span in spans)


def unstack(weights: Weights, period: int) -> Iterator[tuple[str, np.ndarray]]:
    """Fetches one layer's share of one weight at a time. All hosts must take part."""
    for name, tensors in tensor_names(weights, period).items():
        weight, stacked = weights[name], stacked_axes(name)
        fetch = _fetcher(NamedSharding(weight.sharding.mesh, PartitionSpec()))  # type: ignore[attr-defined]
        layers = (
            np.asarray(fetch(weight, index).addressable_data(0))
            for index in (range(len(weight)) if stacked else [None])
        )
        parts = (part for layer in layers for part in (layer if stacked == 2 else [layer]))
        yield from zip(tensors, parts, strict=True)


@functools.cache
def _fetcher(everywhere: NamedSharding) -> Callable[[jax.Array, int | None], jax.Array]:
    return jax.jit(
        lambda weight, index: weight if index is None else to_storage(weight)[index].view(weight.dtype),
        out_shardings=everywhere,
    )


def write_adapter(tensors: Iterator[tuple[str, np.ndarray]], folder: Path) -> None:
    _save(dict(tensors), folder / ADAPTER_FILE)


def _save(tensors: dict[str, np.ndarray], file: Path) -> None:
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"Cannot write the weights: {error}") from error


def write_weights(tensors: Iterator[tuple[str, np.ndarray]], folder: Path) -> None:
    """Writes one file, or shards and their index. One shard is in memory at a time."""
    total = 0

    def shard_of(item: tuple[str, np.ndarray]) -> int:
        nonlocal total
        total += item[1].nbytes
        return (total - item[1].nbytes) // _SHARD_BYTES

    shards = []
    for number, items in itertools.groupby(tensors, shard_of):
        shard = dict(items)
        _save(shard, folder / f"{number}.part")
        shards.append((folder / f"{number}.part", list(shard)))
        del shard
    files: dict[str, str] = {}
    for number, (part, names) in enumerate(shards, 1):
        file = SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        part.rename(folder / file)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": files})
