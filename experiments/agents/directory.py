"""A task of several dependent lookups. "Ann boss mentor home" asks where the mentor of Ann's boss lives.

Each row has a directory of its own, so no answer can be remembered, and no lookup made before the last has returned.
"""

import json
import random
import re
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.utils import get_json_schema

from opd_jax.files import json_line, replacing, write_json

PEOPLE = ["Ann", "Bob", "Cy", "Dee", "Eve", "Flo", "Gus", "Hal", "Ida", "Joe", "Kim", "Lev", "Max", "Ned", "Ola", "Pia"]
CITIES = ["Oslo", "Lima", "Rome", "Doha", "Kyiv", "Bern", "Suva", "Riga"]
SIZES = {"train": 4096, "validation": 128, "test": 256}


class Directory:
    def reset(self, seed: int, **row: Any) -> None:
        chance = random.Random(seed)
        self._bosses, self._mentors = ({name: chance.choice(PEOPLE) for name in PEOPLE} for _ in range(2))
        self._homes = {name: chance.choice(CITIES) for name in PEOPLE}

    def boss(self, person: str) -> str:
        """Who a person works for.

        Args:
            person: A first name.
        """
        return self._bosses[person]

    def mentor(self, person: str) -> str:
        """Who taught a person.

        Args:
            person: A first name.
        """
        return self._mentors[person]

    def home(self, person: str) -> str:
        """The city where a person lives.

        Args:
            person: A first name.
        """
        return self._homes[person]


def correct(response: str, row: dict[str, Any], finished: bool) -> bool:
    return finished and response == row["answer"]


def problem(seed: int) -> dict[str, Any]:
    """Two to four lookups, with a conversation that solves it."""
    chance, directory = random.Random(f"question {seed}"), Directory()
    directory.reset(seed)
    found, tools = chance.choice(PEOPLE), [*chance.choices(["boss", "mentor"], k=chance.randint(1, 3)), "home"]
    messages: list[dict[str, Any]] = [{"role": "user", "content": " ".join([found, *tools])}]
    for tool in tools:
        messages.append(
            {"role": "assistant", "content": "", "tool_calls": [{"name": tool, "arguments": {"person": found}}]}
        )
        found = getattr(directory, tool)(found)
        messages.append({"role": "tool", "content": found})
    schemas = [get_json_schema(method) for method in (directory.boss, directory.home, directory.mentor)]
    return {
        "messages": [*messages, {"role": "assistant", "content": found}],
        "tools": schemas,
        "seed": seed,
        "answer": found,
    }


# Calls are Qwen3's JSON, and the fixed parts of one are single tokens.
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
_CONTROLS = ["<unknown>", "<end>", "<user>", "<assistant>", "<tool>"]
_WORDS = ['<tool_call>{"name": "', '", "arguments": {"person": "', '"}}</tool_call>', "boss", "mentor", "home", "error"]


def write_world(folder: Path) -> None:
    """The problems, and a config and tokenizer for each of two sizes of model."""
    first = 0
    for name, size in SIZES.items():
        with replacing(folder / f"{name}.jsonl") as file:
            file.writelines(json_line(problem(seed)) for seed in range(first, first + size))
        first += size
    words = _WORDS + PEOPLE + CITIES
    tokenizer = Tokenizer(models.WordLevel({token: id for id, token in enumerate(_CONTROLS + words)}, "<unknown>"))
    pattern = "|".join(re.escape(word) for word in words)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(_CONTROLS)
    for name, (width, layers) in {"student": (32, 2), "teacher": (64, 3)}.items():
        config = {"model_type": "llama", "vocab_size": 40, "hidden_size": width, "intermediate_size": 2 * width}
        config |= {"num_hidden_layers": layers, "num_attention_heads": 4, "max_position_embeddings": 128}
        write_json(folder / name / "config.json", config | {"rope_theta": 100.0, "initializer_range": 0.08})
        write_json(folder / name / "tokenizer.json", json.loads(tokenizer.to_str()))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": _TEMPLATE}
        write_json(folder / name / "tokenizer_config.json", settings)
