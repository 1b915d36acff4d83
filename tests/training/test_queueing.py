"""The host keeps the devices busy through an update, holds little on them, and still hears a signal."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest

from opd_jax.teachers.local import LocalTeacher
from opd_jax.training import clock as clock_module
from opd_jax.training.clock import Clock
from tests.helpers import tiny
from tests.runs.test_processes import two_hosts


def test_the_devices_hold_no_more_for_many_micro_batches_than_for_a_few(distill):
    class Watching(LocalTeacher):
        def score(self, prepared):
            held.append(sum(array.nbytes for array in jax.live_arrays()))
            return super().score(prepared)

    stepper, held = tiny.Stepper("distill", distill | {"batch.prompts": 40}), []
    step = replace(stepper.step, teachers=[Watching(stepper.step.teachers[0].model)])
    examples = step.sample(stepper.state, 1).examples
    assert len(step.gradient(stepper.state, examples, 1).statistics) == len(examples)
    one_micro_batch = 128 * 32 * 4  # of the teacher's hidden states
    assert len(held) > 10
    assert max(held[3:]) - held[2] < 3 * one_micro_batch


def test_each_phase_is_timed_by_when_its_arrays_are_ready(monkeypatch):
    now, clock = [0.0], Clock()
    monkeypatch.setattr(clock_module, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def ready_at(seconds):
        return SimpleNamespace(block_until_ready=lambda: now.__setitem__(0, seconds))

    with clock.timing("sample"):
        now[0] = 1.0
    clock.start()
    for begins in (1, 6, 11):
        clock.ends_with("score", ready_at(begins + 2))
        clock.ends_with("update", ready_at(begins + 5))
    assert clock.read() == {"sample_seconds": 1, "score_seconds": 6, "update_seconds": 9, "step_seconds": 16}


@pytest.mark.slow
def test_one_hosts_sigterm_stops_both_at_the_next_micro_batch(distill, tmp_path):
    settings = {key: str(value) for key, value in (tiny.SMALL | distill | {"batch.prompts": 40}).items()}
    code = f"""
import signal, pytest
from opd_jax.errors import Interrupted
from opd_jax.training import gradient
accumulate, calls = gradient.accumulate_gradients, []
def counted(*arguments, **options):
    calls.append(1)
    if host == 1 and len(calls) == 3:
        signal.raise_signal(signal.SIGTERM)
    return accumulate(*arguments, **options)
gradient.accumulate_gradients = counted
with pytest.raises(Interrupted) as stop:
    opd_jax.train(opd_jax.load_config("distill", {settings}), {str(tmp_path / "run")!r})
assert (stop.value.signal_number, len(calls)) == (signal.SIGTERM, 4)
"""
    two_hosts(tmp_path, code)


@pytest.mark.slow
def test_hosts_with_the_same_rows_keep_the_first_ones_scores(tmp_path):
    code = """
import numpy as np
from opd_jax.parallel.mesh import make_mesh
from opd_jax.parallel.parts import local_rows, shard_agreed_rows
scores = np.arange(6, dtype=np.float32).reshape(1, 3, 2)
np.testing.assert_array_equal(local_rows(shard_agreed_rows(scores + host, make_mesh(tensor=2))), scores)
"""
    two_hosts(tmp_path, code)
