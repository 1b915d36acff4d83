"""Loading on several hosts, and the hub's refusals, against a stand-in on loopback."""

import json
import os
import socket
import subprocess
import sys
from unittest import mock

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from opd_jax.checkpoints.weight_files import StoredTensor, share_of
from opd_jax.cli import main
from tests.helpers import tiny
from tests.helpers.hub import Hub

HOSTS, FILES = 3, 4


def split_into_files(folder, tensors):
    (folder / "model.safetensors").unlink(missing_ok=True)
    index = {}
    for number, names in enumerate(np.array_split(sorted(tensors), FILES)):
        save_file({str(name): tensors[name] for name in names}, folder / f"{number}.safetensors")
        index |= dict.fromkeys(map(str, names), f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def dense_model(folder):
    """With a copy of its tied head, as Qwen3's small models have, and an embedding larger than a host's share."""
    tiny.write_model(folder, hidden_size=96, intermediate_size=96, num_hidden_layers=12, vocab_size=18000)
    tensors = load_file(folder / "model.safetensors")
    return split_into_files(folder, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}), tensors


def experts_model(folder):
    """With fused experts, and attention in FP8. It returns the tensors as the decoder should have them."""
    sizes = {
        "hidden_size": 96,
        "moe_intermediate_size": 96,
        "num_experts": 12,
        "num_experts_per_tok": 2,
        "head_dim": 24,
    }
    tiny.write_model(
        folder, model_type="qwen3", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]}, **sizes
    )
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"qwen3"', '"qwen3_moe"'))
    plain = {name: x for name, x in load_file(folder / "model.safetensors").items() if ".mlp." not in name}
    stored, random = dict(plain), np.random.default_rng(0)
    for layer in ("model.layers.0", "model.layers.1"):
        gate, up, down = random.normal(size=(3, 12, 96, 96)).astype(np.float32)
        stored[f"{layer}.mlp.gate.weight"] = plain[f"{layer}.mlp.gate.weight"] = gate[:, 0].copy()
        stored |= {f"{layer}.mlp.experts.gate_up_proj": np.hstack([gate, up]), f"{layer}.mlp.experts.down_proj": down}
        for name, matrices in {"gate": gate, "up": up, "down": down}.items():
            plain |= {f"{layer}.mlp.experts.{number}.{name}_proj.weight": x for number, x in enumerate(matrices)}
        name, scales = f"{layer}.self_attn.q_proj.weight", random.random((3, 3), np.float32)
        stored |= {name: plain[name].astype(jnp.float8_e4m3fn), f"{name}_scale_inv": scales}
        plain[name] = stored[name].astype(np.float32) * np.kron(scales, np.ones((32, 32), np.float32))
    return split_into_files(folder, stored), plain


def unstacked(weights):
    for name, weight in weights.items():
        if not name.startswith("block."):
            yield f"model.{name}", weight
            continue
        for place in np.ndindex(weight.shape[: 1 + (".experts." in name)]):
            pattern = name.replace("block.0.", "model.layers.{}.").replace(".experts.", ".experts.{}.")
            yield pattern.format(*place), weight[place]


@pytest.mark.slow
def test_each_host_fetches_its_share_in_a_few_requests_and_all_end_with_the_model(tmp_path):
    models = {"org/dense": dense_model(tmp_path / "dense"), "org/experts": experts_model(tmp_path / "experts")}
    hub = Hub({name: folder for name, (folder, _) in models.items()})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        command = [sys.executable, tiny.HELPERS / "load_on_hosts.py", f"127.0.0.1:{probe.getsockname()[1]}", str(HOSTS)]
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    hosts = [
        subprocess.Popen(
            [*command, str(host), tmp_path, *models],
            env=environment | {"JAX_NUM_CPU_DEVICES": "2", "HF_HOME": str(tmp_path / f"{host}"), "HF_TOKEN": f"{host}"},
        )
        for host in range(HOSTS)
    ]
    try:
        assert [process.wait(400) for process in hosts] == [0] * HOSTS
    finally:
        hub.shutdown()
        for process in hosts:
            process.kill()

    for number, (name, (folder, expected)) in enumerate(models.items()):
        share = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / HOSTS
        for host in range(HOSTS):
            own = [(path, size) for token, path, size in hub.requests if token == str(host) and name in path]
            weights = [size for path, size in own if path.endswith(".safetensors")]
            print(f"{name}, host {host}: {sum(weights) / share:.3f} shares in {len(weights)} of {len(own)} requests")
            assert sum(weights) < 1.2 * share
            assert len(weights) <= 2 * FILES and len(own) - len(weights) < 16
            np.testing.assert_equal(dict(unstacked(np.load(tmp_path / f"{number}-{host}.npz"))), expected)


@pytest.mark.parametrize("hosts", [1, 16, 256])
def test_every_row_of_qwen3_32b_is_in_one_share_and_the_shares_are_equal(hosts):
    layer = [
        [5120],
        [8192, 5120],
        [1024, 5120],
        [1024, 5120],
        [5120, 8192],
        [25600, 5120],
        [25600, 5120],
        [5120, 25600],
    ]
    tensors = [StoredTensor(None, 0, "BF16", shape) for shape in [[151936, 5120], *layer * 64, [151936, 5120]]]
    shares = [share_of(tensors, host, hosts) for host in range(hosts)]
    for tensor in tensors:
        runs = [share[tensor] for share in shares if tensor in share]
        assert [0, *(run.stop for run in runs)] == [*(run.start for run in runs), tensor.shape[0]]
    sizes = [sum(len(rows) * x.row_bytes for x, rows in share.items()) for share in shares]
    assert max(sizes) < 1.001 * sum(sizes) / hosts


@pytest.mark.parametrize(
    ("answer", "offline", "status"),
    [(404, False, 2), (401, False, 2), (429, False, 1), (503, False, 1), (None, False, 1), (None, True, 2)],
)
def test_a_name_that_the_hub_refuses_is_the_users_error_and_an_outage_is_not(monkeypatch, answer, offline, status):
    error = huggingface_hub.errors.LocalEntryNotFoundError("no answer")
    if answer:
        error = huggingface_hub.errors.HfHubHTTPError("no", response=mock.MagicMock(status_code=answer))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    assert main(["sample", "--model", "org/model", "--prompt", "?"]) == status
