"""Aligning two tokenisations of one reply, on bytes."""

import json
import random
import unicodedata
from itertools import accumulate
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from opd_jax.data.batch import Episode
from opd_jax.data.chat import Chat
from opd_jax.data.tokenization import Tokenization
from opd_jax.errors import UserError
from opd_jax.teachers.alignment import NONE, Aligner
from opd_jax.teachers.spelling import Spelling

CORPUS = ["The eggs cost 123 dollars, and the hens cost 123.", "naïve café <think> 数学 the thinking hens"] * 9
WORDS = [
    *CORPUS[0].split(),
    " ",
    " ",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "<think>",
    "</think>",
    "2048",
    "e\u0301",
    "ﬁ",
    "Å",
]
RANGES = [(0x20, 0x7F), (0xA0, 0x250), (0x300, 0x500), (0x3040, 0x3100), (0x4E00, 0x5000), (0x1F600, 0x1F650)]


def chat_of(tokenizer, stop):
    config = json.dumps({"eos_token": stop})
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": config}
    return Chat(Tokenization(files, "", (tokenizer.token_to_id(stop),)), tokenizer.get_vocab_size())


def byte_level(size=330, normalizer=None, digits=False, added=()):
    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(individual_digits=True)] * digits + [pre_tokenizers.ByteLevel(False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.normalizer = normalizer
    tokenizer.add_special_tokens(["<|end|>", "<|start|>"])
    tokenizer.add_tokens(list(added))
    return chat_of(tokenizer, "<|end|>")


def byte_fallback():
    """As Llama 2's: a space goes before the text, and is written as a mark."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator(CORPUS[:1], trainers.BpeTrainer(vocab_size=60, show_progress=False))
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(pair) for pair in model["merges"]], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["</s>"])
    return chat_of(tokenizer, "</s>")


def random_text(draw):
    parts = [
        draw.choice(WORDS) if draw.random() < 0.7 else chr(draw.randrange(*draw.choice(RANGES))) for _ in range(30)
    ]
    return "".join(parts)


def spell(spelling, ids):
    return b"".join(spelling.table[token] for token in ids)


def align(student, teacher, reply, prompts=("Hi", "Hi"), context=4096):
    """Each of the student's tokens with the teacher's that starts with it, and all that the teacher reads."""
    aligner = Aligner(student, teacher, context)
    ids = student.encode(reply).tolist() if isinstance(reply, str) else reply
    completion = np.array([*ids, student.stop_ids[0]])
    theirs, places, *_ = aligner(
        Episode(student.encode(prompts[0]), completion, True, None, teacher.encode(prompts[1]))
    )
    found = [None if place == NONE else aligner.theirs.table[theirs.completion[place]] for place in places]
    pairs = [(aligner.ours.table[token], piece) for token, piece in zip(completion, found, strict=True)]
    return pairs, spell(aligner.theirs, [*theirs.prompt, *theirs.completion])


def check_random_texts(student, teacher, count, lossless=True):
    """With `lossless`, the teacher keeps any NFC text as it is, so the alignment can be found by counting bytes."""
    aligner, draw, aligned, exact = Aligner(student, teacher, 4096), random.Random(0), [], 0
    for number in range(count):
        text = unicodedata.normalize("NFC", random_text(draw)) if number % 2 else random_text(draw)
        ids = student.encode(text).tolist()
        if number % 5 == 0:  # a student may sample anything
            ids[3:3] = [draw.randrange(200, student.size - 30) for _ in range(3)]
        episode = Episode(np.array([9]), np.array([*ids, student.stop_ids[0]]), True, None, np.array([9]))
        theirs, places, *_ = aligner(episode)
        data, read = spell(aligner.ours, ids), theirs.completion[:-1].tolist()
        starts = list(accumulate((len(aligner.ours.table[token]) for token in ids), initial=0))
        assert places[-1] == len(read) and not set(read) & set(teacher.stop_ids)
        assert np.all(np.diff(places[places != NONE]) > 0)
        for start, place in zip(starts[:-1], places[:-1], strict=True):
            assert place == NONE or data.startswith(aligner.theirs.table[read[place]], start)
        if spell(aligner.theirs, read) == data:
            boundaries = list(accumulate((len(aligner.theirs.table[token]) for token in read), initial=0))
            assert places.tolist() == [boundaries.index(at) if at in boundaries else NONE for at in starts]
            assert teacher.decode(read) == data.decode(errors="replace") or number % 5 == 0
            exact += 1
        aligned += (places != NONE).tolist()
    assert exact >= 0.4 * count or not lossless
    assert np.mean(aligned) > 0.3


@pytest.fixture(scope="module")
def small():
    return {
        "words": byte_level(),
        "digits": byte_level(digits=True, added=["<think>", "</think>"]),
        "bytes": byte_level(256),
        "normalising": byte_level(normalizer=normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])),
        "fallback": byte_fallback(),
    }


@pytest.mark.parametrize("ours", ["words", "bytes", "fallback"])
@pytest.mark.parametrize("theirs", ["digits", "fallback", "normalising"])
def test_random_text_aligns(small, ours, theirs):
    check_random_texts(small[ours], small[theirs], 40, lossless=theirs != "normalising")


def test_digits_that_are_grouped_differently(small):
    pairs, _ = align(small["digits"], small["words"], "The 123")
    assert pairs == [(b"The", b"The"), (b" ", b" 123"), (b"1", None), (b"2", None), (b"3", None), (b"<|end|>",) * 2]
    pairs, _ = align(small["words"], small["digits"], "The 123.")
    assert pairs[1:3] == [(b" 123", b" "), (b".", b".")]
    aligner = Aligner(small["words"], small["digits"], 99)
    assert aligner.is_shared(small["words"].encode("The 123.<|end|>")).tolist() == [True, False, True, True]


def test_a_character_split_across_tokens_and_invalid_bytes(small):
    ids = Spelling(small["bytes"].tokenizer, 256).ids
    data = " 数学".encode() + b"\xff the\xe6\x95"
    pairs, read = align(small["bytes"], small["words"], [ids[bytes([byte])] for byte in data])
    assert read == b"Hi" + data + b"<|end|>"
    expected = [" 数学".encode(), *[None] * 6, b"\xff", b" the", None, None, None, b"\xe6", b"\x95", b"<|end|>"]
    assert [theirs for _, theirs in pairs] == expected
    pairs, _ = align(small["bytes"], small["fallback"], "数")
    assert pairs == [(b"\xe6",) * 2, (b"\x95",) * 2, (b"\xb0",) * 2, (b"<|end|>", b"</s>")]


def test_text_that_a_normaliser_changes_is_unscored_and_the_rest_is_not(small):
    pairs, read = align(small["words"], small["normalising"], " eggs ﬁ e\u0301e hens")
    assert read.decode() == "hi eggs fi ée hens<|end|>"
    assert [ours for ours, theirs in pairs if theirs] == [b" eggs", b" ", b" ", b"e", b" hens", b"<|end|>"]


@pytest.mark.parametrize("teacher_opens", ["", "<think>\n"])
@pytest.mark.parametrize("student_opens", [False, True])
def test_the_teacher_reads_one_think_tag_whoever_wrote_it(small, student_opens, teacher_opens):
    opened, reply = ("<think>\n", "The hens</think>") if student_opens else ("", "<think>\nThe hens</think>")
    pairs, read = align(small["words"], small["digits"], reply, ("Hi" + opened, "Ho" + teacher_opens))
    assert read == b"Ho<think>\nThe hens</think><|end|>"
    assert {(b"The", b"The"), (b" hens", b" hens"), (b"<", b"</think>")} <= set(pairs)


def test_a_control_token_stays_one_and_its_spelling_stays_text(small):
    student, ids = small["bytes"], Spelling(small["bytes"].tokenizer, 256).ids
    reply = [*student.encode("<|start|>"), *(ids[bytes([byte])] for byte in b"<|end|>")]
    pairs, _ = align(student, small["words"], reply)
    assert pairs[:2] == [(b"<|start|>",) * 2, (b"<", b"<")]


def test_what_lies_beyond_the_teachers_context_is_unscored(small):
    pairs, read = align(small["words"], small["bytes"], "The eggs cost", context=7)
    assert read == b"HiThe eg"
    assert [theirs for _, theirs in pairs] == [b"T", b" ", None, None]


def test_a_tokenizer_without_bytes_is_refused():
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "[SEP]": 2}))
    with pytest.raises(UserError, match="Only byte-level and SentencePiece"):
        Spelling(chat_of(tokenizer, "[SEP]").tokenizer, 3)


@pytest.mark.slow
def test_random_text_aligns_between_real_tokenizers(public_data, small):
    def real(file, stop):
        return chat_of(Tokenizer.from_str(Path(file).read_text("utf-8")), stop)

    smol = real(huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"), "<|im_end|>")
    qwen = chat_of(AutoTokenizer.from_pretrained(public_data / "models/Qwen3-8B").backend_tokenizer, "<|im_end|>")
    t5 = real(huggingface_hub.hf_hub_download("google-t5/t5-small", "tokenizer.json"), "</s>")
    draw = random.Random(1)
    for chat in (smol, qwen):
        spelling, text = Spelling(chat.tokenizer, chat.size), unicodedata.normalize("NFC", random_text(draw))
        assert spell(spelling, chat.encode(text)) == text.encode()
    for student, teacher in [(smol, qwen), (qwen, smol), (t5, qwen), (smol, t5), (smol, small["fallback"])]:
        check_random_texts(student, teacher, 200, lossless=teacher is not t5)
    pairs, _ = align(smol, t5, "The  hens\nlay eggs")
    assert pairs[-2:] == [(b" eggs", b" eggs"), (b"<|im_end|>", b"</s>")]
