"""What can be checked without an accelerator: the kernels' layouts, and that the steps lower for them."""

import os
from unittest import mock

import jax
import numpy as np
import pytest

from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import resolve
from opd_jax.config import MeshShape, Sampling
from opd_jax.models.feed import micro_batches
from opd_jax.models.placement import mesh_shapes
from opd_jax.objectives.objective import Objective
from opd_jax.parallel import devices, hosts, products
from opd_jax.parallel.mesh import make_mesh
from opd_jax.rollouts.sampler import Sampler
from opd_jax.teachers.compare import compare
from opd_jax.teachers.local import score_batch
from opd_jax.training.gradient import accumulate_gradients, zero_gradients
from tests.helpers import tiny
from tests.training.test_gradient import VOCABULARY, assert_close, gradients_of, random_episodes


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["splash", "triton"])
def test_kernels_give_the_blockwise_gradients(student, teacher, kernel):
    """They run in Pallas's interpreter."""
    episodes = random_episodes(0, groups=2, longest=250)
    objective = Objective.of("sampled_reverse_kl", {"centre_future": False}, discount=0.5)

    def gradients(attention):
        ours, theirs = (tiny.load(model, attention=attention) for model in (student, teacher))
        total = zero_gradients(ours)
        for each in micro_batches(episodes, [ours, theirs], 512, 512, [0.01] * len(episodes)):
            batch = each.on_devices
            scores = score_batch(theirs, batch)
            total, _ = accumulate_gradients(total, ours, batch, scores, objective, VOCABULARY)
        return total

    assert_close(gradients(kernel), gradients("blockwise"))


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "has_bfloat16"), [("cpu", False), ("cpu", True), ("gpu", True)])
def test_each_devices_bfloat16_path_is_close_to_float32(student, teacher, monkeypatch, platform, has_bfloat16):
    def gradients(dtype):
        models = tiny.load(student, dtype), Loader(make_mesh(), dtype).frozen(resolve(teacher))
        return gradients_of(*models, random_episodes(0), Objective.of("reverse_kl"), length=1024)[1]

    expected = gradients("float32")
    monkeypatch.setattr(products, "_cpu_multiplies_bfloat16", lambda: has_bfloat16)
    jax.clear_caches()
    with devices.assuming(platform):
        found = gradients("bfloat16")
        model = tiny.load(teacher, "bfloat16")
        episodes = Sampler(VOCABULARY, Sampling(max_new_tokens=20))(model, [np.arange(70, dtype=np.int32)])
        (scored,) = compare(model, model, episodes, VOCABULARY)
    jax.clear_caches()
    assert_close(found, expected, 0.05)
    np.testing.assert_allclose(episodes[0].sampler_logprobs[:-1], scored["student_logprobs"][:-1], atol=0.05)


@pytest.mark.parametrize(
    ("given", "devices", "expected"),
    [
        ({}, 8, (1, 8, 1)),
        ({}, 128, (4, 32, 1)),
        ({}, 6, (3, 2, 1)),
        ({"data": 2}, 8, (2, 4, 1)),
        ({"fsdp": 2}, 8, (4, 2, 1)),
        ({"data": 2, "fsdp": 2}, 8, (2, 2, 2)),
        ({"data": 1, "fsdp": 1, "tensor": 1}, 8, (1, 1, 1)),
    ],
)
def test_the_default_mesh(student, given, devices, expected):
    shape = mesh_shapes(MeshShape(**given), devices, [tiny.load(student).architecture])[0]
    assert (shape.data, shape.fsdp, shape.tensor) == expected


@pytest.mark.parametrize(
    ("environment", "libtpu", "starts"),
    [
        ({}, False, False),
        ({"SLURM_STEP_NUM_TASKS": "4"}, False, True),
        ({"JAX_PLATFORMS": ""}, True, True),
        ({}, True, False),
    ],
)
def test_hosts_connect_by_themselves_only_on_slurm_and_tpus(monkeypatch, environment, libtpu, starts):
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.setattr(hosts, "find_spec", lambda name: libtpu)
    with mock.patch.dict(os.environ, environment):
        hosts.connect()
    assert initialize.call_args_list == [mock.call()] * starts
