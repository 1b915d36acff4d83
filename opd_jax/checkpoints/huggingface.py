"""Reads and writes weights as Hugging Face and PEFT safetensors, where each layer has tensors of its own."""

import functools
import hashlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from safetensors import SafetensorError
from safetensors.numpy import save_file

from opd_jax.checkpoints.stored_forms import SCALES, as_the_decoder_has_them
from opd_jax.checkpoints.weight_files import FLOATS, FP8, Rows, open_tensors, reading_ahead, share_of
from opd_jax.errors import TemporaryError, UserError
from opd_jax.files import staged, write_json
from opd_jax.models.model import Weights, WeightShapes
from opd_jax.parallel import hosts
from opd_jax.parallel.assemble import assemble
from opd_jax.parallel.storage import to_storage

ADAPTER_FILE = "adapter_model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
TOKEN_TABLES = _EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_SHARD_BYTES = 4 << 30
_UNUSED = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector)\.|mtp\.")  # for images, and a draft head
_TEXT_MODEL = re.compile(r"(?<=model\.)language_model\.|^language_model\.")  # within a multimodal one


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

    def __init__(self, files: Sequence[Path], fp8_block: tuple[int, ...] = (), together: bool = False):
        """`together` says that all hosts are opening them."""
        stored = open_tensors(files, together)
        self._stored = {_TEXT_MODEL.sub("", name): x for name, x in stored.items() if not _UNUSED.match(name)}
        self.by_name = as_the_decoder_has_them(self._stored, fp8_block)

    def fingerprint(self) -> str:
        """A hash of the first and last row of every tensor: quick, and changed by any training."""
        digest = hashlib.sha256()
        floats = {name: x for name, x in self._stored.items() if x.shape and x.dtype in (*FLOATS, FP8)}
        with reading_ahead({x: range(x.shape[0]) for x in floats.values()}):  # of remote files, only an adapter has one
            for name, tensor in sorted(floats.items()):
                count = 1 if len(tensor.shape) > 1 else tensor.shape[0]
                digest.update(name.encode() + tensor[:count].tobytes() + tensor[tensor.shape[0] - count :].tobytes())
        return digest.hexdigest()[:16]

    def read(self, targets: WeightShapes, period: int, padding: int = 0) -> Weights:
        """Each host reads an equal run of the files, and the devices exchange the parts. All hosts must take part.

        `period` is the number of layers in a block. The token tables gain `padding` rows of zeros.
        """
        has_tied_copy = _EMBEDDING in targets and _HEAD not in targets and _HEAD in self.by_name
        if has_tied_copy:
            targets = {**targets, _HEAD: targets[_EMBEDDING]}
        names = tensor_names(targets, period)
        shapes = {name: x.shape[stacked_axes(name) :] for name, x in targets.items()}
        shapes |= {name: (shapes[name][0] - padding, shapes[name][1]) for name in TOKEN_TABLES if name in shapes}
        self._check({tensor: shapes[name] for name in targets for tensor in names[name]})

        share = self._own_share([tensor for tensors in names.values() for tensor in tensors])
        with ExitStack() as stack:
            hosts.together(lambda: stack.enter_context(reading_ahead(share)))
            weights = {name: self._read_one(names[name], stacked_axes(name), x, share) for name, x in targets.items()}
        if has_tied_copy and not jnp.array_equal(weights.pop(_HEAD), weights[_EMBEDDING]):
            raise UserError(
                f"the weights hold a tensor that the config does not describe: {_HEAD}. "
                "It differs from the embedding; to use it, set tie_word_embeddings to false in config.json."
            )
        return weights

    def _own_share(self, names: list[str]) -> Rows:
        needed = {self.by_name[name].source for name in names}
        share = share_of([x for x in self._stored.values() if x in needed], jax.process_index(), jax.process_count())
        scales = (self._stored.get(name + SCALES) for name, x in self._stored.items() if x in share)
        return share | {x: range(x.shape[0]) for x in scales if x}

    def _read_one(self, names: list[str], stacked: int, target: jax.ShapeDtypeStruct, share: Rows) -> jax.Array:
        layer_shape = target.shape[stacked > 0 :]
        layers: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(layer_shape, target.dtype))
        for place, name in zip(np.ndindex(target.shape[:stacked]), names, strict=True):
            tensor = self.by_name[name]
            if rows := tensor.rows_within(share.get(tensor.source, range(0))):
                layer = layers[place[0] if stacked else 0]
                with np.errstate(over="ignore"):  # the caller refuses what is not finite
                    layer[place[1:]][rows.start : rows.stop] = tensor[rows.start : rows.stop]
        return assemble(layers, target, stacked > 0)

    def _check(self, expected: dict[str, tuple[int, ...]]) -> None:
        for name, shape in expected.items():
            if name not in self.by_name:
                raise UserError(f"the tensor {name} is missing from the weights.")
            if (found := tuple(self.by_name[name].shape)) != shape:
                raise UserError(f"the tensor {name} has shape {found}, but the config implies {shape}.")
            if (dtype := self.by_name[name].dtype) not in FLOATS:
                raise UserError(
                    f"the tensor {name} is {dtype}; of quantised weights, only FP8 in blocks is implemented."
                )
        for name in sorted(self.by_name.keys() - expected.keys()):
            if not name.endswith("rotary_emb.inv_freq"):
                raise UserError(f"the weights hold a tensor that the config does not describe: {name}.")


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
    with staged(file) as local:
        local.touch()
        mode = local.stat().st_mode  # safetensors makes its files private, whatever the umask
        try:
            save_file(tensors, local, metadata={"format": "pt"})
        except SafetensorError as error:
            raise TemporaryError(f"Cannot write the weights: {error}") from error
        local.chmod(mode)


def write_weights(tensors: Iterator[tuple[str, np.ndarray]], shapes: Mapping[str, Any], folder: Path) -> None:
    """Writes one file, or shards and their index. One shard at a time is in memory and, for a bucket, on the disk.

    The `shapes` of the weights that the tensors come from tell beforehand how many shards there will be.
    """
    sizes = []
    for name, x in shapes.items():
        stacked = stacked_axes(name)
        sizes += [math.prod(x.shape[stacked:]) * x.dtype.itemsize] * math.prod(x.shape[:stacked])
    _, counts = np.unique((np.cumsum(sizes) - sizes) // _SHARD_BYTES, return_counts=True)

    files: dict[str, str] = {}
    total = 0
    for number, count in enumerate(counts, 1):
        file = SINGLE_FILE if len(counts) == 1 else f"model-{number:05}-of-{len(counts):05}.safetensors"
        shard = dict(itertools.islice(tensors, count))
        _save(shard, folder / file)
        files |= dict.fromkeys(shard, file)
        total += sum(tensor.nbytes for tensor in shard.values())
        del shard
    if len(counts) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": files})
