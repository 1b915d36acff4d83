"""The tokens that are trained are those that the student itself would write and read."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

import opd_jax
from opd_jax.checkpoints.resolve import resolve
from opd_jax.config import ChatFormat, Source, Teacher
from opd_jax.data.batch import Episode
from opd_jax.data.chat import Chat
from opd_jax.data.sources import Documents
from opd_jax.data.tokenization import Tokenization
from opd_jax.teachers.find import find_teachers
from tests.helpers import tiny

# As Mistral v0.3's: a space before each reply, and the system message only in a question that is still open.
MOVING_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
)


def sentencepiece(template="", always_prefixed=False):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["</s>", "[INST]", "[/INST]"], show_progress=False)
    tokenizer.train_from_iterator(["Be brief. Is it? Yes it is, Yes. a = 4"], trainer)
    if always_prefixed:
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(left=1)])
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps({"eos_token": "</s>"})}
    return Chat(Tokenization(files, template, (0,)), tokenizer.get_vocab_size())


def spelt(chat, ids):
    return "".join(chat.tokenizer.convert_ids_to_tokens(np.asarray(ids).tolist()))


@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize(("finished", "verbatim"), [(True, False), (False, False), (True, True)])
def test_a_reply_starts_with_the_space_that_its_template_writes(system, finished, verbatim):
    chat = sentencepiece(MOVING_SYSTEM)
    episode = chat.turn(tiny.conversation("Is it?", "Yes", system=system), finished, verbatim)
    assert spelt(chat, episode.completion) == "▁Yes" + "</s>" * finished
    assert ("brief" in spelt(chat, episode.prompt)) == bool(system)


@pytest.mark.parametrize(
    ("template", "always_prefixed", "shown"),
    [(MOVING_SYSTEM, False, "Yes"), ("", False, " Yes"), (MOVING_SYSTEM.replace("%} {{", "%}{{"), True, "Yes")],
)
def test_a_sampled_reply_keeps_its_first_space(template, always_prefixed, shown):
    chat, question = sentencepiece(template, always_prefixed), tiny.conversation("Is it?")
    sampled = Episode(chat.prompts([question])[0], np.array([chat.tokenizer.convert_tokens_to_ids("▁Yes"), 0]), True)
    assert chat.reply(sampled) == shown
    assert spelt(chat, chat.turn(tiny.conversation("Is it?", shown), verbatim=True).completion) == "▁Yes</s>"


def test_a_reply_gains_no_space_where_a_token_would_span_the_prompts_end():
    chat = sentencepiece()
    episode = chat.turn(tiny.conversation("Is it? ", "Yes"))
    assert spelt(chat, [*episode.prompt, *episode.completion]) == "▁Is▁it?▁Yes</s>"


def test_every_window_starts_with_bos(tmp_path):
    chat = tiny.chat_of(tiny.write_model(tmp_path / "model", tokenizer={"bos": "<|im_start|>"}))
    (tmp_path / "a.txt").write_text(text := "The quick brown fox jumps over the dog.")
    source = Documents(Source(path=str(tmp_path / "a.txt"), window_tokens=16), chat, 512)
    windows = [source.episodes(index)[0] for index in range(len(source))]
    assert [chat.decode(window.prompt) for window in windows] == ["<|im_start|>", "<|im_start|> ", "<|im_start|> "]
    assert "".join(chat.decode(window.completion) for window in windows) == text + "<|im_end|>"
    assert max(window.columns for window in windows) == source.longest_episode() == 16


def with_added(folder, tokens, **config):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def found_for(student, teacher):
    chat, (found,) = find_teachers(resolve(student), [resolve(teacher)], ChatFormat(), Teacher())
    return chat, found


@pytest.mark.parametrize("teachers", [[], ["<think>"]])
def test_a_token_that_only_the_student_has_stays_one_token(tmp_path, teachers):
    student = with_added(tiny.write_model(tmp_path / "student"), ["<sql>"])
    chat, found = found_for(student, with_added(tiny.write_model(tmp_path / "teacher", 1), teachers))
    assert chat.encode("<sql>").tolist() == [259]
    assert len(chat.encode("<think>")) == 7
    prompts = [each.prompts([tiny.conversation("Q")])[0] for each in (chat, found.chat)]
    read = found.aligner(Episode(prompts[0], np.array([259]), False, None, prompts[1])).episode.completion
    assert [found.chat.decode([token]) for token in read[:-1]] == list("<sql>")


def test_a_token_for_padding_makes_no_other_tokenizer(tmp_path, teacher):
    chat, found = found_for(with_added(tiny.write_model(tmp_path / "student"), ["[PAD]"], pad_token="[PAD]"), teacher)
    assert found.aligner is None
    assert chat.tokenizer.pad_token_id == 259


def test_a_base_student_gains_the_teachers_chat_tokens_and_keeps_its_own_rules(tmp_path, teacher):
    base = {"special": ["<|endoftext|>"], "eos": "<|endoftext|>", "template": None}
    student = tiny.write_model(tmp_path / "student", tokenizer=base)
    tokenizer = Tokenizer.from_file(str(student / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(student / "tokenizer.json"))
    chat, found = found_for(student, teacher)
    assert found.aligner is None
    assert chat.encode("<|im_start|>Q<|im_end|>").tolist() == [
        tiny.TURN_START,
        *tokenizer.encode("q").ids,
        tiny.TURN_END,
    ]
    assert chat.tokenizer.eos_token == "<|im_end|>"


@pytest.mark.slow
def test_the_export_has_the_students_token_and_its_row(tmp_path, distill):
    student = with_added(tiny.write_model(tmp_path / "student"), ["<sql>"])
    run = tiny.train("distill", tmp_path / "run", distill | {"student.model": student, "steps": 1})
    exported = opd_jax.export(run.path, tmp_path / "export")
    assert AutoTokenizer.from_pretrained(exported).encode("<sql>") == [259]
    assert len(load_file(exported / "model.safetensors")["model.embed_tokens.weight"]) == 260
