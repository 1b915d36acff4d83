"""Real processes: several devices, several hosts on loopback, signals and kills."""

import json
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import opd_jax
from opd_jax.checkpoints.run import Run
from tests.helpers import routing, tiny

pytestmark = pytest.mark.slow
PATIENCE = 400


@pytest.fixture
def launch():
    started = []

    def start(*words, devices=1, hosts=1, **options):
        """One process for each host."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            cluster = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", hosts, "--process-id"]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        for host in range(hosts):
            command = [sys.executable, "-m", "opd_jax", *words, *([*cluster, host] if hosts > 1 else [])]
            started.append(subprocess.Popen(list(map(str, command)), env=environment, **options))
        return started[-hosts:]

    yield start
    for process in started:
        process.kill()
        process.wait()


def statuses(processes):
    return [process.wait(PATIENCE) for process in processes]


def wait_for(condition, processes):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes)
        time.sleep(0.01)


def training(workdir, settings):
    return ["train", "--config", "distill", "--workdir", workdir, *tiny.flags(settings)]


def assert_runs_agree(ours, expected):
    """The same tokens are drawn, and the losses and gradients agree within 1e-4."""
    for line, other in zip(*(tiny.without_times(Run(path).metrics()) for path in (ours, expected)), strict=True):
        for name in ("padding_share", "top_k_overlap", "busy_share"):  # these follow the packing and the slots
            assert (line.pop(name, None) is None) == (other.pop(name, None) is None)
        assert line == pytest.approx(other, rel=1e-4, abs=1e-5)
    ours, expected = tiny.weights_of(ours), tiny.weights_of(expected)
    for name in expected:
        np.testing.assert_allclose(ours[name], expected[name], atol=1e-5, err_msg=name)


# With this epsilon, Adam's update is linear in the gradient, so weights agree as closely as gradients do.
LINEAR = {"optimizer.epsilon": 1.0, "optimizer.learning_rate": 0.5, "loss.discount": 0.5, "batch.prompts": 5}


@pytest.mark.parametrize(("mesh", "rank"), [((2, 2, 2), 0), ((1, 2, 4), 4)])
def test_eight_devices_match_one_and_checkpoints_cross_meshes(launch, distill, tmp_path, mesh, rank):
    settings = distill | LINEAR | {"steps": 3, "lora.rank": rank}
    tiny.train("distill", tmp_path / "one", settings)
    tiny.train("distill", tmp_path / "eight", settings | {"steps": 1})
    shape = dict(zip(("mesh.data", "mesh.fsdp", "mesh.tensor"), mesh, strict=True))
    assert statuses(launch(*training(tmp_path / "eight", settings | shape), devices=8)) == [0]
    assert_runs_agree(tmp_path / "eight", tmp_path / "one")


@pytest.mark.reference
@pytest.mark.parametrize("variant", ["qwen3-moe", "qwen3.5"])
def test_experts_and_hybrids_on_eight_devices_match_one(launch, prompts, teacher, tmp_path, variant):
    from tests.models.test_against_pytorch import write_variant

    settings = {"student.model": write_variant(tmp_path / "m", variant), "teacher.model": teacher, "data.path": prompts}
    settings |= LINEAR | {"steps": 1}
    tiny.train("distill", tmp_path / "one", settings)
    mesh = {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2}
    assert statuses(launch(*training(tmp_path / "eight", settings | mesh), devices=8)) == [0]
    assert_runs_agree(tmp_path / "eight", tmp_path / "one")


def test_a_run_moves_to_an_expert_axis_across_two_hosts_and_back(launch, distill, tmp_path):
    model = tiny.write_untrained(tmp_path / "untrained", routing.CONFIG)
    settings = distill | LINEAR | {"student.model": model, "student.random_init": True, "steps": 3}
    tiny.train("distill", tmp_path / "one", settings)
    tiny.train("distill", tmp_path / "moved", settings | {"steps": 1})
    on_two_hosts = settings | {"steps": 2, "mesh.fsdp": 2, "mesh.expert": 2, "sampling.tensor": 2}
    assert statuses(launch(*training(tmp_path / "moved", on_two_hosts), devices=2, hosts=2)) == [0, 0]
    tiny.train("distill", tmp_path / "moved", settings)
    assert_runs_agree(tmp_path / "moved", tmp_path / "one")


@pytest.mark.parametrize("tensor", [1, 4], ids=["rows-across-hosts", "tensor-across-hosts"])
def test_two_hosts_train_and_evaluate_like_one(launch, distill, prompts, tmp_path, tensor):
    evaluation = {"eval.tasks": "kl", "eval.data.kl": prompts, "eval.max_new_tokens": 8, "eval.max_rows": 7}
    settings = distill | LINEAR | evaluation | {"reward.name": "contains"}
    tiny.train("distill", tmp_path / "one", settings)
    assert statuses(launch(*training(tmp_path / "two", settings | {"mesh.tensor": tensor}), devices=2, hosts=2)) == [
        0,
        0,
    ]
    assert_runs_agree(tmp_path / "two", tmp_path / "one")
    one, two = (json.loads(next(tmp_path.glob(f"{name}/evaluations/*/2.json")).read_text()) for name in ("one", "two"))
    assert [row["response"] for row in two["rows"]] == [row["response"] for row in one["rows"]]
    assert two["reverse_kl"] == pytest.approx(one["reverse_kl"], rel=1e-4)


def two_hosts(tmp_path, code):
    """Runs the code on two hosts, with `host` set."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = tmp_path / "script.py"
    script.write_text(f"import sys, opd_jax\nhost = int(sys.argv[1])\nopd_jax.connect({address!r}, 2, host)\n{code}")
    hosts = [subprocess.Popen([sys.executable, script, host], stderr=subprocess.PIPE, text=True) for host in "01"]
    try:
        messages = [process.communicate(timeout=PATIENCE)[1] for process in hosts]
    finally:
        for process in hosts:
            process.kill()
    assert [process.returncode for process in hosts] == [0, 0], messages


def test_hosts_that_differ_refuse_to_start_and_one_hosts_error_saves_on_all(distill, tmp_path):
    other = tiny.write_rows(tmp_path / "other.jsonl", [{"prompt": "a"}])
    (tmp_path / "reward.py").write_text(
        "import jax\ncalls = []\ndef score(response, row):\n    calls.append(1)\n"
        "    return 1 / (jax.process_index() == 0 or len(calls) <= 8)"
    )
    stale = {
        "optimizer.learning_rate": 0,
        "data.path": str(other),
        "teacher.model": str(tiny.write_model(tmp_path / "t", 5)),
    }
    code = f"""
import pytest
settings, run = { ({key: str(value) for key, value in (tiny.SMALL | distill).items()}) }, {str(tmp_path / "run")!r}
for key, value in {stale}.items():
    with pytest.raises(opd_jax.UserError, match="The hosts differ"):
        opd_jax.train(opd_jax.load_config("distill", settings | ({{key: value}} if host else {{}})), run)
with pytest.raises(opd_jax.UserError, match="ZeroDivisionError"):
    opd_jax.train(opd_jax.load_config("distill", settings | {{"reward.name": "{tmp_path}/reward.py:score"}}), run)
"""
    two_hosts(tmp_path, code)
    assert Run(tmp_path / "run").last_step == 1


def test_the_three_steps_on_two_hosts_train_as_the_loop_does_on_one(distill, tmp_path):
    settings = tiny.SMALL | distill | LINEAR | {"loss.discount": 0}
    code = f"""
steps = opd_jax.Steps(opd_jax.load_config("distill", { ({key: str(value) for key, value in settings.items()}) }))
for _ in range(2):
    rollouts = steps.sample()
    steps.update(rollouts, [theirs - ours.sampler_logprobs for ours, theirs in zip(rollouts, steps.score(rollouts))])
steps.save({str(tmp_path / "two")!r})
"""
    two_hosts(tmp_path, code)
    expected = tiny.weights_of(tiny.train("distill", tmp_path / "one", settings).path)
    for name, weight in tiny.weights_of(tmp_path / "two").items():
        np.testing.assert_allclose(weight, expected[name], atol=1e-5, err_msg=name)


@pytest.fixture
def with_tools(tmp_path):
    tiny.write_caller(tmp_path)
    return {
        "student.model": tmp_path / "run",
        "teacher.model": tmp_path / "model",
        "data.path": tmp_path / "prompts.jsonl",
        "environment.name": f"{tiny.HELPERS / 'environments.py'}:Lookup",
        "reward.name": "environment",
        "sampling.max_new_tokens": 24,
    }


def test_two_hosts_use_tools_like_one(launch, with_tools, tmp_path):
    settings = with_tools | LINEAR | {"optimizer.learning_rate": 0.05}
    assert tiny.train("distill", tmp_path / "one", settings).metrics()[1]["tool_calls"] > 0.5
    assert statuses(launch(*training(tmp_path / "two", settings), devices=2, hosts=2)) == [0, 0]
    assert_runs_agree(tmp_path / "two", tmp_path / "one")


def test_a_killed_run_with_tools_resumes_bit_for_bit(launch, with_tools, tmp_path):
    settings = with_tools | {"steps": 16, "checkpoint.every": 2, "optimizer.learning_rate": 1e-4}
    calm, run = tiny.train("distill", tmp_path / "calm", settings), Run(tmp_path / "killed")
    processes = launch(*training(run.path, settings))
    wait_for(lambda: run.last_step, processes)
    processes[0].kill()
    assert statuses(processes) == [-signal.SIGKILL]
    assert run.last_step < 16

    tiny.train("distill", run.path, settings)
    assert calm.metrics()[-1]["tool_calls"] > 0.5
    assert tiny.without_times(run.metrics()) == tiny.without_times(calm.metrics())
    np.testing.assert_equal(tiny.weights_of(run.path), tiny.weights_of(calm.path))


def test_two_hosts_sample_evaluate_and_export_like_one(launch, finished_run, prompts, tmp_path):
    model, options = finished_run.path, ["--data", prompts, "--max-new-tokens", 8, "--dtype", "float32"]
    for command in (
        ["export", "--out", tmp_path / "export", "--dtype", "float32"],
        ["sample", "--out", tmp_path / "sample.jsonl", *options],
        ["eval", "--out", tmp_path / "eval.json", "--task", "qa", *options],
    ):
        assert statuses(launch(*command, "--model", model, devices=2, hosts=2)) == [0, 0]
    score = ["score", "--student", model, "--teacher", f"{model}@2", "--out", tmp_path / "scores.jsonl", *options]
    assert statuses(launch(*score, devices=2, hosts=2)) == [0, 0]
    scores = opd_jax.score(model, f"{model}@2", prompts, max_new_tokens=8)
    for row, expected in zip(tiny.read_lines(tmp_path / "scores.jsonl"), scores, strict=True):
        assert row["token_ids"] == expected["token_ids"]
        np.testing.assert_allclose(row["reverse_kl"], expected["reverse_kl"], atol=1e-4)
    np.testing.assert_equal(tiny.real_weights_of(tmp_path / "export"), tiny.real_weights_of(model))
    expected = opd_jax.sample(model, prompts, max_new_tokens=8, dtype="float32")
    assert tiny.read_lines(tmp_path / "sample.jsonl") == expected
    responses = [row["response"] for row in json.loads((tmp_path / "eval.json").read_text())["rows"]]
    assert responses == [row["messages"][-1]["content"] for row in expected]


def test_two_hosts_survive_a_kill_and_a_sigterm(launch, distill, tmp_path):
    settings = distill | {"steps": 24, "checkpoint.every": 4}
    assert statuses(launch(*training(tmp_path / "calm", settings), devices=2, hosts=2)) == [0, 0]
    run, command = Run(tmp_path / "run"), training(tmp_path / "run", settings)

    hosts = launch(*command, devices=2, hosts=2)
    wait_for(lambda: run.last_step, hosts)
    hosts[1].kill()
    assert all(statuses(hosts))

    hosts, reached = launch(*command, devices=2, hosts=2), len(run.metrics())
    wait_for(lambda: len(run.metrics()) > reached, hosts)
    hosts[1].terminate()
    assert statuses(hosts) == [128 + signal.SIGTERM] * 2
    assert run.last_step == len(run.metrics()) < 24

    assert statuses(launch(*command, devices=2, hosts=2)) == [0, 0]
    np.testing.assert_equal(tiny.weights_of(run.path), tiny.weights_of(tmp_path / "calm"))
    assert tiny.without_times(run.metrics()) == tiny.without_times(Run(tmp_path / "calm").metrics())


def test_twenty_kills_and_a_ctrl_c_change_nothing(launch, distill, tmp_path):
    settings, chance = (
        distill | {"steps": 10_000, "checkpoint.every": 2, "checkpoint.keep_weights_every": 0},
        random.Random(0),
    )
    run, start_up = Run(tmp_path / "run"), 0
    for kill in range(21):
        reached, began = len(run.metrics()), time.monotonic()
        processes = launch(*training(run.path, settings))
        if kill % 4 == 1:  # while starting up or restoring
            time.sleep(chance.uniform(0.2, 0.9) * start_up)
        else:
            wait_for(lambda: len(run.metrics()) > reached, processes)  # noqa: B023
            start_up = time.monotonic() - began
            time.sleep(chance.uniform(0, 0.3))
        number = signal.SIGKILL if kill < 20 else signal.SIGINT
        processes[0].send_signal(number)
        assert statuses(processes) == [-number if kill < 20 else 128 + number]
    assert run.last_step == len(run.metrics())
    settings |= {"steps": run.last_step + 2, "checkpoint.every": 10_000}
    tiny.train("distill", run.path, settings)
    calm = tiny.train("distill", tmp_path / "calm", settings)
    np.testing.assert_equal(tiny.weights_of(run.path), tiny.weights_of(calm.path))
    assert tiny.without_times(run.metrics()) == tiny.without_times(calm.metrics())


def test_a_full_disk_stops_the_run_and_spares_the_last_checkpoint(launch, distill, finished_run, tmp_path):
    settings = distill | {"checkpoint.every": 1, "checkpoint.keep": 1, "checkpoint.keep_weights_every": 0}
    run = tiny.train("distill", tmp_path, settings)
    (process,) = launch(*training(tmp_path, settings | {"steps": 4}), stderr=subprocess.PIPE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
    assert b"error: Cannot write a checkpoint" in process.communicate(timeout=PATIENCE)[1]
    assert (process.returncode, run.last_step) == (1, 2)
    tiny.train("distill", tmp_path, settings | {"steps": 4})
    np.testing.assert_equal(tiny.weights_of(tmp_path), tiny.weights_of(finished_run.path))


def test_a_sweep_on_two_hosts_goes_on_past_a_failure(launch, distill, tmp_path):
    (tmp_path / "two/seed=1/samples").mkdir(parents=True)
    command = ["sweep", "--config", "distill", "--workdir", tmp_path / "two", *tiny.flags(distill | LINEAR)]
    assert statuses(launch(*command, "--grid", "seed=1,0", devices=2, hosts=2)) == [2, 2]
    assert_runs_agree(tmp_path / "two/seed=0", tiny.train("distill", tmp_path / "one", distill | LINEAR).path)


def test_cells_run_side_by_side(distill, finished_run, tmp_path):
    cells = opd_jax.sweep("distill", tmp_path, {"seed": [0, 1]}, tiny.SMALL | distill | {"steps": 4}, gpus=["0", "1"])
    assert [cell.run.last_step for cell in cells] == [4, 4]
    np.testing.assert_equal(tiny.weights_of(cells[0].run.path), tiny.weights_of(finished_run.path))


def test_a_killed_sweep_finishes_and_reports(launch, distill, tmp_path):
    grids = ["--grid", "loss.discount=0,0.5,0.9,1", "--grid", "seed=0,1,2"]
    command = [
        "sweep",
        "--config",
        "distill",
        "--workdir",
        tmp_path,
        *tiny.flags(distill | {"steps": 4, "checkpoint.every": 2}),
        *grids,
    ]
    processes = launch(*command)
    wait_for(lambda: len(list(tmp_path.glob("*/checkpoints/2"))) >= 6, processes)
    processes[0].kill()
    statuses(processes)
    first = tiny.snapshot(tmp_path / "loss.discount=0,seed=0")
    assert statuses(launch(*command)) == [0]
    assert tiny.snapshot(tmp_path / "loss.discount=0,seed=0") == first
    assert [[line["step"] for line in Run(path).metrics()] for path in tmp_path.iterdir()] == [[1, 2, 3, 4]] * 12
    assert statuses(launch("report", tmp_path, "--out", tmp_path / "report.html")) == [0]
    assert "loss.discount=0.9" in (tmp_path / "report.html").read_text()
