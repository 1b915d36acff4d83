"""gs:// paths, against a stand-in on local disk that cannot append, rename or lock.

Orbax reaches Cloud Storage through clients of its own, so it is pointed at the stand-in's folder.
"""

import io
import tempfile
import time
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pytest
from fsspec.registry import _registry

import opd_jax
from opd_jax.checkpoints import huggingface, lock, store
from opd_jax.files import location
from tests.helpers import tiny


class Upload(io.BytesIO):
    def __init__(self, file):
        super().__init__()
        self.file = file

    def close(self):
        if not self.closed:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self.file.write_bytes(self.getvalue())
        super().close()


class Bucket(fsspec.AbstractFileSystem):
    protocol, cachable, root = ("gs", "gcs"), False, None

    def file(self, path):
        return self.root / self._strip_protocol(path)

    def info(self, path, **_):
        file = self.file(path)
        if not file.is_file() and not any(inner.is_file() for inner in file.rglob("*")):
            raise FileNotFoundError(path)  # a folder is only a prefix
        kind, stat = "file" if file.is_file() else "directory", file.stat()
        return {"name": self._strip_protocol(path), "type": kind, "size": stat.st_size, "mtime": stat.st_mtime}

    def ls(self, path, detail=True, **_):
        if self.info(path)["type"] == "file":
            names = [self._strip_protocol(path)]
        else:
            names = [
                name for file in self.file(path).iterdir() if self.exists(name := str(file.relative_to(self.root)))
            ]
        return [self.info(name) for name in names] if detail else names

    def _open(self, path, mode="rb", **_):
        assert mode in ("rb", "wb"), "objects are read or written whole"
        return self.file(path).open("rb") if mode == "rb" else Upload(self.file(path))

    def _rm(self, path):
        self.file(path).rmdir() if self.file(path).is_dir() else self.file(path).unlink()

    def mv(self, *_, **__):
        pytest.fail("objects cannot be renamed")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(Bucket, "root", tmp_path)
    for protocol in Bucket.protocol:
        monkeypatch.setitem(_registry, protocol, Bucket)
    monkeypatch.setattr(store, "_orbax_path", lambda path: str(Bucket().file(str(path))))
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.05)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield tmp_path / "b"
    assert not list(Path.cwd().iterdir()), "a URL was taken for a local path"


@pytest.mark.slow
def test_a_whole_run_in_a_bucket(bucket, distill, finished_run):
    for key in ("student.model", "teacher.model"):
        opd_jax.export(distill[key], f"gs://b/{key}", "float32")
    location("gs://b/prompts.jsonl").write_bytes(distill["data.path"].read_bytes())
    settings = {
        "student.model": "gs://b/student.model",
        "teacher.model": "gs://b/teacher.model",
        "data.path": "gs://b/prompts.jsonl",
    }
    settings |= {"loss.name": "sampled_reverse_kl", "checkpoint.every": 1, "checkpoint.keep_weights_every": 2}
    tiny.train("distill", "gs://b/run", settings)
    location("gs://b/run/.lock").write_text("left by a dead run")
    run = tiny.train("distill", "gs://b/run", settings | {"steps": 4})

    assert tiny.without_times(run.metrics()) == tiny.without_times(finished_run.metrics())
    assert store.saved_steps(run.path) == [2, 3, 4]
    assert list(bucket.glob("run/tensorboard/*"))
    opd_jax.export("gs://b/run@2", "gs://b/export", "float32")
    np.testing.assert_equal(tiny.real_weights_of("gs://b/export"), tiny.real_weights_of(f"{finished_run.path}@2"))

    options = {"max_new_tokens": 8, "dtype": "float32"}
    opd_jax.sample_to_file("gs://b/run", "gs://b/prompts.jsonl", "gs://b/samples.jsonl", slots=1, **options)
    assert tiny.read_lines(bucket / "samples.jsonl") == opd_jax.sample(
        "gs://b/run", distill["data.path"], slots=1, **options
    )
    assert len(opd_jax.evaluate_checkpoints("gs://b/run", "qa", "gs://b/prompts.jsonl", **options)) == 3
    assert "Evaluation qa" in opd_jax.report("gs://b/run", "gs://b/report.html").read_text()


def test_weights_are_read_from_a_bucket_in_place_and_once(bucket, student, tmp_path, monkeypatch):
    opd_jax.export(student, "gs://b/model", "bfloat16")
    monkeypatch.setattr(Bucket, "cat_file", spy := mock.Mock(wraps=Bucket().cat_file))
    np.testing.assert_equal(tiny.weights_of("gs://b/model"), tiny.weights_of(bucket / "model"))
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    sizes = [call.kwargs["end"] - call.kwargs["start"] for call in spy.call_args_list]
    assert (len(sizes), sum(sizes)) == (3, (bucket / "model/model.safetensors").stat().st_size)

    (bucket / "model/model.safetensors").write_bytes((bucket / "model/model.safetensors").read_bytes()[:-1])
    with pytest.raises(opd_jax.UserError, match="ends too soon"):
        tiny.weights_of("gs://b/model")


def test_an_export_to_a_bucket_has_one_shard_on_the_disk_at_a_time_and_leaves_none_if_it_fails(
    bucket, student, tmp_path, monkeypatch
):
    disk, held, close = tmp_path / "disk", [], Upload.close
    disk.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    monkeypatch.setattr(huggingface, "_SHARD_BYTES", 20_000)

    def note(upload):
        held.append([file.name for file in disk.rglob("*.safetensors")])
        close(upload)
        if len(held) == 2:
            raise ConnectionError

    monkeypatch.setattr(Upload, "close", note)
    with pytest.raises(ConnectionError):
        opd_jax.export(student, "gs://b/model")
    opd_jax.export(student, "gs://b/model")
    shards = sorted(file.name for file in bucket.glob("model/*.safetensors"))
    assert shards == [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    assert len(shards) > 3 and max(map(len, held)) == 1
    np.testing.assert_equal(tiny.real_weights_of(bucket / "model"), tiny.real_weights_of(student))


def test_one_failed_request_does_not_end_the_heartbeat(bucket):
    with lock.locked(location("gs://b/run")):
        with mock.patch.object(Bucket, "_open", side_effect=RuntimeError("503")) as failing:
            while not failing.called:
                time.sleep(0.01)
        seen = (bucket / "run/.lock").read_text()
        for _ in range(500):
            if (bucket / "run/.lock").read_text() not in (seen, ""):
                return
            time.sleep(0.01)
    pytest.fail("the lease was not renewed")


def test_a_live_run_in_a_bucket_is_refused(bucket, distill):
    with lock.locked(location("gs://b/run")), pytest.raises(opd_jax.UserError, match="Another process"):
        tiny.train("distill", "gs://b/run", distill)
    assert not (bucket / "run" / ".lock").exists()
