"""A huge row is dropped, cut or refused without being tokenised whole."""

import pytest

import opd_jax
from opd_jax.data.chat import Chat
from tests.data.test_hidden_columns import TOOL
from tests.data.test_sources import opened
from tests.helpers import tiny

HUGE = "word " * 200_000
FORGETFUL = tiny.CHATML.replace(
    "{{ message.content }}", "{{ message.content if loop.last else message.content.split('</think>')[-1] }}"
)


@pytest.fixture(autouse=True)
def nothing_huge_is_tokenised(monkeypatch):
    encode_all = Chat.encode_all

    def checked(self, texts):
        assert sum(map(len, texts)) < 200_000
        return encode_all(self, texts)

    monkeypatch.setattr(Chat, "encode_all", checked)


def texts(source, chat):
    return [(chat.decode(each.completion), each.finished) for each in source.episodes(0)]


@pytest.mark.parametrize(
    "row", [{"prompt": HUGE}, {"prompt": "Q", "system": HUGE}, {"messages": tiny.conversation(*["w" * 999] * 1001)}]
)
def test_a_huge_prompt_is_dropped_in_training_and_refused_elsewhere(tmp_path, teacher, row):
    path = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "Q", "answer": "A"}, row | {"answer": "A"}])
    assert opened(path, tiny.chat_of(teacher), share=1).counts == {"rows": 1, "long prompts dropped": 1}
    for call in (
        lambda: opd_jax.sample(teacher, path),
        lambda: opd_jax.score(teacher, teacher, path),
        lambda: opd_jax.evaluate(teacher, "qa", path),
    ):
        with pytest.raises(opd_jax.UserError, match="line 2: its prompt alone does not fit"):
            call()


def test_a_huge_reply_is_cut_in_training_and_refused_elsewhere(tmp_path, teacher):
    path, chat = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "Q", "response": HUGE}]), tiny.chat_of(teacher)
    source = opened(path, chat, max_tokens=40)
    assert source.counts["rows cut"] == 1
    assert texts(source, chat) == [(HUGE[: 40 - 7], False)]  # the prompt has 7 tokens
    with pytest.raises(opd_jax.UserError, match="line 1: its reply alone does not fit"):
        opd_jax.score(teacher, teacher, path)
    with pytest.raises(opd_jax.UserError, match="1 rows cut"):
        opd_jax.evaluate(teacher, "loss", path)


def test_turns_beyond_the_limit_are_not_read(tmp_path, teacher):
    row, chat = {"messages": tiny.conversation("Q", *["w" * 999] * 1001)}, tiny.chat_of(teacher)
    source = opened(tiny.write_rows(tmp_path / "d.jsonl", [row]), chat, max_tokens=40)
    assert (texts(source, chat), source.counts["rows cut"]) == ([("w" * 33, False)], 1)


def test_a_turn_after_huge_thinking_that_the_template_drops_is_trained(tmp_path):
    chat = tiny.chat_of(tiny.write_model(tmp_path / "m", tokenizer={"template": FORGETFUL}))
    row = {"messages": tiny.conversation("Q", f"<think>{HUGE}</think>A", "R", "B")}
    source = opened(tiny.write_rows(tmp_path / "d.jsonl", [row]), chat, max_tokens=40)
    assert texts(source, chat) == [(f"<think>{HUGE}"[:33], False), ("B<|im_end|>", True)]
    assert "aA<|im_end|>" in chat.decode(source.episodes(0)[1].prompt)


def test_a_huge_context_for_the_teacher_is_refused(tmp_path, teacher):
    path = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "Q", "hint": HUGE}])
    source = opened(path, tiny.chat_of(teacher), share=1, teacher={"context_column": "hint"})
    with pytest.raises(opd_jax.UserError, match="line 1: its prompt alone does not fit"):
        source.longest_prompts()


def test_a_huge_text_from_reset_is_refused(tmp_path):
    (tmp_path / "world.py").write_text("class World:\n    def reset(self, context): return context\n" + TOOL)
    model = tiny.write_model(tmp_path / "m", tokenizer={"template": tiny.WITH_TOOLS})
    with pytest.raises(opd_jax.UserError, match="prompt 1: reset's text overflows"):
        opd_jax.sample(model, [{"prompt": "Q", "context": HUGE}], environment=f"{tmp_path}/world.py:World")
