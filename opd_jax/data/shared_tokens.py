"""Whether another model can read the student's token ids, and adding its chat tokens to the student's tokenizer."""

import json
from dataclasses import replace

from opd_jax.data.tokenization import Tokenization
from opd_jax.errors import UserError


def reads_same_ids(student: Tokenization, teacher: Tokenization) -> bool:
    """Whether the teacher has each of the student's tokens at the same id, apart from a token for padding."""
    lacking = student.tokenizer.get_vocab().keys() - teacher.tokenizer.get_vocab().keys()
    padding = {student.tokenizer.pad_token} - {student.tokenizer.eos_token}
    return lacking <= padding and _first_difference(student, teacher) is None


def check_same_ids(first: Tokenization, second: Tokenization, first_name: str, second_name: str) -> None:
    if token := _first_difference(first, second):
        ours, theirs = (each.tokenizer.get_vocab().get(token, "missing") for each in (first, second))
        raise UserError(
            f"The tokenizers differ: the token {token!r} is {ours} in {first_name} and {theirs} in {second_name}. "
            "Choose models that share a tokenizer."
        )


def _first_difference(first: Tokenization, second: Tokenization) -> str | None:
    """An added token that only one of them has is no difference, unless the other gives its id to another token."""
    differing = []
    for one, other in ((first, second), (second, first)):
        added, theirs = one.tokenizer.get_added_vocab(), other.tokenizer.get_vocab()
        taken = set(theirs.values())
        for token, index in one.tokenizer.get_vocab().items() - theirs.items():
            if token not in added or token in theirs or index in taken:
                differing.append((index, token))
    return min(differing)[1] if differing else None


def with_chat_tokens(student: Tokenization, owner: Tokenization) -> Tokenization:
    """The student's tokenizer, with what the template of `owner` needs: its added tokens, and its names for them.

    A base model may lack <|im_start|>. Its padding rows become those tokens' rows.
    """
    ours, theirs = student.tokenizer, owner.tokenizer
    named = {
        name: token
        for name, token in theirs.special_tokens_map.items()
        if (name == "eos_token" or name in owner.template) and token != ours.special_tokens_map.get(name)
    }
    lacking = theirs.get_added_vocab().keys() - ours.get_vocab().keys()
    if not named and not lacking:
        return student
    description, other = (json.loads(each.backend_tokenizer.to_str()) for each in (ours, theirs))
    description["added_tokens"] += [token for token in other["added_tokens"] if token["content"] in lacking]
    config = json.loads(student.files.get("tokenizer_config.json", "{}")) | ours.special_tokens_map | named
    config.pop("added_tokens_decoder", None)  # tokenizer.json has them all
    files = {name: text for name, text in student.files.items() if name != "special_tokens_map.json"}
    return replace(
        student, files=files | {"tokenizer.json": json.dumps(description), "tokenizer_config.json": json.dumps(config)}
    )
