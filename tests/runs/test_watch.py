"""`opd eval --watch`. The run takes its turns while the watcher waits, so no test depends on timing."""

import json
import shutil
import time
from types import SimpleNamespace

import pytest
from tensorboardX.proto.event_pb2 import Event

import opd_jax
from opd_jax.checkpoints import retention, store, watchers
from opd_jax.checkpoints.resolve import resolve
from opd_jax.config import Checkpointing
from opd_jax.evaluation.evaluate import TaskRunner
from opd_jax.files import location
from opd_jax.runs import watch
from tests.checkpoints.test_buckets import bucket  # noqa: F401
from tests.checkpoints.test_keeping import STRICT, reward_file
from tests.cli.test_commands import SHORT, opd
from tests.helpers import tiny


def logged_scalars(folder, tag):
    """Reads the TFRecord format: a length and its checksum, then the record and its checksum."""
    found = []
    for file in sorted(folder.glob("events*")):
        data = file.read_bytes()
        while data:
            size = int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            found += [(event.step, value.simple_value) for value in event.summary.value if value.tag == tag]
    return found


def while_waiting(monkeypatch, *turns):
    waits = iter(turns)
    monkeypatch.setattr(watch, "time", SimpleNamespace(sleep=lambda _: next(waits)()))


@pytest.fixture
def scores(monkeypatch):
    """In place of evaluating: a lower accuracy at each step."""

    def kept(self, model, folder, overwrite):
        return {"task": "qa", "label": "qa-1111", "accuracy": 1 / int(model.rpartition("@")[2])}

    monkeypatch.setattr(TaskRunner, "kept", kept)


@pytest.mark.slow
def test_a_run_is_followed_from_before_its_start_through_a_preemption(distill, prompts, tmp_path, monkeypatch):
    run = tmp_path / "run"
    reward = reward_file(tmp_path, "return calls.append(1) or (len(calls) == 40 and os.kill(os.getpid(), 15)) or 0")
    flags = tiny.flags(distill | STRICT | {"reward.name": reward, "steps": 4})
    statuses = []

    def train():
        statuses.append(opd("train", "--config", "distill", "--workdir", run, *flags))

    while_waiting(monkeypatch, lambda: None, train, lambda: None, train)
    assert opd("eval", "--watch", "--model", run, "--task", "loss", "--data", prompts, *SHORT) == 0
    assert statuses == [143, 0]
    (folder,) = (run / "evaluations").iterdir()
    losses = {int(file.stem): json.loads(file.read_text())["loss"] for file in folder.iterdir()}
    assert sorted(losses) == [1, 2, 3, 4]  # though the run keeps only its latest checkpoint
    assert resolve(f"{run}@best").checkpoint[1] == min(losses, key=losses.get)
    assert "Evaluation loss" in opd_jax.report(run, tmp_path / "report.html").read_text()

    assert len(opd_jax.watch(run, "loss", prompts, max_new_tokens=8, dtype="float32")) == len(store.saved_steps(run))
    logged = logged_scalars(run / "tensorboard" / folder.name, "eval/loss/loss")
    assert logged == [(step, pytest.approx(losses[step])) for step in sorted(losses)]


def test_weights_are_held_until_they_are_evaluated_or_the_watcher_has_been_silent_for_a_day(tmp_path, monkeypatch):
    watchers.write_note(tmp_path, "a", evaluated=[1, 2, 3], best=2)
    watchers.write_note(tmp_path, "b", evaluated=[1], best=1, watching=False)
    assert watchers.held(tmp_path, [1, 2, 3, 4, 5]) == {1, 2, 4, 5}
    later = time.time() + 25 * 3600
    monkeypatch.setattr(watchers, "time", SimpleNamespace(time=lambda: later))
    assert watchers.held(tmp_path, [1, 2, 3, 4, 5]) == {1, 2}


def test_the_watchers_best_checkpoint_stays(finished_run, prompts, tmp_path, scores):
    run = shutil.copytree(finished_run.path, tmp_path / "run")
    assert [result["accuracy"] for result in opd_jax.watch(run, "qa", prompts)] == [1 / 2, 1 / 4]
    retention.thin_out(run, Checkpointing(keep=1, keep_weights_every=0))
    assert store.saved_steps(run) == [2, 4]


def test_a_run_in_a_bucket_is_watched(finished_run, prompts, bucket, scores, monkeypatch):  # noqa: F811
    while_waiting(monkeypatch, lambda: shutil.copytree(finished_run.path, bucket / "run", dirs_exist_ok=True))
    opd_jax.watch("gs://b/run", "qa", prompts)
    assert logged_scalars(bucket / "run/tensorboard/qa-1111", "eval/qa/accuracy") == [(2, 1 / 2), (4, 1 / 4)]
    assert watchers.held(location("gs://b/run"), [2, 4, 6]) == {2}


def test_an_interrupted_watcher_holds_nothing(tmp_path, monkeypatch):
    def interrupt():
        assert watchers.held(tmp_path, [1]) == {1}
        raise KeyboardInterrupt

    while_waiting(monkeypatch, interrupt)
    assert opd("eval", "--watch", "--model", tmp_path, "--task", "aime24") == 130
    assert watchers.held(tmp_path, [1]) == set()


def test_a_checkpoint_that_was_already_being_deleted_is_passed_over(
    finished_run, prompts, tmp_path, scores, monkeypatch
):
    run, kept = shutil.copytree(finished_run.path, tmp_path / "run"), TaskRunner.kept

    def racing(self, model, folder, overwrite):
        if model.endswith("@2"):
            store.remove(run, 2, keep_weights=False)
            resolve(model)
        return kept(self, model, folder, overwrite)

    monkeypatch.setattr(TaskRunner, "kept", racing)
    assert [result["accuracy"] for result in opd_jax.watch(run, "qa", prompts)] == [1 / 4]


def test_what_could_never_be_evaluated_is_refused_without_waiting(finished_run, teacher, tmp_path, monkeypatch):
    while_waiting(monkeypatch)
    shutil.copytree(finished_run.path, tmp_path / "cell")
    before = tiny.snapshot(tmp_path)
    for folder, task, message in [
        (tmp_path, "aime24", "is a sweep"),
        (teacher, "aime24", "holds a model"),
        (tmp_path / "cell@2", "aime24", "is not one"),
        (tmp_path / "new", "aime", "There is no task"),
        (tmp_path / "new", "qa", "no data"),
    ]:
        with pytest.raises(opd_jax.UserError, match=message):
            opd_jax.watch(folder, task)
    with pytest.raises(opd_jax.UserError, match="There is no file"):
        opd_jax.watch(tmp_path / "new", "qa", "typo.jsonl")
    assert tiny.snapshot(tmp_path) == before
