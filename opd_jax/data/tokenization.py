"""A model's tokenizer, chat template and stop tokens, and how those of several models are reconciled."""

import base64
import functools
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from opd_jax.errors import UserError
from opd_jax.files import read_json, write_json

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
)
TEMPLATE_FILE = "chat_template.jinja"
SENTENCEPIECE_FILE = "tokenizer.model"


@dataclass(frozen=True)
class Tokenization:
    """Plain values, so that a checkpoint can carry them. The files are kept as they came."""

    files: dict[str, str]
    template: str
    stop_ids: tuple[int, ...]
    # In base64. Only other tools read it, such as llama.cpp's converter, so it is in no fingerprint.
    sentencepiece: str = field(default="", repr=False)

    @classmethod
    def read(cls, folder: Path, config: Mapping[str, Any]) -> Self:
        """The stop tokens are all that the tokenizer, `config` and the generation config name."""
        files = {name: (folder / name).read_text("utf-8-sig") for name in TOKENIZER_FILES if (folder / name).exists()}
        if not {"tokenizer.json", "vocab.json"} & files.keys():
            raise UserError("it has no tokenizer.json.")
        tokenizer = _load_tokenizer(tuple(files.items()))
        if "tokenizer.json" not in files and (folder / "config.json").exists():
            # A class supplies the rules that such files lack, and the model's type may overrule the declared one.
            model_type = json.dumps({"model_type": read_json(folder / "config.json").get("model_type")})
            for_model = _load_tokenizer((*files.items(), ("config.json", model_type)))
            if type(for_model) is not type(tokenizer):
                files["tokenizer.json"] = for_model.backend_tokenizer.to_str()
        template = tokenizer.chat_template or ""
        if (folder / TEMPLATE_FILE).exists():
            template = (folder / TEMPLATE_FILE).read_text("utf-8-sig")
        generation = folder / "generation_config.json"
        stop_ids: list[int] = []
        for ids in (
            tokenizer.eos_token_id,
            read_json(generation).get("eos_token_id") if generation.exists() else None,
            config.get("eos_token_id"),
        ):
            stop_ids += [ids] if isinstance(ids, int) else ids or []
        template = template["default"] if isinstance(template, dict) else template
        pieces = (folder / SENTENCEPIECE_FILE).read_bytes() if (folder / SENTENCEPIECE_FILE).exists() else b""
        return cls(files, template, tuple(dict.fromkeys(stop_ids)), base64.b64encode(pieces).decode())

    def write(self, folder: Path) -> None:
        """For transformers 4 and 5 alike, under the one class that takes tokenizer.json as it is."""
        files = {"tokenizer.json": self.tokenizer.backend_tokenizer.to_str()} | self.files
        for name, text in files.items():
            (folder / name).write_text(text, "utf-8")
        (folder / TEMPLATE_FILE).write_text(self.template, "utf-8")

        config = json.loads(self.files.get("tokenizer_config.json", "{}"))
        config.pop("auto_map", None)
        if self.sentencepiece:
            (folder / SENTENCEPIECE_FILE).write_bytes(base64.b64decode(self.sentencepiece))
            # Those who read that file look here for the tokens that it lacks.
            added = json.loads(files["tokenizer.json"])["added_tokens"]
            config["added_tokens_decoder"] = {str(token.pop("id")): token for token in added}
        if isinstance(config.get("extra_special_tokens"), list):  # 4 takes only a mapping under this name
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        config |= self.tokenizer.special_tokens_map  # which the declared class may have supplied
        config |= {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "add_prefix_space": _adds_prefix_space(self.tokenizer.backend_tokenizer),
            "chat_template": self.template,  # servers differ in which of the two places they read
        }
        write_json(folder / "tokenizer_config.json", config)

    @property
    def tokenizer(self) -> Any:
        return _load_tokenizer(tuple(self.files.items()))

    def with_template_defaults(self, arguments: Mapping[str, Any]) -> Self:
        """Writes the arguments into the template, so that a checkpoint or export is prompted as it was trained."""
        for name in arguments:
            if not name.isidentifier() or name not in self.template:
                raise UserError(f"The chat template has no argument {name}. Check its spelling, or leave it out.")
        lines = (
            f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n" for name, value in arguments.items()
        )
        return replace(self, template="".join(lines) + self.template)


def _adds_prefix_space(tokenizer: Tokenizer) -> bool:
    """Some do it in the normaliser, and others in the pre-tokenizer."""
    text = tokenizer.normalizer.normalize_str("a") if tokenizer.normalizer else "a"
    words = tokenizer.pre_tokenizer.pre_tokenize_str(text) if tokenizer.pre_tokenizer else [(text, None)]
    return words[0][0] != "a"


@functools.lru_cache(maxsize=8)
def _load_tokenizer(files: tuple[tuple[str, str], ...]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files:
            if name in (*TOKENIZER_FILES, "config.json"):
                Path(folder, name).write_text(text, "utf-8")
        # A model's own class would replace the rules in tokenizer.json with those that it was written for.
        loader = PreTrainedTokenizerFast if "tokenizer.json" in dict(files) else AutoTokenizer
        try:
            return loader.from_pretrained(folder, trust_remote_code=False, split_special_tokens=False)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise UserError(f"its tokenizer cannot be loaded: {error}") from error
