"""A model's tokenizer, chat template and stop tokens, and how those of several models are reconciled."""

import functools
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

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


@dataclass(frozen=True)
class Tokenization:
    """Plain values, so that a checkpoint can carry them. The files are kept as they came."""

    files: dict[str, str]
    template: str
    stop_ids: tuple[int, ...]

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
        return cls(
            files, template["default"] if isinstance(template, dict) else template, tuple(dict.fromkeys(stop_ids))
        )

    def write(self, folder: Path) -> None:
        """For transformers 4 and 5 alike, under the one class that takes tokenizer.json as it is."""
        files = {"tokenizer.json": self.tokenizer.backend_tokenizer.to_str()} | self.files
        for name, text in files.items():
            (folder / name).write_text(text, "utf-8")
        (folder / TEMPLATE_FILE).write_text(self.template, "utf-8")

        config = json.loads(self.files.get("tokenizer_config.json", "{}"))
        config.pop("auto_map", None)
        if isinstance(config.get("extra_special_tokens"), list):  # 4 takes only a mapping under this name
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        config |= self.tokenizer.special_tokens_map  # which the declared class may have supplied
        config |= {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "add_prefix_space": getattr(self.tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", False),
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
