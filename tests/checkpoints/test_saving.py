"""What was written can be read, and what could not be written is not promised."""

import errno
import json
import logging
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from tensorboardX.record_writer import RecordWriter

import opd_jax
from opd_jax.checkpoints import store
from opd_jax.checkpoints.run import Run
from opd_jax.files import replacing
from opd_jax.rollouts import completions
from tests.checkpoints.test_buckets import bucket  # noqa: F401
from tests.helpers import tiny


def save(run, step):
    weights = {"w": jnp.arange(600.0) * step}
    with store.Saver(run) as saver:
        saver.save(step, {"weights": weights}, {})
    return store.released(weights)


@pytest.mark.parametrize("name", ["project [v2]", "a**b? 100%20 #{c}"])
def test_a_checkpoint_opens_under_any_name(tmp_path, name):
    shapes = save(tmp_path / name, 2)
    found = ocp.StandardCheckpointer().restore(shutil.move(tmp_path / name / "checkpoints/2/weights", tmp_path / "w"))
    assert found.keys() == shapes.keys()
    np.testing.assert_equal(np.asarray(found["w"]), 2 * np.arange(600))


def test_a_checkpoint_that_was_left_without_its_index_opens(tmp_path):
    shapes = save(tmp_path, 2)
    (tmp_path / "checkpoints/2/weights/manifest.ocdbt").unlink()  # as earlier releases left it under brackets
    np.testing.assert_equal(np.asarray(store.restore(tmp_path, 2, "weights", shapes)["w"]), 2 * np.arange(600))


def test_a_path_that_orbax_would_take_for_another_is_refused(distill, tmp_path):
    with pytest.raises(opd_jax.UserError, match="Choose a path without"):
        tiny.train("distill", tmp_path / "a\\b", distill)
    assert not list(tmp_path.iterdir())


def test_a_pattern_in_a_bucket_is_refused(bucket):  # noqa: F811
    with pytest.raises(opd_jax.UserError, match=r"Choose a path without \["):
        Run("gs://b/project [v2]").check_room(1)


def test_a_save_that_does_not_open_does_not_count(tmp_path, monkeypatch):
    save(tmp_path, 1)
    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", lambda *_: None)
    with pytest.raises(opd_jax.UserError, match="resumes after step 1"):
        save(tmp_path, 2)
    assert store.saved_steps(tmp_path) == [1]


def test_a_full_disk_under_tensorboard_stops_the_run(distill, tmp_path, monkeypatch):
    def write(self, data):
        if (tmp_path / "metrics.jsonl").stat().st_size:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(RecordWriter, "write", write)
    with pytest.raises(OSError, match=r"No space left.*tensorboard"):
        tiny.train("distill", tmp_path, distill)
    assert store.saved_steps(tmp_path) == [1]


@pytest.mark.slow
def test_a_full_disk_gives_one_error_and_no_false_promise(distill, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    command = [sys.executable, "-m", "opd_jax", "train", "--config", "distill", "--workdir", tmp_path / "run"]
    process = subprocess.Popen([*command, *tiny.flags(distill | {"steps": 40})], stderr=subprocess.PIPE, text=True)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (9_000, 9_000))
    said = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert "File too large. The same command starts again" in said.splitlines()[-1]
    assert not any(word in said for word in ("Traceback", "Warning", "resumes"))

    # With room again, the compiled programs that were cut short are replaced.
    (program,) = (tmp_path / "compiled").glob("jit_accumulate_gradients-*")
    assert program.stat().st_size == 9_000
    again = subprocess.run([*command, *tiny.flags(distill | {"steps": 1})], capture_output=True, text=True, check=True)
    assert "Warning" not in again.stderr
    assert program.stat().st_size > 9_000


def test_only_orbaxs_abandoned_writes_are_kept_out_of_the_log(tmp_path, caplog):
    store.Saver(tmp_path)
    for fail in (lambda: ocp.StandardCheckpointHandler().restore(epath.Path(tmp_path / "none")), lambda: 1 / 0):
        with pytest.raises((FileNotFoundError, ZeroDivisionError)) as caught:
            fail()
        logging.getLogger("asyncio").error("Task exception was never retrieved", exc_info=caught.value)
    assert [record.exc_info[0] for record in caplog.records if record.name == "asyncio"] == [ZeroDivisionError]


def test_a_second_sampler_is_kept_out_of_the_file(teacher, prompts, tmp_path, monkeypatch):
    out, link, append = tmp_path / "out.jsonl", tmp_path / "link.jsonl", completions.append
    link.symlink_to(out)

    def append_after_another_launch(*arguments):
        monkeypatch.undo()
        with pytest.raises(opd_jax.UserError, match="Another process is writing"):
            opd_jax.sample_to_file(teacher, prompts, link, max_new_tokens=8, dtype="float32")
        append(*arguments)

    monkeypatch.setattr(completions, "append", append_after_another_launch)
    opd_jax.sample_to_file(teacher, prompts, out, max_new_tokens=8, dtype="float32")
    assert len(tiny.read_lines(out)) == 10
    assert sorted(tmp_path.iterdir()) == [link, out]


def test_of_two_writers_at_once_one_whole_result_stays(tmp_path):
    with replacing(tmp_path / "out.json") as first, replacing(tmp_path / "out.json") as second:
        first.write("[1]")
        second.write("[2, 2, 2]")
    assert json.loads((tmp_path / "out.json").read_text()) == [1]


def test_the_notebooks_orbax_call_opens_a_checkpoint_of_other_devices(tmp_path):
    save(tmp_path, 2)
    file = tmp_path / "checkpoints/2/weights/_sharding"
    of_four = {"sharding_type": "NamedSharding", "shape": [4], "axis_names": ["fsdp"], "partition_spec": ["fsdp"]}
    of_four["device_mesh"] = {"mesh": [{"id": number} for number in range(4)]}
    file.write_text(json.dumps(dict.fromkeys(json.loads(file.read_text()), json.dumps(of_four))))
    with pytest.raises(ValueError, match="Topology mismatch"):
        ocp.StandardCheckpointer().restore(file.parent)
    cells = json.loads((Path(__file__).parents[2] / "notebooks/checkpoint.ipynb").read_text())["cells"]
    (code,) = ("".join(cell["source"]) for cell in cells if "import orbax" in "".join(cell["source"]))
    exec(code, names := {"run": Run(tmp_path)})
    np.testing.assert_equal(names["weights"], {"w": 2 * np.arange(600)})
