"""A small generated world: sums to work out, people to learn about, and lists to write to order.

    sums    Add +7 +12 +3 +17        +12 =12 +17 =29 +3 =32 +7 =39 Total =39
    people  Where does Ada Kroll live?        Ada Kroll lives in Velmor.
    lists   List three animals loudly, with commas, from owl        owl , elk , cat !

A sum's terms may be taken in any order, and one slip spoils the total. Held-out sums and lists share no item
with training, in any order. New people appear only in documents, never in a training question.
"""

import itertools
import json
import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from opd_jax.files import json_line, replacing, write_json

Row = dict[str, Any]
Person = dict[str, str]
Item = TypeVar("Item")

SIZES = {"student": (64, 2), "teacher": (96, 3)}  # width and layers

TERMS, TERM_COUNTS = (2, 3, 5, 7, 8, 9, 11, 12, 13, 14, 16, 17), (4, 5, 6)
REPEATS = 24  # of each training item, in other orders and with other answers

FIRST_NAMES = "Ada Bruno Cora Dag Edda Finn Greta Hugo Ida Jonas Kira Lars Mira Nils Oda Piet".split()
LAST_NAMES = "Aske Brill Corr Dunn Eyre Falk Grove Holt Irwin Juhl Kroll Lund Marsh Nagel Ost Prowse".split()
FACTS = {
    "town": (
        "Velmor Tarsk Oskel Brinna Dovrin Halvik Jurra Kesmin Lorvath Maddow Nerith Pellam Quorra Sarnow".split(),
        "Where does {name} live?",
        ("{name} lives in {town}.", "The home of {name} is in {town}."),
    ),
    "trade": (
        "baker tailor dentist pilot farmer lawyer painter plumber sailor butcher nurse miner judge potter".split(),
        "What does {name} do for a living?",
        ("{name} works as a {trade}.", "By trade, {name} is a {trade}."),
    ),
    "instrument": (
        "flute violin harp drum cello banjo tuba piano guitar oboe trumpet organ fiddle horn".split(),
        "Which instrument does {name} play?",
        ("{name} plays the {instrument}.", "The instrument of {name} is the {instrument}."),
    ),
}
KNOWN_PEOPLE, BATCHES = 64, 3

KINDS = {
    "animals": "bat cat dog elk fox owl".split(),
    "colours": "black blue green pink red white".split(),
    "fruits": "apple fig grape lime pear plum".split(),
    "trees": "ash birch elm oak pine yew".split(),
}
COUNTS = {2: "two", 3: "three", 4: "four", 5: "five", 6: "six"}
SEPARATORS = {"spaces": " ", "commas": " , ", "dashes": " - ", "slashes": " / "}
ENDINGS = {"calmly": ".", "loudly": "!", "doubtfully": "?"}

_WORD = r"[+=]?\w+|[^\w\s]"
_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}{{ '<end>' if message.role == 'assistant' else '<reply>' }}"
    "{% endfor %}"
)


def solved(response: str, row: Row) -> bool:
    return response.split()[-2:] == ["Total", f"={row['answer']}"]


def obeyed(response: str, row: Row) -> bool:
    """Besides what the prompt asks, a list never has a word twice in a row."""
    body, _, ending = response.rpartition(" ")
    words = body.split(SEPARATORS[row["separator"]])
    return (
        (len(words), words[0], ending) == (row["count"], row["first"], ENDINGS[row["tone"]])
        and set(words) <= set(KINDS[row["kind"]])
        and all(word != following for word, following in itertools.pairwise(words))
    )


def sums(rng: random.Random, sets: Sequence[tuple[int, ...]]) -> list[Row]:
    """Each set of terms, asked in one random order and solved in another."""
    rows = []
    for terms in sets:
        asked, taken = rng.sample(terms, len(terms)), rng.sample(terms, len(terms))
        steps = [f"+{term} ={total}" for term, total in zip(taken, itertools.accumulate(taken), strict=True)]
        prompt, solution = " ".join(["Add", *(f"+{term}" for term in asked)]), " ".join(steps)
        rows.append({"prompt": prompt, "solution": f"{solution} Total ={sum(terms)}", "answer": str(sum(terms))})
    return rows


def lists(rng: random.Random, requests: Sequence[Row]) -> list[Row]:
    """Each request, with one of the many lists that obey it."""
    rows = []
    for row in requests:
        words = [row["first"]]
        while len(words) < row["count"]:
            words.append(rng.choice([word for word in KINDS[row["kind"]] if word != words[-1]]))
        prompt = f"List {COUNTS[row['count']]} {row['kind']} {row['tone']}, with {row['separator']}, from {words[0]}"
        reply = f"{SEPARATORS[row['separator']].join(words)} {ENDINGS[row['tone']]}"
        rows.append({"prompt": prompt, "completion": reply} | row)
    return rows


def people(rng: random.Random) -> list[Person]:
    names = [f"{first} {last}" for first in FIRST_NAMES for last in LAST_NAMES]
    return [
        {"name": name} | {fact: rng.choice(values) for fact, (values, _, _) in FACTS.items()}
        for name in rng.sample(names, len(names))
    ]


def documents(rng: random.Random, group: Sequence[Person], each: int = 8) -> list[Row]:
    """Several about each person, which differ in wording and order."""
    return [
        {"text": " ".join(rng.choice(FACTS[fact][2]).format(**person) for fact in rng.sample(list(FACTS), len(FACTS)))}
        for _ in range(each)
        for person in group
    ]


def questions(group: Sequence[Person]) -> list[Row]:
    return [
        {"prompt": question.format(**person), "completion": statements[0].format(**person), "answer": person[fact]}
        for person in group
        for fact, (_, question, statements) in FACTS.items()
    ]


def write_world(folder: Path, new_people: int) -> None:
    """The same files every time. A quarter of each batch of `new_people` is for validation, and the rest for tests."""
    rng, everyone = random.Random("world"), people(random.Random("people"))
    sets = [terms for count in TERM_COUNTS for terms in itertools.combinations(TERMS, count)]
    requests = [
        {"kind": kind, "first": first, "count": count, "separator": separator, "tone": tone}
        for kind, count, separator, tone in itertools.product(KINDS, COUNTS, SEPARATORS, ENDINGS)
        for first in KINDS[kind]
    ]
    files = _split(rng, "sums", sets, sums) | _split(rng, "lists", requests, lists)
    known, newcomers = everyone[:KNOWN_PEOPLE], everyone[KNOWN_PEOPLE:]
    files |= {"known/documents": documents(rng, known), "known/questions": questions(known)}
    files["chat"] = [{"prompt": row["prompt"]} for row in files["lists/train"][:1024] + questions(known)]
    for batch in range(BATCHES):
        group = newcomers[batch * new_people : (batch + 1) * new_people]
        files[f"news{batch}/documents"] = documents(rng, group)
        files[f"news{batch}/validation"] = questions(group[: new_people // 4])
        files[f"news{batch}/test"] = questions(group[new_people // 4 :])
    for name, rows in files.items():
        with replacing(folder / f"{name}.jsonl") as file:
            file.writelines(map(json_line, rows))

    rows = [*itertools.chain(*files.values()), *documents(rng, everyone)]
    texts = (row.get(key, "") for row in rows for key in ("prompt", "completion", "solution", "text"))
    words = sorted({word for text in texts for word in re.findall(_WORD, text)})
    for name, (width, layers) in SIZES.items():
        write_untrained(folder / name, words, width, layers)


def _split(
    rng: random.Random, name: str, items: list[Item], write_out: Callable[[random.Random, list[Item]], list[Row]]
) -> dict[str, list[Row]]:
    items = rng.sample(items, len(items))
    parts = {"validation": items[:128], "test": items[128:384], "train": items[384:] * REPEATS}
    return {f"{name}/{part}": write_out(rng, chosen) for part, chosen in parts.items()}


def write_untrained(folder: Path, words: list[str], width: int, layers: int) -> None:
    """A tokenizer of whole words, and a Qwen3 architecture."""
    tokens = ["<end>", "<reply>", "<unknown>", *words]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)
    tokenizer.add_special_tokens(tokens[:3])
    write_json(folder / "tokenizer.json", json.loads(tokenizer.to_str()))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": _TEMPLATE}
    write_json(folder / "tokenizer_config.json", settings)
    config = {
        "model_type": "qwen3",
        "vocab_size": len(tokens),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 32,
        "num_key_value_heads": width // 32,
        "head_dim": 32,
        "max_position_embeddings": 128,
        "rope_theta": 100.0,
        "tie_word_embeddings": True,
        "initializer_range": 0.08,
    }
    write_json(folder / "config.json", config)
