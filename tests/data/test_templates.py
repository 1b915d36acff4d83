"""Conversations under the real chat templates that TRL ships."""

import importlib.util
import itertools
import json
import random
from collections import Counter
from pathlib import Path

import pytest

from opd_jax.config import Source
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import to_conversation
from opd_jax.data.rows import Row
from opd_jax.data.tokenization import Tokenization
from opd_jax.errors import UserError
from tests.helpers import tiny

pytestmark = pytest.mark.reference

QWEN = {"special": tiny.SPECIAL}
LLAMA_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
LLAMA = {"special": LLAMA_TOKENS, "bos": LLAMA_TOKENS[0], "eos": LLAMA_TOKENS[-1]}
R1_NAMES = ["begin\u2581of\u2581sentence", "User", "Assistant", "end\u2581of\u2581sentence"]
R1_TOKENS = [f"<\uff5c{name}\uff5c>" for name in R1_NAMES]
R1 = {"special": R1_TOKENS, "bos": R1_TOKENS[0], "eos": R1_TOKENS[-1]}
TOKENIZERS = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink"], QWEN),
    **dict.fromkeys(["llama3", "llama3_1", "llama3_2"], LLAMA),
    **dict.fromkeys(["deepseek_r1_distill", "deepseek_r1_distill_v2"], R1),
}
QUESTION = {"role": "user", "content": "Q"}
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}


def chat_for(name, folder):
    templates = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    tiny.write_tokenizer(folder, (templates / f"{name}.jinja").read_text(), **TOKENIZERS[name])
    return Chat(Tokenization.read(folder, {}), 264)


def episodes_of(chat, row):
    return chat.episodes(to_conversation(Row(row, "row 1"), Source(), completed=True).messages)


def trained_text(chat, episode):
    return chat.decode(episode.completion if episode.mask is None else episode.completion[episode.mask])


def random_row(draw, controls):
    """A row; its words, by whether they must be trained, only seen, or may be left out; and its trained turns."""
    numbers, words = itertools.count(), {"trained": [], "seen": [], "optional": []}

    def word(kind):
        forged = draw.choice(controls) if draw.random() < 0.1 else ""
        words[kind].append(f"w{next(numbers)}{forged}w")
        return words[kind][-1]

    def reply(weight, calls=0):
        kind, thought = ("trained", "trained") if weight else ("seen", "optional")
        message = {"role": "assistant", "content": word(kind) if not calls or draw.random() < 0.3 else None}
        style = draw.choice(["none", "field", "inline"])
        if style == "field":
            message["reasoning_content"] = word(thought)
        if style == "inline":
            message["content"] = f"<think>\n{word(thought)}\n</think>\n\n{message['content'] or ''}"
        for _ in range(calls):
            arguments = draw.choice([dict, json.dumps])({word(kind): word(kind)})
            message.setdefault("tool_calls", []).append({"function": {"name": word(kind), "arguments": arguments}})
        return message if weight else message | {"weight": 0}

    row, messages = {"id": 7}, []
    if draw.random() < 0.3:
        row["system"] = word("seen")
    if draw.random() < 0.3:
        row["tools"] = draw.choice([list, json.dumps])([{"function": {"name": word("seen")}}])
    for remaining in reversed(range(draw.randint(1, 3))):
        if messages and draw.random() < 0.05:
            messages.append({"role": "system", "content": word("seen")})
        messages.append({"role": "user", "content": word("seen")})
        if draw.random() < 0.03:
            messages[-1]["name"] = word("seen")
        if calls := draw.choice([0, 0, 0, 1, 1, 2]):
            messages.append(reply(draw.random() < 0.8, calls))
            messages += [{"role": "tool", "content": word("seen")} for _ in range(calls)]
        messages.append(reply(not remaining or draw.random() < 0.8))
    turns = sum(message["role"] == "assistant" and "weight" not in message for message in messages)
    return row | {"messages": draw.choice([list, json.dumps, repr])(messages)}, words, turns


@pytest.mark.parametrize("name", TOKENIZERS)
def test_every_field_is_in_the_tokens_or_the_row_is_refused(tmp_path, name):
    chat, draw, outcomes = chat_for(name, tmp_path), random.Random(0), Counter()
    for _ in range(200):
        row, words, turns = random_row(draw, TOKENIZERS[name]["special"])
        try:
            episodes = episodes_of(chat, row)
        except UserError as error:
            assert "The chat template" in str(error)
            outcomes["refused"] += 1
            continue
        outcomes["trained"] += 1
        trained = "".join(trained_text(chat, episode) for episode in episodes)
        last = chat.decode([*episodes[-1].prompt, *episodes[-1].completion])
        assert [trained.count(word) for word in words["trained"]] == [1] * len(words["trained"]), row
        assert not any(word in trained for word in words["seen"] + words["optional"]), row
        assert all(word in last for word in words["seen"]), row
        targets = [e.completion if e.mask is None else e.completion[e.mask] for e in episodes]
        assert sum(token in chat.stop_ids for ids in targets for token in ids) == turns, row
    print(name, outcomes)
    assert outcomes["trained"] >= (160 if name.startswith("qwen") else 30)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1"])
def test_a_tool_call_has_the_ids_that_transformers_gives(tmp_path, name):
    chat, tools = chat_for(name, tmp_path), [{"type": "function", "function": {"name": "add"}}]
    row = {"messages": [QUESTION, {"role": "assistant", "tool_calls": [CALL]}], "tools": json.dumps(tools)}
    (episode,) = episodes_of(chat, row)
    call = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
    messages = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
    expected = chat.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    assert [*episode.prompt, *episode.completion] == chat.tokenizer.encode(expected.strip(), add_special_tokens=False)


def test_r1_trains_reasoning_and_tool_calls(tmp_path):
    chat = chat_for("deepseek_r1_distill", tmp_path)

    def trained(**reply):
        return trained_text(chat, *episodes_of(chat, {"messages": [QUESTION, {"role": "assistant", **reply}]}))

    assert trained(content="A", reasoning_content="hm") == "hm\n</think>\n\nA" + R1["eos"]
    assert trained(content="A") == "\n</think>\n\nA" + R1["eos"]
    called = trained(tool_calls=[CALL], reasoning_content="hm")
    assert called.startswith("hm\n</think>\n\n<") and called.endswith(R1["eos"])
    assert 'add\n```json\n{"x": 1}\n```' in called


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_reply_cut_off_mid_thought_is_trained_as_written(tmp_path, name):
    chat = chat_for(name, tmp_path)
    (episode,) = episodes_of(chat, {"prompt": "Q", "response": "<think>\nFirst I add"})
    assert not episode.finished
    assert chat.decode([*episode.prompt, *episode.completion]).endswith("<think>\nFirst I add")
    assert "<think>\nFirst I add".endswith(trained_text(chat, episode))


def test_llama_3s_date_is_fixed(tmp_path):
    assert "Today Date: 26 Jul 2024\n" in chat_for("llama3_2", tmp_path).render([QUESTION])
