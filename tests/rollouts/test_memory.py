"""While sampling, frozen weights are in memory once, and what is idle may wait on the host."""

import gc
import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import resolve
from opd_jax.config import Sampling
from opd_jax.models.architecture import Lora
from opd_jax.parallel.mesh import make_mesh
from opd_jax.parallel.offload import Offload
from opd_jax.rollouts.engine import Engine
from opd_jax.rollouts.sampler import Sampler
from tests.helpers import tiny
from tests.rollouts.test_paged import GROUPS, NEVER_STOPS, gaps


def live_bytes():
    gc.collect()
    buffers = {x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays()}
    return sum(buffers.values())


def nbytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def beside_the_cache(monkeypatch):
    """The bytes on the device at each call of the decoding program, apart from the cache's."""
    found, decode = [], Engine.decode

    def watched(engine, *arguments, **options):
        found.append(live_bytes() - nbytes(engine._cache))
        return decode(engine, *arguments, **options)

    monkeypatch.setattr(Engine, "decode", watched)
    return found


@pytest.mark.parametrize("targets", [pytest.param(None, marks=pytest.mark.slow), {"q_proj", "v_proj", "up_proj"}])
def test_frozen_weights_move_into_the_samplers_copy_and_back(tmp_path, monkeypatch, targets):
    stored = resolve(tiny.write_model(tmp_path / "model", **tiny.VARIANTS["llama-biased"]))
    loader, random = Loader(make_mesh(), "float32"), np.random.default_rng(0)
    student = loader.student(stored, Lora(2, 4, frozenset(targets or stored.architecture.matrices)), 0)
    student = student.with_weights({name: x + random.normal(0, 0.1, x.shape) for name, x in student.trainable.items()})
    teacher = loader.frozen(stored)
    expected, before, seen = jax.tree.map(np.array, teacher.weights), live_bytes(), beside_the_cache(monkeypatch)
    sampler = Sampler(NEVER_STOPS, Sampling(max_new_tokens=8))

    episodes = sampler(student, GROUPS)
    assert max(seen) - before < 3 * nbytes(student.trainable) < nbytes(student.frozen) / 2
    assert gaps(student, episodes, NEVER_STOPS).max() < 1e-4  # so the joined adapters are the trainer's
    with pytest.raises(ZeroDivisionError):
        sampler(student, GROUPS, on_finish=lambda *_: 1 / 0)
    jax.tree.map(np.testing.assert_array_equal, teacher.weights, expected)


@pytest.mark.parametrize(
    "settings",
    [{}, *(pytest.param(each, marks=pytest.mark.slow) for each in ({"lora.rank": 2}, {"teacher.ema": 0.5}))],
    ids=["full", "lora", "ema"],
)
def test_offloading_frees_the_device_and_changes_nothing(distill, monkeypatch, settings):
    monkeypatch.setattr("opd_jax.parallel.offload.np", SimpleNamespace(asarray=np.array))  # a CPU's would be a view

    def run(offload):
        stepper = tiny.Stepper("distill", distill | settings)
        stepper.step = replace(stepper.step, offload=offload)
        metrics, seen = [stepper(1)[0]], beside_the_cache(monkeypatch)
        before, idle = live_bytes(), nbytes([stepper.state.optimizer, stepper.step.teachers_at(stepper.state)[0].model])
        metrics += [stepper(number)[0] for number in (2, 3)]
        return tiny.without_times(metrics), seen[0] - before, idle

    (expected, usual, idle), (found, offloaded, _) = run(None), run(Offload())
    assert found == expected
    assert usual - offloaded == pytest.approx(idle, rel=0.02)


def test_what_was_offloaded_comes_back_after_an_error():
    state, teacher = ({"nested": {"x": jax.numpy.arange(4.0)}, "key": jax.random.key(0)},), {"w": jax.numpy.ones(3)}
    with pytest.raises(ZeroDivisionError), Offload()(state, [teacher]):
        raise ZeroDivisionError
    assert (state[0]["nested"]["x"] + teacher["w"].sum()).tolist() == [3, 4, 5, 6]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "share"),
    [({}, 0.9), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, 0.5), ({"XLA_CLIENT_MEM_FRACTION": ".6"}, 0.6)],
)
def test_jax_and_the_plan_take_nine_tenths_of_a_gpu_unless_told_otherwise(given, share):
    code = "import opd_jax.parallel.chips as c, jaxlib.xla_client as x, json;"
    code += "print(json.dumps([x.generate_pjrt_gpu_plugin_options()['memory_fraction'], c.CHIPS['h100'].memory]))"
    clean = {key: value for key, value in os.environ.items() if "MEM_FRACTION" not in key}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=clean | given, check=True)
    assert json.loads(result.stdout) == pytest.approx([share, share * 79.2 * 2**30])
