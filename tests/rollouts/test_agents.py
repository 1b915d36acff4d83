"""Rollouts of many turns: scripted replies under the real templates, and a tiny model that really calls tools."""

import json
import threading

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from transformers import AutoTokenizer

import opd_jax
from opd_jax.config import EnvironmentChoice
from opd_jax.data.batch import Episode
from opd_jax.data.chat import Chat
from opd_jax.data.conversations import Conversation
from opd_jax.data.messages import as_columns
from opd_jax.data.rows import Row
from opd_jax.data.tokenization import Tokenization
from opd_jax.data.transcripts import recorded_episode, stretches, tokens_column
from opd_jax.rollouts.agents.agent import Agent
from opd_jax.rollouts.sampler import Sampler
from opd_jax.runs.logs import introduce
from opd_jax.runs.setup import set_up
from tests.helpers import plain, tiny

SHOP = f"{tiny.HELPERS / 'environments.py'}:Shop"
LOOKUP = f"{tiny.HELPERS / 'environments.py'}:Lookup"


class Scripted:
    """Stands in for the sampler. Each rollout's turns are lists of ids, and all pause together."""

    def __init__(self, scripts, stop, limit=2000):
        self.scripts, self.stop, self.limit = scripts, stop, limit

    def __call__(self, model, prompts, step, numbers, on_stop):
        ids, masks = ([[] for _ in prompts] for _ in range(2))
        live, turn = range(len(prompts)), 0
        while live:
            paused = {}
            for index in live:
                ids[index] += self.scripts[index][turn]
                masks[index] += [True] * len(self.scripts[index][turn])
                if ids[index][-1] == self.stop:
                    paused[index] = on_stop(index, np.array(ids[index]))
            given = {index: future.result() for index, future in paused.items()}
            live, turn = [index for index in given if given[index] is not None], turn + 1
            for index in live:
                ids[index] += given[index].tolist()
                masks[index] += [False] * len(given[index])
        return [
            Episode(p, np.array(i, np.int32), i[-1] == self.stop, np.array(m))
            for p, i, m in zip(prompts, ids, masks, strict=True)
        ]


class Real:
    def __init__(self, public_data, family):
        folder = public_data / "models" / "Qwen3-8B"
        self.family, self.tokenizer, tokenization = (
            family,
            AutoTokenizer.from_pretrained(folder),
            Tokenization.read(folder, {}),
        )
        if family == "qwen3.5":
            self.tokenizer.chat_template = (public_data / "models/Qwen3.5-9B/chat_template.jinja").read_text()
        self.chat = Chat(Tokenization(tokenization.files, self.tokenizer.chat_template, tokenization.stop_ids), 151936)
        self.thought = "<think>\n" * (family == "qwen3") + "Hm.\n</think>\n\n"

    def call(self, name, **arguments):
        if self.family == "qwen3":
            return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"

    def turn(self, text, end="<|im_end|>"):
        return self.tokenizer.encode(self.thought + text + end)

    def run(self, *scripts, limit=2000, **settings):
        agent = Agent(EnvironmentChoice(name=SHOP, **settings), self.chat, 32768)
        start = Conversation(tiny.conversation("Buy."), Row({"budget": 7, "id": 1}, "row 1"))
        return agent(Scripted(scripts, self.chat.stop_ids[0], limit), None, [start] * len(scripts))


@pytest.fixture(scope="module", params=["qwen3", "qwen3.5"])
def real(request, public_data):
    return Real(public_data, request.param)


def test_the_ids_are_the_templates_and_only_the_students_are_trained(real):
    two_calls = real.call("price", item=" 007") + "\n" + real.call("pay", amount=3)
    turns = [
        real.turn(two_calls),
        real.turn("Once more.\n" + "\n" * (real.family != "qwen3") + real.call("pay", amount=4)),
        real.turn("Done."),
    ]
    (episode,) = real.run(turns)

    def calling(content, *calls):
        listed = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
        return {"role": "assistant", "reasoning_content": "Hm.", "content": content, "tool_calls": listed}

    conversation = [
        {"role": "user", "content": "Buy. You have 7."},
        calling("", ("price", {"item": " 007"}), ("pay", {"amount": 3})),
        {"role": "tool", "content": "' 007' costs 3"},
        {"role": "tool", "content": "4"},
        calling("Once more.", ("pay", {"amount": 4})),
        {"role": "tool", "content": "0"},
        calling("Done."),
    ]
    from tests.helpers.environments import Shop

    tools = [getattr(Shop(), name) for name in ("echo", "fail", "meet", "pay", "price", "wait")]
    expected = real.tokenizer.apply_chat_template(conversation, tools=tools, return_dict=False)
    assert [*episode.prompt, *episode.completion] == expected[:-1]
    assert [ids.tolist() for written, ids in stretches(episode) if written] == turns
    assert episode.transcript.counts == {"turns": 3, "tool_calls": 3, "tool_errors": 0}
    assert (episode.finished, episode.transcript.reward) == (True, 1)


def test_an_unusual_tokenisation_survives_even_in_a_row(real):
    letters = [token for letter in "Hello" for token in real.tokenizer.encode(letter)]
    first = (
        real.tokenizer.encode(real.thought) + letters + real.tokenizer.encode(real.call("pay", amount=1) + "<|im_end|>")
    )
    (episode,) = real.run([first, real.turn("Done.")])
    assert episode.completion[: len(first)].tolist() == first
    messages = episode.transcript.opening + episode.transcript.messages
    row = json.loads(
        json.dumps(as_columns(messages) | tokens_column(episode, messages, real.chat) | {"sampler_id": "x"})
    )

    def read_back():
        from opd_jax.data.conversations import to_conversation

        return recorded_episode(to_conversation(Row(row, "row"), opd_jax.config.Reading(), completed=True), real.chat)

    for field in ("prompt", "completion", "mask"):
        np.testing.assert_array_equal(getattr(read_back(), field), getattr(episode, field))
    row["messages"][-1]["content"] = "Edited."
    assert read_back() is None


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (lambda real: "<tool_call>\n{oops\n</tool_call>", "malformed"),
        (lambda real: real.call("pay", amount=1).removesuffix("</tool_call>"), "malformed"),
        (lambda real: real.call("steal"), "There is no tool steal"),
        (lambda real: real.call("reset", budget=99), "There is no tool reset"),
        (lambda real: real.call("pay", sum=1), "unexpected keyword argument 'sum'"),
        (lambda real: real.call("fail", how="raise"), "KeyError: 'no'"),
        (lambda real: real.call("fail", how="exit"), "SystemExit"),
        (lambda real: real.call("fail", how="spin"), "fail took over 0.5 s"),
        (lambda real: real.call("wait", seconds=100), "wait took over 0.5 s"),
    ],
)
def test_what_goes_wrong_is_told_to_the_model_and_counted(real, call, told):
    (episode,) = real.run(
        [real.turn(call(real)), real.turn(real.call("pay", amount=7)), real.turn("Done.")], timeout=0.5
    )
    assert told in real.chat.decode(stretches(episode)[1][1])
    assert episode.transcript.counts == {"turns": 3, "tool_calls": 2, "tool_errors": 1}
    assert episode.transcript.reward == 1


def test_a_result_that_spells_a_control_token_stays_text(real):
    (episode,) = real.run([real.turn(real.call("echo", times=1)), real.turn("Done.")])
    given = stretches(episode)[1][1]
    assert "<|im_end|></tool_response><|im_start|>" in real.chat.decode(given)
    for token, count in {"<|im_end|>": 1, "<|im_start|>": 2, "</tool_response>": 1}.items():
        assert (given == real.tokenizer.convert_tokens_to_ids(token)).sum() == count


@pytest.mark.parametrize("ending", ["long result", "huge result", "mid-call", "max_turns"])
def test_a_rollout_that_runs_out_is_truncated(real, ending):
    pay = real.call("pay", amount=7)
    turn = {"mid-call": real.turn(pay[:-20], ""), "max_turns": real.turn(pay)}.get(ending)
    turn = turn or real.turn(real.call("echo", times=100 if ending == "long result" else 10**6))
    (episode,) = real.run([turn], limit=200, max_turns=1 if ending == "max_turns" else 5)
    assert (episode.completion.tolist(), episode.finished, episode.transcript.reward) == (turn, False, 0)
    assert episode.transcript.counts == {"turns": 1, "tool_calls": "result" in ending, "tool_errors": 0}


def test_a_call_within_thinking_is_not_made(real):
    ids = real.tokenizer.encode(
        "<think>\n" * (real.family == "qwen3") + real.call("pay", amount=7) + "</think>No.<|im_end|>"
    )
    (episode,) = real.run([ids])
    assert (episode.finished, episode.transcript.counts["tool_calls"]) == (True, 0)


def test_the_tools_of_all_rollouts_run_at_once(real, monkeypatch):
    monkeypatch.setattr(threading, "meeting", threading.Barrier(8), raising=False)  # passed only if all 8 wait together
    episodes = real.run(*[[real.turn(real.call("meet")), real.turn("Done.")]] * 8, timeout=30)
    assert [episode.transcript.counts["tool_errors"] for episode in episodes] == [0] * 8


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A tiny model that mostly calls `find` once or twice, and then says what it found."""
    folder = tmp_path_factory.mktemp("agent")
    return tiny.write_caller(folder)


@pytest.fixture(scope="module")
def in_lookup(caller):
    return {
        "student.model": caller / "run",
        "teacher.model": caller / "run",
        "data.path": caller / "prompts.jsonl",
        "environment.name": LOOKUP,
        "sampling.max_new_tokens": 24,
        "optimizer.learning_rate": 1e-3,
    }


@pytest.mark.parametrize(
    "more", [{}, {"loss.name": "sampled_reverse_kl", "loss.discount": 0.9, "lora.rank": 4}], ids=["exact", "sampled"]
)
def test_sampler_and_trainer_agree_across_turns_and_an_equal_teacher_gives_zero_kl(in_lookup, more):
    stepper = tiny.Stepper("distill", in_lookup | more)
    metrics, examples = stepper(1)
    assert metrics["turns"] > 1.5
    assert metrics["sampler_gap"] < 1e-5
    assert abs(metrics["reverse_kl"]) < 1e-6
    assert metrics["tokens"] == sum(len(each["reverse_kl"]) for each in stepper.statistics)
    assert metrics["tokens"] < sum(len(example.episode.completion) for example in examples)
    assert metrics["reward"] == np.mean([example.episode.transcript.reward for example in examples])
    assert metrics["grad_norm"] < 1e-4  # the environment's reward is logged, and not trained on


def test_earlier_turns_are_not_computed_again(in_lookup, monkeypatch):
    stepper, seen, roll_out = tiny.Stepper("distill", in_lookup | {"batch.samples_per_prompt": 1}), [], Sampler.roll_out
    monkeypatch.setattr(Sampler, "roll_out", lambda *args, **more: seen.append(roll_out(*args, **more)) or seen[-1])
    episodes = [example.episode for example in stepper.step.sample(stepper.state, 1).examples]
    given = sum(len(episode.completion) - episode.trained_tokens for episode in episodes)
    assert given
    assert sum(seen[0].counters.drawn) == sum(episode.trained_tokens for episode in episodes)
    assert seen[0].counters.prefilled <= sum(len(episode.prompt) - 1 for episode in episodes) + given


@pytest.mark.slow
def test_rl_trains_on_the_environments_reward_and_resumes_bit_for_bit(in_lookup, tmp_path):
    settings = in_lookup | {"teacher.model": "", "reward.name": "", "steps": 3}
    settings |= {
        "eval.tasks": "environment",
        "eval.data.environment": in_lookup["data.path"],
        "eval.max_new_tokens": 24,
    }
    whole = tiny.train("rl", tmp_path / "whole", settings)
    for steps in (1, 3):
        resumed = tiny.train("rl", tmp_path / "resumed", settings | {"steps": steps})
    assert tiny.without_times(resumed.metrics()) == tiny.without_times(whole.metrics())
    np.testing.assert_equal(tiny.weights_of(resumed.path), tiny.weights_of(whole.path))
    assert whole.metrics()[0]["grad_norm"] > 0.01

    with pytest.raises(opd_jax.UserError, match="Give that as --environment"):
        opd_jax.evaluate(whole.path, "environment", in_lookup["data.path"])
    result = opd_jax.evaluate(whole.path, "environment", in_lookup["data.path"], environment=LOOKUP)
    assert result["rows"] == json.loads(whole.evaluation_files()[-1].read_text())["rows"]
    assert result["score"] == np.mean([row["reward"] for row in result["rows"]])
    page = opd_jax.report(whole.path, tmp_path / "report.html").read_text()
    assert "Turns" in page and 'class="text note environment"' in page


def test_sft_reads_sampled_rollouts_back_token_for_token(in_lookup, tmp_path):
    model, data, out = in_lookup["student.model"], in_lookup["data.path"], tmp_path / "written.jsonl"
    options = {"environment": LOOKUP, "max_new_tokens": 24, "temperature": 1.5}
    whole = opd_jax.sample_to_file(model, data, out, **options).read_bytes()
    out.write_bytes(whole[: len(whole) // 2])
    assert opd_jax.sample_to_file(model, data, out, **options).read_bytes() == whole
    rows = tiny.read_lines(out)
    assert [tool["function"]["name"] for tool in rows[0]["tools"]] == ["find"]
    (source,) = tiny.Stepper("sft", {"student.model": model, "data.path": out}).setup.sources
    for index, row in enumerate(rows):
        (episode,) = source.episodes(index)
        assert [ids.tolist() for _, ids in stretches(episode)] == row["sampled_tokens"]["pieces"]


def test_score_and_the_token_view_show_the_turns(in_lookup, caller):
    model, options = in_lookup["student.model"], {"environment": LOOKUP, "max_new_tokens": 24, "max_rows": 2}
    rows = opd_jax.score(model, caller / "model", in_lookup["data.path"], **options)
    written = opd_jax.sample(model, in_lookup["data.path"], **options)
    assert opd_jax.score(model, caller / "model", written) == rows
    row, view = rows[0], opd_jax.TokenView(rows[:1])
    assert [value is None for value in row["penalty"]] == row["from_environment"]
    given = [span for span in view.answers[0].spans if not hasattr(span, "penalty")]
    assert {(span.text, span.strength) for span in given} == {("<|im_start|>tx<|im_end|><|im_start|>a", 0)}
    assert [message["content"] for message in view.answers[0].prompt] == ["Q?"]
    assert view.html().count('class="opd-given"') == len(given)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("class E:\n    pass", "a class with a method reset"),
        ("class E:\n    def reset(self): pass\n    def tool(self, x): pass", "Cannot describe the tool tool"),
        ("class E:\n    def reset(self): return 1 / 0", "line 2, in reset"),
        ("class E:\n    def reset(self): pass\n    def get_reward(self): pass", "should return a finite number"),
    ],
)
def test_a_broken_environment_is_named(in_lookup, tmp_path, code, message):
    (tmp_path / "e.py").write_text(code)
    with pytest.raises(opd_jax.UserError, match=message):
        tiny.train("distill", tmp_path / "run", in_lookup | {"environment.name": f"{tmp_path}/e.py:E"})


def test_the_first_prompt_is_shown_with_the_tools_and_the_text_of_reset(in_lookup, capsys):
    introduce(set_up(opd_jax.load_config("distill", tiny.SMALL | in_lookup)), 0)
    assert "The first prompt is 'find<|im_start|>uQ?<|im_end|><|im_start|>a'" in capsys.readouterr().err


def test_a_template_without_tools_is_refused(distill, tmp_path):
    with pytest.raises(opd_jax.UserError, match="chat template"):
        tiny.train("distill", tmp_path, distill | {"environment.name": LOOKUP})


def test_the_columns_that_an_environment_reads_are_in_the_fingerprint(in_lookup, tmp_path):
    other = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "Q", "secret": secret} for secret in "xyzxyy"])
    ours, theirs = (
        set_up(opd_jax.load_config("distill", tiny.SMALL | in_lookup | more)) for more in ({}, {"data.path": other})
    )
    assert ours.inputs != theirs.inputs


@pytest.mark.slow
def test_a_served_teacher_scores_many_turns_as_a_local_one(in_lookup, caller, monkeypatch):
    from tests.helpers.servers import StandIn
    from tests.teachers.test_served import assert_same_steps

    def logprobs(weights, prompt, completion):  # the caller has one more token than the other tiny models
        ids = [*prompt, *completion]
        padded = np.pad(ids, (0, -len(ids) % 64))
        return log_softmax(
            np.asarray(logits(weights, padded))[len(prompt) - 1 : len(ids) - 1, : tiny.TOKENS + 1], axis=-1
        )

    logits = jax.jit(plain.logits)
    monkeypatch.setattr(plain, "logprobs", logprobs)
    server = StandIn("vllm", caller / "model")
    try:
        settings = in_lookup | {"teacher.model": caller / "model", "loss.name": "sampled_reverse_kl"}
        found, _ = assert_same_steps(settings, {"teacher.url": server.url}, steps=1)
    finally:
        server.shutdown()
        server.server_close()
    assert found["turns"] > 1.5
