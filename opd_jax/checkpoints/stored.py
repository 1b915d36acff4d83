"""A model that has been found but not loaded."""

import functools
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from opd_jax.data.tokenization import Tokenization
from opd_jax.errors import UserError
from opd_jax.fingerprints import checksum
from opd_jax.models.architecture import FULL, Architecture, Lora, read_architecture, rope_parameters
from opd_jax.models.model import Weights, WeightShapes

_WITHOUT_EFFECT = ("transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype")


class ServedModel(NamedTuple):
    """Its weights are behind a server, so it may be of any family."""

    name: str
    tokenization: Tokenization
    url: str


@dataclass(frozen=True)
class StoredModel:
    name: str  # pinned: an absolute path, RUN@STEP or HUB_ID@COMMIT
    fingerprint: str  # changes when the weights do
    config: dict[str, Any]  # Hugging Face's, normalised
    tokenization: Tokenization
    read: Callable[[WeightShapes], Weights]  # only the adapter, if there is a base
    lora: Lora | None = None
    base: "StoredModel | None" = None
    source_config: dict[str, Any] = field(default_factory=dict)  # as its file has it
    generation: dict[str, Any] = field(default_factory=dict)  # generation_config.json, kept for exports alone
    usage: dict[str, Any] = field(default_factory=dict)  # see usage.py
    checkpoint: tuple[Path, int] | None = None  # its run and step

    @functools.cached_property
    def architecture(self) -> Architecture:
        return read_architecture(self.config)

    @property
    def config_fingerprint(self) -> str:
        """Of the file, since what transformers fills in changes with its version."""
        described = {key: value for key, value in self.source_config.items() if key not in _WITHOUT_EFFECT}
        return checksum([json.dumps(described, sort_keys=True)])

    @property
    def identity(self) -> str:
        """Changes with all that decides what the model computes."""
        return checksum(
            [self.fingerprint, self.config_fingerprint, self.lora and self.lora.scale, self.base and self.base.identity]
        )

    @property
    def lineage(self) -> list["StoredModel"]:
        return [self, *(self.base.lineage if self.base else [])]

    def with_yarn(self, factor: float) -> Self:
        rope, by_kind = rope_parameters(self.config, FULL), self.config["rope_parameters"]
        if factor < 1 or rope["rope_type"] not in ("default", "yarn"):
            raise UserError(f"YaRN needs a factor of at least 1, and cannot replace {rope['rope_type']} rope scaling.")
        original = {"original_max_position_embeddings": self.config["max_position_embeddings"]}
        rope = original | rope | {"rope_type": "yarn", "factor": factor}
        return replace(
            self, config=self.config | {"rope_parameters": by_kind | {FULL: rope} if FULL in by_kind else rope}
        )

    def metadata(self) -> dict[str, Any]:
        """What a checkpoint must carry for `resolve` to open it."""
        return {
            "fingerprint": self.fingerprint,
            "config": self.config,
            "tokenization": asdict(self.tokenization),
            "lora": self.lora and asdict(self.lora) | {"targets": sorted(self.lora.targets)},
            "base": self.base and {"name": self.base.name, "fingerprint": self.base.fingerprint},
            "generation": self.generation,
            "usage": self.usage,
        }
