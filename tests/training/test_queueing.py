"""The host keeps the devices busy through an update, holds little on them, and still hears a signal."""

import threading
import weakref
from types import SimpleNamespace

import jax
import pytest

from opd_jax.models.feed import MicroBatch
from opd_jax.parallel import hosts, parts
from opd_jax.training import clock as clock_module
from opd_jax.training import gradient
from opd_jax.training.clock import Clock
from tests.helpers import tiny
from tests.runs.test_processes import two_hosts
from tests.teachers.test_aligned import folders  # noqa: F401


class Watch:
    """Notes each time that the host waits until nothing is queued, and how many scores are alive."""

    def __init__(self, monkeypatch):
        self.drains, self.most_scores, self.scores, self.newest = 0, 0, [], None
        accumulate, block = gradient.accumulate_gradients, jax.block_until_ready
        unpack, gather = MicroBatch.unpack, hosts.gather

        def accumulating(gradients, student, batch, scores, *options):
            self.scores.append(weakref.ref(jax.tree.leaves(scores.per_position)[0]))
            self.most_scores = max(self.most_scores, sum(each() is not None for each in self.scores))
            gradients, self.newest = accumulate(gradients, student, batch, scores, *options)
            return gradients, self.newest

        def drained(result, wholly=True):
            self.drains += wholly and threading.current_thread() is threading.main_thread()
            return result

        monkeypatch.setattr(gradient, "accumulate_gradients", accumulating)
        monkeypatch.setattr(jax, "block_until_ready", lambda arrays: drained(block(arrays)))
        monkeypatch.setattr(MicroBatch, "unpack", lambda batch, read: drained(unpack(batch, read), read is self.newest))
        for module in (hosts, parts):
            monkeypatch.setattr(module, "gather", lambda value: drained(gather(value)))


@pytest.mark.parametrize("tokenizer", ["same", pytest.param("another", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("cpu_tiles")
def test_the_devices_run_dry_as_often_for_many_micro_batches_as_for_one(distill, request, tokenizer):
    if tokenizer == "another":
        models = request.getfixturevalue("folders")
        distill = distill | {"student.model": models["chatty"], "teacher.model": models["permuted"]}

    def watch_update(prompts):
        stepper = tiny.Stepper("distill", distill | {"batch.prompts": prompts})
        examples = stepper.step.sample(stepper.state, 1).examples
        with pytest.MonkeyPatch.context() as monkeypatch:
            watch = Watch(monkeypatch)
            found = stepper.step.gradient(stepper.state, examples, 1)
            stepper.step.update(stepper.state, found, 1)
        assert len(found.statistics) == len(examples)
        return watch

    few, many = watch_update(2), watch_update(40)
    assert len(few.scores) == 1 < 10 < len(many.scores)
    assert few.drains == many.drains
    assert many.most_scores <= 2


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
