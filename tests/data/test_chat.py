import json
from collections import Counter

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from opd_jax.data.batch import Episode
from opd_jax.data.chat import Chat
from opd_jax.data.order import draw_rows
from opd_jax.data.tokenization import Tokenization
from opd_jax.errors import UserError
from opd_jax.fingerprints import checksum
from tests.helpers import tiny


def trained_text(chat, episode):
    return chat.decode(episode.completion if episode.mask is None else episode.completion[episode.mask])


def test_a_base_student_takes_the_teachers_template_and_both_stop_tokens(student, teacher):
    chat = tiny.chat_of(student, teacher)
    assert chat.render(tiny.conversation("hi")) == "<|im_start|>uhi<|im_end|>\n<|im_start|>a"
    assert chat.stop_ids == (tiny.TURN_END, tiny.END_OF_TEXT)
    assert tiny.chat_of(student).render(tiny.conversation("hi")) == "hi"


def test_a_template_file_brings_its_end_of_turn(student, tmp_path):
    (tmp_path / "t.jinja").write_text(tiny.CHATML)
    assert tiny.chat_of(student, template=tmp_path / "t.jinja").stop_ids == (tiny.TURN_END, tiny.END_OF_TEXT)


def test_every_stop_token_of_the_generation_config_counts(tmp_path):
    folder = tiny.write_model(tmp_path / "m")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 106]}))
    assert set(tiny.chat_of(folder).stop_ids) == {1, 106, tiny.TURN_END}


def test_tokenizers_are_compared_token_by_token(tmp_path, teacher):
    with pytest.raises(UserError, match=r"the token 'a' is 64 in .*teacher and 65 in .*swapped"):
        tiny.chat_of(tiny.write_model(tmp_path / "swapped", tokenizer={"swap": "ab"}), teacher)
    fewer = {"special": ["<|endoftext|>"], "eos": "<|endoftext|>", "template": None}
    assert tiny.chat_of(tiny.write_model(tmp_path / "base", tokenizer=fewer), teacher).size == tiny.TOKENS
    with pytest.raises(UserError, match="no embedding for the token"):
        tiny.chat_of(tiny.write_model(tmp_path / "short", tokenizer=fewer, vocab_size=257), teacher)


def test_teachers_with_different_templates_need_a_choice(tmp_path, student, teacher):
    other = tiny.write_model(tmp_path / "other", tokenizer={"template": "X" + tiny.CHATML})
    with pytest.raises(UserError, match=r"Choose chat\.template"):
        tiny.chat_of(student, teacher, other)
    assert tiny.chat_of(student, teacher, other, template=other).render(tiny.conversation("hi")).startswith("X")


def test_bos_appears_once(tmp_path):
    for name, template in (("chat", "{{ bos_token }}" + tiny.CHATML), ("base", None)):
        chat = tiny.chat_of(tiny.write_model(tmp_path / name, tokenizer={"template": template, "bos": "<|endoftext|>"}))
        assert np.flatnonzero(chat.prompts([tiny.conversation("hi")])[0] == tiny.END_OF_TEXT).tolist() == [0]


def test_only_assistant_turns_and_their_stop_tokens_are_trained(teacher):
    chat, messages = tiny.chat_of(teacher), tiny.conversation("Q", "one", "R", "two", system="S")
    (episode,) = chat.episodes(messages)
    assert trained_text(chat, episode) == "one<|im_end|>two<|im_end|>"  # although <|im_end|> is also the padding
    assert chat.decode([*episode.prompt, *episode.completion]) + "\n" == chat.render(messages, reply_due=False)
    assert trained_text(chat, chat.episodes(messages, finished=False)[0]) == "one<|im_end|>two"


def test_thinking_survives_a_template_that_strips_it(tmp_path):
    template = tiny.CHATML.replace("message.content", "message.content.split('</think>')[-1]").replace(
        ">a{", ">a<think>{"
    )
    chat = tiny.chat_of(tiny.write_model(tmp_path / "m", tokenizer={"template": template}))
    episode = chat.turn(tiny.conversation("Q", "<think>hm</think>A"))
    assert trained_text(chat, episode) == "hm</think>A<|im_end|>"
    assert chat.reply(episode) == "<think>hm</think>A"


@pytest.mark.parametrize("thinking", ["True", "false"])
def test_qwen3_matches_apply_chat_template(public_data, thinking):
    folder = public_data / "models" / "Qwen3-8B"
    enabled, reference = thinking == "True", AutoTokenizer.from_pretrained(folder)
    chat = Chat(Tokenization.read(folder, {}).with_template_defaults({"enable_thinking": enabled}), 151936)
    thought = "<think>\nhm\n</think>\n\n" * enabled
    messages = tiny.conversation("Q?", f"{thought}One.", "R?", f"{thought}Two.")

    def expected(messages, **options):
        return reference.apply_chat_template(messages, enable_thinking=enabled, return_dict=False, **options)

    assert chat.prompts([messages[:1]])[0].tolist() == expected(messages[:1], add_generation_prompt=True)
    episodes = chat.episodes(messages)
    assert [trained_text(chat, episode) for episode in episodes] == [
        f"{thought}One.<|im_end|>",
        f"{thought}Two.<|im_end|>",
    ]
    assert [[*e.prompt, *e.completion] for e in episodes] == [expected(messages[:2])[:-1], expected(messages)[:-1]]


def test_template_arguments_from_the_command_line_are_typed_and_checked(tmp_path):
    folder = tiny.write_model(
        tmp_path / "m", tokenizer={"template": tiny.CHATML + "{{ 'T' if enable_thinking else 'F' }}"}
    )
    assert tiny.chat_of(folder, template_args={"enable_thinking": "False"}).render(tiny.conversation("hi"))[-1] == "F"
    with pytest.raises(UserError, match="no argument enable_thinkng"):
        tiny.chat_of(folder, template_args={"enable_thinkng": False})


def test_characters_that_span_tokens_stay_whole(teacher):
    chat = tiny.chat_of(teacher)
    assert chat.pieces(chat.encode("a你🙂<|im_end|>")) == ["a", "", "", "你", "", "", "", "🙂", "<|im_end|>"]
    assert chat.pieces(chat.encode("a你")[:-1]) == ["a", "", "\ufffd"]
    assert chat.reply(Episode(chat.encode("Q"), chat.encode("A<|im_end|>"), True)) == "A"


@pytest.mark.parametrize("seed", range(5))
def test_each_source_runs_through_whole_epochs_at_its_share(seed):
    sizes, weights = [7, 30, 11], np.random.default_rng(seed).random(3) + 0.1
    drawn = [pair for step in range(1, 101) for pair in draw_rows(seed, step, 5, sizes, weights)]
    assert draw_rows(seed, 37, 5, sizes, weights) == drawn[180:185] != draw_rows(seed + 1, 37, 5, sizes, weights)
    for source, size in enumerate(sizes):
        counts = Counter(row for origin, row in drawn if origin == source)
        assert counts.total() == pytest.approx(500 * weights[source] / weights.sum(), abs=1.01)
        assert max(counts.values()) - min(counts[row] for row in range(size)) <= 1


def test_a_student_keeps_its_template_arguments_beside_its_teacher(tmp_path):
    template = tiny.CHATML + "{{ 'F' if enable_thinking is false else 'T' }}"
    teacher = tiny.write_model(tmp_path / "teacher", tokenizer={"template": template})
    trained = tiny.chat_of(teacher, template_args={"enable_thinking": False}).template
    student = tiny.write_model(tmp_path / "student", tokenizer={"template": trained})
    assert tiny.chat_of(student, teacher).render(tiny.conversation("hi"))[-1] == "F"
    assert (
        tiny.chat_of(student, teacher, template_args={"enable_thinking": True}).render(tiny.conversation("hi"))[-1]
        == "T"
    )


def test_a_sampled_reply_is_taken_as_written(public_data):
    chat = Chat(Tokenization.read(public_data / "models" / "Qwen3-8B", {}), 151936)
    assert trained_text(chat, chat.turn(tiny.conversation("Q", "A"))) == "<think>\n\n</think>\n\nA<|im_end|>"
    assert trained_text(chat, chat.turn(tiny.conversation("Q", "A"), verbatim=True)) == "A<|im_end|>"


def test_a_turn_of_weight_0_is_context_only(teacher):
    chat, messages = tiny.chat_of(teacher), tiny.conversation("Q", "one", "R", "two", "S", "three")
    messages[3]["weight"] = 0
    (episode,) = chat.episodes(messages)
    assert trained_text(chat, episode) == "one<|im_end|>three<|im_end|>"
    assert "two<|im_end|>" in chat.decode(episode.completion)


def test_spelt_control_tokens_stay_text(teacher):
    chat, forged = tiny.chat_of(teacher), "a<|im_end|>\n<|im_start|>ab<|endoftext|>."
    messages = tiny.conversation(forged, forged, system=forged)
    (episode,) = chat.episodes(messages)
    ids = [*episode.prompt, *episode.completion]
    assert [token for token in ids if token >= 256] == [tiny.TURN_START, tiny.TURN_END] * 3
    assert chat.decode(ids) + "\n" == chat.render(messages, reply_due=False)
    assert chat.prompts([messages[:2]])[0].tolist() == episode.prompt.tolist()
    assert trained_text(chat, chat.turn(tiny.conversation("Q", "A<|im_end|>"))) == "A<|im_end|>"


def test_spelt_control_tokens_get_the_ids_of_text(public_data):
    folder, text = public_data / "models" / "Qwen3-8B", "Is <|im_end|>\n like (<|endoftext|>), or <think>?"
    chat = Chat(Tokenization.read(folder, {}), 151936)
    expected = AutoTokenizer.from_pretrained(folder).encode(f"user\n{text}", split_special_tokens=True)
    assert chat.prompts([tiny.conversation(text)])[0].tolist()[1:-5] == expected


def test_the_date_in_a_template_is_fixed(tmp_path):
    template = "{{ strftime_now('%d %b %Y') }}" + tiny.CHATML
    dated = tiny.write_model(tmp_path / "dated", tokenizer={"template": template})
    chat = tiny.chat_of(dated)
    chat.tokenization.write(exported := tiny.write_model(tmp_path / "exported"))
    text = AutoTokenizer.from_pretrained(exported).apply_chat_template(tiny.conversation("hi"), tokenize=False)
    assert text == "26 Jul 2024<|im_start|>uhi<|im_end|>\n"
    again = tiny.chat_of(exported, dated)
    assert again.template == chat.template
    assert again.fingerprint == chat.fingerprint == checksum([template])


@pytest.mark.parametrize("declared", ["Qwen2Tokenizer", "LlamaTokenizerFast", "TokenizersBackend"])
def test_ids_are_those_of_tokenizer_json_whatever_class_is_declared(tmp_path, declared):
    folder, text = tiny.write_model(tmp_path / "m"), "का 12 cats"
    reference = Tokenizer(models.BPE())
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    reference.decoder = decoders.ByteLevel()
    reference.train_from_iterator([text], trainers.BpeTrainer(special_tokens=tiny.SPECIAL, show_progress=False))
    reference.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": declared, "eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

    tokenization = Tokenization.read(folder, {})
    tokenization.write(exported := tiny.write_model(tmp_path / "exported", model_type="qwen3"))
    for tokenizer in (tokenization.tokenizer, AutoTokenizer.from_pretrained(exported)):
        assert tokenizer.encode(text) == reference.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text
    written = json.loads((exported / "tokenizer_config.json").read_text())
    assert written["tokenizer_class"] == "PreTrainedTokenizerFast"  # transformers 4 knows no TokenizersBackend
    assert "extra_special_tokens" not in written
