"""Uneven work on a tensor axis, where a collective that only some shards reach would hang."""

import json
import os
import socket
import subprocess
import sys

import pytest

from opd_jax.checkpoints.run import Run
from tests.helpers import tiny, uneven

pytestmark = pytest.mark.slow
PATIENCE = 400
QWEN3 = {key: value for key, value in tiny.QWEN3_5.items() if not key.startswith("linear")}
QWEN3 |= {"model_type": "qwen3", "num_hidden_layers": 2, "num_key_value_heads": 1}
CONFIGS = {
    "qwen3": QWEN3,
    "qwen3-moe": QWEN3
    | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3.5": tiny.QWEN3_5 | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, config in CONFIGS.items():
        tiny.write_untrained(root / name, config | {"vocab_size": 151_936, "initializer_range": 0.2})
    tiny.write_untrained(root / "small", QWEN3)
    return root


@pytest.fixture(scope="module")
def on_one_device(models):
    return uneven.run(models, tensor=1)


def outputs(commands, devices):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    started = [
        subprocess.Popen([sys.executable, *map(str, words)], env=environment, stdout=subprocess.PIPE)
        for words in commands
    ]
    try:
        texts = [process.communicate(timeout=PATIENCE)[0] for process in reversed(started)][::-1]
    finally:
        for process in started:
            process.kill()
    assert [process.returncode for process in started] == [0] * len(started)
    return texts


@pytest.mark.parametrize("hosts", [1, 2])
def test_four_devices_draw_the_tokens_of_one_and_share_one_prompt_evenly(models, on_one_device, hosts):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [uneven.__file__, models]
    commands = [command] if hosts == 1 else [[*command, address, host] for host in range(hosts)]
    for host, text in enumerate(outputs(commands, 4 // hosts)):
        found = json.loads(text.splitlines()[-1])
        for name, expected in on_one_device.items():
            assert found[name]["tokens"] == expected["tokens"], name
        assert all(found[name]["gap"] < 1e-3 for name in CONFIGS)
        first, second = found["one prompt"]["drawn"]  # on two hosts, each has one copy
        assert first == pytest.approx(second, rel=0.1)
        assert found["one prompt"]["answered"] == [
            x for x in on_one_device["one prompt"]["answered"] if x % hosts == host
        ]


def test_training_ends_when_the_row_shards_have_unequal_work(models, prompts, tmp_path):
    teacher = tiny.write_model(tmp_path / "teacher", vocab_size=151_936)
    settings = {"student.model": models / "qwen3.5", "student.random_init": True, "teacher.model": teacher}
    settings |= {"data.path": prompts, "steps": 1, "batch.prompts": 1, "batch.samples_per_prompt": 3}
    settings |= {"sampling.max_new_tokens": 200, "mesh.fsdp": 2, "mesh.tensor": 2, "sampling.tensor": 2}
    outputs(
        [["-m", "opd_jax", "train", "--config", "distill", "--workdir", tmp_path / "run", *tiny.flags(settings)]], 4
    )
    (metrics,) = Run(tmp_path / "run").metrics()
    assert metrics["stop_rate"] > 0 and metrics["sampler_gap"] < 1e-4
