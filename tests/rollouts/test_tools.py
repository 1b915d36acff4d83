"""A tool gets exactly the call that the model wrote, or the model gets an error; and a hang is one rollout's own."""

import asyncio
import functools
import json
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from opd_jax import UserError
from opd_jax.config import EnvironmentChoice
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import Conversation
from opd_jax.data.rows import Row
from opd_jax.data.tokenization import Tokenization
from opd_jax.rollouts.agents.agent import Agent
from tests.helpers import tiny
from tests.rollouts.test_agents import Scripted

JSON = tiny.WITH_TOOLS
XML = JSON.replace(
    "{{ call.function | tojson }}",
    "<function={{ call.function.name }}>{% for key, value in call.function.arguments.items() %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function>",
)


@functools.cache
def chat_with(template, special=("<|im_start|>", "<|im_end|>")):
    with tempfile.TemporaryDirectory() as folder:
        tiny.write_tokenizer(Path(folder), template, special[-1], list(special), bos=special[0])
        return Chat(Tokenization.read(Path(folder), {}), 300)


def agent_in(name, chat=None, **settings):
    choice = EnvironmentChoice(name=f"{tiny.HELPERS / 'environments.py'}:{name}", **settings)
    return Agent(choice, chat or chat_with(JSON), 32768)


def play(agent, scripts, rows=None):
    """Each script is a rollout's turns, before a last one that calls nothing."""
    stop = agent.chat.stop_ids[0]
    ids = [[[*agent.chat.encode(turn).tolist(), stop] for turn in [*script, "Done."]] for script in scripts]
    starts = [Conversation(tiny.conversation("Go."), Row(row, "row 1")) for row in rows or [{}] * len(scripts)]
    return agent(Scripted(ids, stop), None, starts)


def results(episode):
    return [message["content"] for message in episode.transcript.messages if message["role"] == "tool"]


def call(name="show", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml(**arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=show>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("template", "turn", "got"),
    [
        (XML, xml(text="a </tool_call> b", copies=3), "['a </tool_call> b', 3]"),
        (XML, xml(text="a </think> b"), "['a </think> b']"),
        (XML, "<think>Hm.</think>" + xml(text="<think> b </think> c"), "['<think> b </think> c']"),
        (XML, xml(text="<think>"), "['<think>']"),
        (XML, xml(text='\n "7" \n', code="007"), repr(['\n "7" \n', "007"])),
        (XML, xml(text="None", colours="None", duplex="True", code=7), "['None', True, 7]"),
        (XML, xml(colours='["red"]', size="[2, 1]"), "[['red'], (2, 1)]"),
        (JSON, "<think>Hm.</think>" + call(text="a </think> b"), "['a </think> b']"),
        (JSON, call(text="<tool_call>", copies="3", code="7"), "['<tool_call>', 3, '7']"),
    ],
    ids=lambda value: {XML: "xml", JSON: "json"}.get(value, ""),
)
def test_a_tool_gets_what_the_model_wrote(template, turn, got):
    (episode,) = play(agent_in("Printer", chat_with(template)), [[turn]])
    assert results(episode) == [got]


@pytest.mark.parametrize(
    ("template", "turn"),
    [
        (XML, xml(text="a", copies=3).replace("a\n</parameter>", "a")),
        (XML, xml(text="a", copies=3).replace("3\n</parameter>", "3")),
        (XML, xml(text="a", copies=3).replace("<parameter=copies", "<copies")),
        (XML, xml(text="a </parameter> b")),
        (XML, xml(text="a", copies=3).replace("copies", "text")),
        (XML, xml(copies=3).removeprefix("<tool_call>").removesuffix("</tool_call>")),
        (XML, xml(colours="['red', 'blue']")),
        (XML, xml(colours="[1]")),
        (XML, xml(copies="three")),
        (XML, xml(copies=2.5)),
        (XML, xml(duplex="no")),
        (XML, xml(side="top")),
        (JSON, call(copies=3).replace("arguments", "parameters")),
        (JSON, call(text="a", copies=3).replace("copies", "text")),
        (JSON, call(copies=3).removeprefix("<tool_call>")),
        (JSON, call(copies=True)),
        (JSON, call(text=None)),
        (JSON, call(colours="red")),
        (JSON, call(size=[1, 2, 3])),
        (JSON, call() + "<think>" + call() + "</think>"),
    ],
    ids=lambda value: {XML: "xml", JSON: "json"}.get(value, ""),
)
def test_or_else_the_model_gets_an_error(template, turn):
    (episode,) = play(agent_in("Printer", chat_with(template)), [[turn]])
    assert episode.transcript.counts == {"turns": 2, "tool_calls": 1, "tool_errors": 1}


def test_the_text_around_parallel_calls_is_kept():
    (episode,) = play(agent_in("Printer"), [[f"First this.\n{call()}\n{call()}\nThen that.{call()}"]])
    assert episode.transcript.messages[0]["content"] == "First this.\nThen that."


LLAMA = ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
MISTRAL = ("<s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "</s>")


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "special", "turn"),
    [
        ("llama3_1", LLAMA, '{"name": "show", "parameters": {"copies": 3}}'),
        ("mistral_7b_v0_3", MISTRAL, '[TOOL_CALLS] [{"name": "show", "arguments": {"copies": 3}, "id": "abcDEF123"}]'),
    ],
    ids=["llama", "mistral"],
)
def test_other_families_calls_are_read_and_answered_in_their_own_templates(name, special, turn):
    trl = find_spec("trl") or pytest.skip("TRL has the templates")
    template = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    agent = agent_in("Printer", chat_with(template, special))
    right, wrong = play(agent, [[turn], [turn.replace("3}", "3")]])
    made = {"id": "abcDEF123", "function": {"name": "show", "arguments": {"copies": 3}}}
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "abcDEF123", "content": "[3]"},
    ]
    tokens = {"bos_token": special[0], "eos_token": special[-1]}
    (expected,), _ = render_jinja_template(
        [messages], agent.tools, chat_template=template, add_generation_prompt=True, **tokens
    )
    assert agent.chat.decode([*right.prompt, *right.completion]) == expected + "Done." + special[-1]
    assert "malformed" in results(wrong)[0]


@pytest.fixture
def row():
    gate = threading.Event()
    yield {"gate": lambda: gate}
    gate.set()


@pytest.mark.slow
def test_a_hang_is_its_own_rollouts_trouble_and_never_pays(row):
    agent, add = agent_in("Ledger", timeout=0.3), call("add", amount=-2)
    scripts = [[call("block"), add], [add], [add, add], [add]]
    episodes = play(agent, scripts, [row, row | {"hangs_in": "get_reward"}, row, row])
    assert [each.transcript.counts["tool_errors"] for each in episodes] == [2, 0, 0, 0]
    assert [each.transcript.reward for each in episodes] == [-4, -4, -4, -2]
    assert play(agent, [[add]], [row])[0].transcript.reward == -2


def test_after_a_timeout_the_tool_is_stopped_and_the_instance_keeps_its_thread(row):
    (episode,) = play(agent_in("Ledger", timeout=0.3), [[call("nap", seconds=0.5), call("add", amount=2)]], [row])
    assert results(episode) == ["{'error': 'nap took over 0.3 s.'}", "None"]
    assert episode.transcript.reward == 2


@pytest.mark.parametrize(
    ("hangs_in", "message"),
    [("reset", "row 1: reset took over"), ("tool", "8 of the last 8 tool calls"), ("get_reward", "last 8 rewards")],
)
def test_a_run_that_only_times_out_stops(row, hangs_in, message):
    script = [call("block")] * (hangs_in == "tool")
    with pytest.raises(UserError, match=message):
        play(agent_in("Ledger", timeout=0.1), [script] * 8, [row | {"hangs_in": hangs_in}] * 8)


def test_threads_that_never_end_do_not_pile_up(row, monkeypatch):
    monkeypatch.setattr("opd_jax.rollouts.agents.timeouts.MAX_STUCK_THREADS", 1)
    agent, script = agent_in("Ledger", timeout=0.1), [call("block")] * 3
    play(agent, [script], [row])
    with pytest.raises(UserError, match=r"2 calls .* still running"):
        play(agent, [script], [row])


def test_an_instance_has_one_event_loop_and_cannot_use_anothers():
    assert results(play(agent_in("Client"), [[call("ping")] * 2])[0]) == ["pong"] * 2
    other = asyncio.new_event_loop()
    with pytest.raises(UserError, match="its own event loop"):
        play(agent_in("Client"), [[call("ping")]], [{"shared": lambda: other.create_future()}])
    other.close()
