"""Starting on a cluster, with JAX's own start mocked."""

import argparse
import os
from unittest import mock

import jax
import pytest

from opd_jax import cli
from opd_jax.parallel import hosts


@pytest.mark.parametrize(
    ("tasks", "local", "visible", "expected"),
    [(2, 0, 8, range(8)), (16, 3, 8, [3]), (4, 1, 8, range(4, 8)), (16, 3, 1, [0]), (4, 1, 4, range(4))],
)
def test_slurm_tasks_use_every_gpu_of_a_node(monkeypatch, tasks, local, visible, expected):
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    slurm = {"STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": 2, "LOCALID": local, "GPUS_ON_NODE": 8}
    environment = {f"SLURM_{key}": str(value) for key, value in slurm.items()}
    with mock.patch.dict(os.environ, environment, CUDA_VISIBLE_DEVICES=",".join(map(str, range(visible)))):
        hosts.connect()
    initialize.assert_called_once_with(local_device_ids=list(expected))


def test_several_hosts_keep_compiled_programs_beside_the_run(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax.config, "update", update := mock.Mock())
    cli._keep_compiled_programs(argparse.Namespace(config="distill", workdir="/shared/run"))
    update.assert_called_once_with("jax_compilation_cache_dir", "/shared/run/compiled")
