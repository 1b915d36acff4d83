"""A teacher behind a server, against the same teacher on the student's devices."""

import itertools
import json
import shutil
import signal
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

import opd_jax
from opd_jax import config
from opd_jax.checkpoints.run import Run
from opd_jax.cli import main
from opd_jax.data.batch import Episode
from opd_jax.errors import UserError
from opd_jax.objectives.objective import Objective
from opd_jax.rollouts.engine import Engine
from opd_jax.teachers import servers
from opd_jax.teachers.compare import compare
from opd_jax.teachers.probes import Probe
from opd_jax.teachers.served import ServedTeacher
from tests.helpers import plain, tiny
from tests.helpers.servers import StandIn
from tests.runs.test_processes import launch, statuses, training, wait_for  # noqa: F401

both = pytest.mark.parametrize("kind", ["vllm", "sglang"])


@pytest.fixture
def serve(teacher, monkeypatch):
    monkeypatch.setattr(servers, "_BACKOFF_SECONDS", 0.001)
    monkeypatch.delenv(servers.API_KEY, raising=False)
    started = []

    def start(kind="vllm", model=teacher, **options):
        started.append(StandIn(kind, model, **options))
        return started[-1]

    yield start
    for server in started:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="module")
def chat(student, teacher):
    return tiny.chat_of(student, teacher)


def connect(server, chat, name="", **settings):
    return Probe(servers.connect(server.url, name, chat.vocabulary, config.Teacher(**settings)), chat)


def assert_same_steps(settings, served, steps=2):
    ours, reference = tiny.Stepper("distill", settings | served), tiny.Stepper("distill", settings)
    for number in range(1, steps + 1):
        (found, _), (expected, _) = ours(number), reference(number)
        for name in ("loss", "grad_norm", "tokens"):
            assert found[name] == pytest.approx(expected[name], rel=2e-4)
    for name, weight in reference.state.student.weights.items():
        np.testing.assert_allclose(ours.state.student.weights[name], weight, atol=5e-4)
    return found, expected


@both
@pytest.mark.slow
def test_a_run_equals_the_local_one_when_every_fifth_request_fails(serve, distill, kind):
    server = serve(kind)
    server.fault = lambda number: None if number % 5 else (429, 500, 503, "drop")[number // 5 % 4]
    found, _ = assert_same_steps(distill, {"teacher.url": server.url + "/v1"})
    assert server.failures >= 6
    assert found["reverse_kl"] == pytest.approx(found["loss"], abs=1e-4)
    assert "teacher_entropy" not in found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        ("vllm", {"loss.name": "reverse_kl", "loss.top_k": 20}),
        ("sglang", {"loss.name": "forward_kl", "loss.top_k": 4, "batch.rollout_share": 0.5}),
    ],
)
def test_top_k_losses_equal_the_local_ones(serve, distill, student, teacher, kind, loss):
    # vLLM does not tell of a stop token outside its top k, so it is exact where there is only one.
    models = {"student.model": student, "teacher.model": student} if kind == "vllm" else {}
    server = serve(kind, student if models else teacher)
    settings = distill | models | loss | {"teacher.system_prompt": "Be brief."}
    assert_same_steps(settings, {"teacher.url": server.url})


@both
def test_stopping_is_one_event_and_an_environments_tokens_are_left_out(serve, chat, student, teacher, kind):
    prompt, briefed = np.array([5, 6, 7]), np.array([9, 9, 5, 6, 7])
    completion = np.array([40, tiny.END_OF_TEXT, 41, 42, 43, tiny.TURN_END])
    mask = np.array([True, True, False, False, True, True])
    episodes = [Episode(prompt, completion, True, mask, briefed), Episode(prompt, completion[:2], True)]
    ours, weights = tiny.load(student), tiny.weights_of(teacher)
    served = ServedTeacher(connect(serve(kind), chat), ours.mesh, 20, concurrency=2)
    for episode, found in zip(episodes, compare(ours, served, episodes, chat.vocabulary), strict=True):
        trained = slice(None) if episode.mask is None else mask
        p = plain.logprobs(ours.weights, prompt, episode.completion)[trained]
        q = plain.logprobs(weights, episode.prompts[1], episode.completion)[trained]
        tokens, rows = episode.completion[trained], np.arange(len(p))
        ratio = np.asarray(plain.merged(p) - plain.merged(q))
        np.testing.assert_allclose(found["penalty"], ratio[rows, np.where(tokens < 256, tokens, -1)], atol=1e-4)
        np.testing.assert_allclose(found["teacher_logprobs"], q[rows, tokens], atol=1e-4)
        exact = (np.exp(plain.merged(p)) * ratio).sum(-1)
        assert np.all((found["reverse_kl"] > 0) & (found["reverse_kl"] < exact))


def test_a_teacher_that_is_sure_how_to_stop_is_asked_once(serve, chat, student):
    server, ours = serve(), tiny.load(student)
    served = ServedTeacher(connect(server, chat), ours.mesh, 0, concurrency=1)
    sure = np.log(np.where(np.arange(tiny.TOKENS) == tiny.TURN_END, 0.9999, 0.0001 / 258))
    server.tamper, server.asked = lambda number, rows: np.tile(sure, (len(rows), 1)), []
    listed = served._ask(Episode(np.array([5, 6]), np.array([tiny.END_OF_TEXT]), True))
    assert listed.logprobs == pytest.approx([0], abs=1e-3)
    assert len(server.asked) == 1


def test_requests_run_together_and_while_others_are_sampled(serve, distill, monkeypatch):
    server = serve()
    stepper = tiny.Stepper("distill", distill | {"teacher.url": server.url, "sampling.slots": 4})
    meeting, asked_by_then, decode = threading.Barrier(2, timeout=20), [], Engine.decode
    first = next(server.numbers)
    server.fault, server.asked = lambda number: number <= first + 2 and meeting.wait() and None, []

    def watched(*arguments, **options):
        time.sleep(0.05)
        asked_by_then.append(len(server.asked))
        return decode(*arguments, **options)

    monkeypatch.setattr(Engine, "decode", watched)
    _, examples = stepper(1)
    assert asked_by_then[-1] > 0
    assert not meeting.broken
    for example in examples:
        assert server.asked.count([*example.episode.prompt, *example.episode.completion]) == 1


@both
@pytest.mark.parametrize(
    ("part", "fault", "message"),
    [
        ("edit", lambda entries: entries.pop(), "scored 3 tokens of 4|another form"),
        ("edit", lambda entries: entries.append(entries.pop(-2)), "scored another token"),
        ("edit", lambda entries: entries.__setitem__(-1, None), "another form"),
        ("tamper", lambda number, rows: rows * np.nan, "gave nan"),
        ("tamper", lambda number, rows: rows - np.inf, "gave -"),
        ("tamper", lambda number, rows: rows + 20, "as a log-probability"),
        ("fault", lambda number: 503, "answered 503"),
        ("fault", lambda number: "drop", "did not answer"),
    ],
)
def test_a_wrong_reply_is_an_error(serve, chat, kind, part, fault, message):
    server = serve(kind)
    client = connect(server, chat, retries=2).server
    setattr(server, part, fault)
    with pytest.raises(UserError, match=message):
        client.entries([1, 2, 3, 4, 5, 6], 2)
    assert server.failures == (3 if part == "fault" else 0)


def test_a_slow_reply_is_asked_for_again(serve, chat):
    server = serve()
    expected, slow = connect(server, chat).server.entries([1, 2, 3], 1), threading.Event()
    client, number = connect(server, chat, timeout=0.3).server, next(server.numbers) + 1
    server.fault = lambda each: each == number and slow.wait(20) and "drop"
    assert client.entries([1, 2, 3], 1) == expected
    assert next(server.numbers) == number + 2
    slow.set()


@both
def test_the_server_is_checked_at_the_start(serve, chat, tmp_path, kind):
    with pytest.raises(UserError, match="has another tokenizer"):
        connect(serve(kind, tiny.write_model(tmp_path / "swapped", tokenizer={"swap": "ae"})), chat)
    server, replica, chosen = serve(kind), threading.local(), itertools.cycle([0, 0, 1])

    def by_connection(number, rows):
        replica.shift = getattr(replica, "shift", None) or [next(chosen)]
        return rows - replica.shift[0]

    server.tamper = by_connection
    with pytest.raises(UserError, match="does not repeat its own scores"):
        connect(server, chat)


@pytest.mark.parametrize(("kind", "cache", "most"), [("vllm", 400, 399), ("sglang", 400, 393), ("sglang", 300, 293)])
def test_the_servers_limit_is_known_at_the_start(serve, chat, kind, cache, most):
    server = serve(kind, context=400)
    server.cache, client = cache, connect(server, chat).server
    client.check_room(most, 0)
    with pytest.raises(UserError, match="Lower max_new_tokens"):
        client.check_room(most + 1, 0)


@both
def test_a_served_adapter_teaches_and_not_its_base(serve, chat, student, kind):
    server, ids = serve(kind, context=400), [5, 6, 7, 8]
    server.adapters["tuned"] = tiny.weights_of(student)
    client = connect(server, chat, "tuned").server
    expected = plain.logprobs(server.adapters["tuned"], ids[:3], ids[3:])[0, 8]
    assert client.entries(ids, 3)[0][8] == pytest.approx(float(expected), abs=1e-5)
    assert client.context < 400


@pytest.mark.parametrize("is_wrong", [lambda length: 20 < length < 30, lambda length: length > 200])
def test_a_server_that_is_wrong_at_some_lengths_is_refused(serve, chat, is_wrong):
    server = serve()
    server.tamper = lambda number, rows: rows - is_wrong(len(rows))
    with pytest.raises(UserError, match="scores the same tokens otherwise"):
        connect(server, chat).check_lengths(300)


@pytest.mark.parametrize("change", ["weights", "name", "lengths"])
def test_a_server_that_changes_stops_the_run_before_an_update(serve, distill, student, change):
    server = serve("sglang")
    stepper = tiny.Stepper("distill", distill | {"teacher.url": server.url})
    if change == "weights":
        server.weights = tiny.weights_of(student)
    elif change == "name":
        server.name = "another"
    else:
        server.tamper = lambda number, rows: rows - len(rows) * (len(rows) < 100) / 2
    with pytest.raises(UserError, match=r"no longer|scores the same tokens otherwise"):
        stepper(1)
    assert not stepper.state.consumed


@pytest.mark.slow
def test_a_run_with_a_stalled_teacher_exits_on_sigterm(serve, distill, launch, tmp_path):  # noqa: F811
    server, run, stalled, released = serve(), Run(tmp_path / "run"), threading.Event(), threading.Event()
    server.fault = lambda number: run.exists and run.metrics() and (stalled.set() or released.wait(900)) and "drop"
    processes = launch(*training(run.path, distill | {"teacher.url": server.url}))
    wait_for(stalled.is_set, processes)
    processes[0].send_signal(signal.SIGTERM)
    assert processes[0].wait(60) == 128 + signal.SIGTERM
    assert run.last_step == 1
    released.set()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss.name": "reverse_kl"}, "whole distribution.*loss.top_k=20"),
        ({"loss.baseline": True}, "whole distribution.*without loss.baseline"),
        ({"loss.name": "jsd", "loss.top_k": 21}, "greater than max allowed: 20"),
        ({"sampling.temperature": 0.7}, "at temperature 1"),
        ({"teacher.ema": 0.9}, "means nothing with a served teacher"),
        ({"teacher.model": ""}, "needs teacher.model too"),
        ({"teacher.url": "", "teacher.retries": 1}, "means nothing where no teacher is served"),
        ({"teacher.url": "http://me:secret@127.0.0.1"}, "^teacher.url: give a URL such as [^@]*$"),
    ],
)
def test_what_a_server_cannot_give_is_refused(serve, distill, settings, message):
    with pytest.raises(UserError, match=message):
        tiny.Stepper("distill", distill | {"teacher.url": serve().url} | settings)


def test_a_loss_says_whether_it_reads_the_teachers_whole_distribution():
    assert not Objective.of("sampled_reverse_kl", discount=0.5).needs.whole_teacher
    assert not Objective.of("jsd", top_k=3).needs.whole_teacher
    assert Objective.of("forward_kl").needs.whole_teacher


@pytest.mark.slow
def test_a_run_that_loses_its_server_saves_and_resumes_and_tells_no_key(serve, distill, tmp_path, monkeypatch, capfd):
    first, second = serve(key="sesame"), serve("sglang", key="sesame")
    settings = distill | {"steps": 3, "optimizer.updates_per_batch": 2}
    with pytest.raises(UserError, match=f"Set {servers.API_KEY}"):
        tiny.train("distill", tmp_path / "run", settings | {"teacher.url": first.url})
    monkeypatch.setenv(servers.API_KEY, "sesame")
    first.fault = lambda number: 500 if Run(tmp_path / "run").exists and Run(tmp_path / "run").metrics() else None
    assert main(list(map(str, training(tmp_path / "run", settings | {"teacher.url": first.url, "teacher.retries": 1}))))
    assert Run(tmp_path / "run").last_step == 1

    run = tiny.train("distill", tmp_path / "run", settings | {"teacher.url": second.url})
    expected = tiny.train("distill", tmp_path / "local", settings).metrics()
    assert [line["loss"] for line in run.metrics()] == pytest.approx([line["loss"] for line in expected], rel=1e-3)
    printed = "".join(capfd.readouterr())
    assert "[key]" in printed
    assert not any(b"sesame" in data for data in [printed.encode(), *tiny.snapshot(run.path).values()])
    second.weights = tiny.weights_of(settings["student.model"])
    with pytest.raises(UserError, match="the served teacher of data has changed"):
        tiny.train("distill", run.path, settings | {"teacher.url": second.url, "steps": 4})
    second.name = "bigger"
    with pytest.raises(UserError, match="the teacher of data has changed"):
        tiny.train("distill", run.path, settings | {"teacher.url": second.url, "steps": 4})


@pytest.mark.slow
def test_a_mixture_has_served_and_local_teachers(serve, distill, prompts, teacher, tmp_path):
    second, third = (tiny.write_model(tmp_path / str(seed), seed) for seed in (2, 3))
    settings = {key: value for key, value in distill.items() if key != "data.path"}
    settings |= {f"mixture.{name}.path": prompts for name in "abc"}
    settings |= {"mixture.b.teacher": second, "mixture.c.teacher": third, "teacher.context_column": "answer"}
    a, b = serve(), serve("sglang", second)
    assert_same_steps(settings, {"teacher.url": a.url, "mixture.b.teacher_url": b.url})
    assert min(len(a.asked), len(b.asked)) > 6


@pytest.mark.slow
def test_score_eval_and_steps_need_no_weights_of_a_served_teacher(serve, distill, student, teacher, prompts, tmp_path):
    url, bare = serve("sglang").url, shutil.copytree(teacher, tmp_path / "bare")
    (bare / "model.safetensors").unlink()
    (bare / "config.json").write_text(json.dumps({"model_type": "unheard_of", "eos_token_id": [258, 256]}))
    options = {"dtype": "float32", "max_new_tokens": 8}
    local = opd_jax.score(student, teacher, prompts, **options)
    words = ["--teacher", bare, "--teacher-url", url, "--data", prompts, "--dtype", "float32", "--max-new-tokens", 8]
    outputs = ["--out", tmp_path / "out.jsonl", "--html", tmp_path / "view.html"]
    assert main(list(map(str, ["score", "--student", student, *words, *outputs]))) == 0
    rows = tiny.read_lines(tmp_path / "out.jsonl")
    for found, expected in zip(rows, local, strict=True):
        for name in ("teacher_logprobs", "penalty"):
            assert found[name] == pytest.approx(expected[name], abs=1e-4)
    assert "top-20 KL" in (tmp_path / "view.html").read_text()

    assert (
        main(list(map(str, ["eval", "--model", student, "--task", "kl", *words, "--out", tmp_path / "kl.json"]))) == 0
    )
    found = [row["reverse_kl"] for row in json.loads((tmp_path / "kl.json").read_text())["rows"]]
    assert found == pytest.approx([np.mean(row["reverse_kl"]) for row in rows], abs=1e-5)

    served = {"teacher.model": bare, "teacher.url": url}
    ours, reference = (
        opd_jax.Steps(opd_jax.load_config("distill", tiny.SMALL | distill | more)) for more in (served, {})
    )
    rollouts = ours.sample()
    rollouts[0] = replace(rollouts[0], completion=rollouts[0].completion[::-1].copy())
    for found, expected in zip(ours.score(rollouts), reference.score(rollouts), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    evaluated = {"eval.tasks": "kl", "eval.data.kl": prompts, "steps": 1}
    assert list(tiny.train("distill", tmp_path / "run", distill | served | evaluated).path.glob("evaluations/*/1.json"))


@pytest.mark.slow
def test_two_hosts_stop_together_when_one_loses_the_server(serve, distill, launch, tmp_path):  # noqa: F811
    server, run = serve(), Run(tmp_path / "run")
    settings = distill | {"teacher.url": server.url, "teacher.retries": 0}
    server.fault = lambda number: 500 if not server.failures and run.exists and run.metrics() else None
    assert all(statuses(launch(*training(run.path, settings | {"steps": 3}), hosts=2)))
    assert run.last_step in (1, 2)
    expected = tiny.Stepper("distill", distill)(1)[0]
    assert run.metrics()[0]["loss"] == pytest.approx(expected["loss"], rel=1e-3)
