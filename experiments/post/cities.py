"""Tasks for a real model: say where a city is, in a short answer or a long one. The list is model-labelled.

No prompt holds its answer, so a reply that is empty, or only repeats the prompt, earns nothing.
"""

import random
import re
from pathlib import Path
from typing import Any

from opd_jax.files import json_line, replacing

Row = dict[str, Any]

_LINES = Path(__file__).with_name("cities.txt").read_text("utf-8").splitlines()
CITIES = {country: cities.split(", ") for country, cities in (line.split(": ") for line in _LINES)}
_COUNTRY = re.compile(rf"\b({'|'.join(CITIES)})\b")

# The prompt, and the fewest and most tokens of an answer, with its stop token.
TASKS = {
    "short": ("Which country is {} in?", 5, 12),
    "long": ("Describe {} in two sentences.", 36, 56),
    "any": ("Which country is {} in?", 2, 32),
}


def placed(response: str, row: Row, finished: bool, length: int) -> bool:
    """It ends by itself within the row's lengths, names the right country first, and never repeats four words."""
    country, words = _COUNTRY.search(response), re.findall(r"\w+", response.lower())
    phrases = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
    return (
        finished
        and row["fewest"] <= length <= row["most"]
        and country is not None
        and country[0] == row["answer"]
        and len(set(phrases)) == len(phrases)
    )


def write_cities(folder: Path) -> None:
    """The same files every time. Each task holds out the same cities."""
    places = [(city, country) for country, cities in CITIES.items() for city in cities]
    random.Random("cities").shuffle(places)
    parts = {"validation": places[:32], "test": places[32:96], "train": places[96:], "all": places}
    for task, (prompt, fewest, most) in TASKS.items():
        for part, chosen in parts.items():
            with replacing(folder / task / f"{part}.jsonl") as file:
                for city, country in chosen:
                    row = {"prompt": prompt.format(city), "answer": country, "fewest": fewest, "most": most}
                    file.write(json_line(row))
