import os
from pathlib import Path

# The reference tests and the slow ones may download models; `make test` sets HF_HUB_OFFLINE.
os.environ["JAX_PLATFORMS"] = "cpu"  # subprocesses simulate devices and hosts, so they stay there
# On a CPU, tiny models spend their time compiling.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "0" if os.environ.get("OPD_TEST_DEVICE") else "1"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share a GPU
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))

import jax
import pytest

from opd_jax.parallel.programs import make_room_for_programs
from tests.helpers import tiny

ON_DEVICE = bool(os.environ.get("OPD_TEST_DEVICE"))  # `make test-gpu`
if ON_DEVICE:
    jax.config.update("jax_platforms", "")
    jax.config.update("jax_default_matmul_precision", "highest")  # or the float32 references are rounded
    if jax.default_backend() == "cpu":
        pytest.exit("JAX finds no accelerator.", 1)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One for all workers and subprocesses, and new for each test run."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    jax.config.update("jax_compilation_cache_dir", folder)
    os.environ.setdefault(
        "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser())
    )
    os.environ["XDG_CACHE_HOME"] = str(base / "cache")


@pytest.fixture(autouse=True)
def room_for_programs():
    """For the tests that compile without loading a model."""
    make_room_for_programs()


@pytest.fixture
def cpu_tiles(monkeypatch):
    """For tests whose sizes are chosen to cross the CPU's small blocks, chunks and pages."""
    from opd_jax.parallel import devices

    if ON_DEVICE:
        monkeypatch.setitem(devices._TILES, jax.default_backend(), devices._TILES["cpu"])
        jax.clear_caches()
    yield
    if ON_DEVICE:
        jax.clear_caches()


@pytest.fixture(scope="session")
def public_data():
    if "OPD_TEST_DATA" not in os.environ:
        pytest.skip("OPD_TEST_DATA is not set")
    return Path(os.environ["OPD_TEST_DATA"])


@pytest.fixture(scope="session")
def student(tmp_path_factory):
    """A base model: no chat template, and it stops with <|endoftext|>."""
    base = {"template": None, "eos": "<|endoftext|>"}
    return tiny.write_model(tmp_path_factory.mktemp("models") / "student", 0, base)


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "teacher", 1, eos_token_id=[258, 256])


@pytest.fixture(scope="session")
def eager(tmp_path_factory):
    """A student that often stops, so that its rollouts are uneven."""

    def favour_stopping(tensors):
        tensors["model.embed_tokens.weight"][:, 0] += 4
        tensors["model.embed_tokens.weight"][tiny.TURN_END, 0] += 1.1

    return tiny.edit_weights(tiny.write_model(tmp_path_factory.mktemp("eager") / "model"), favour_stopping)


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    rows = [{"prompt": f"{n}+{n % 3}?", "answer": str(n + n % 3)} for n in range(10)]
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "prompts.jsonl", rows)


@pytest.fixture(scope="session")
def distill(student, teacher, prompts):
    """With the post's loss."""
    return {"student.model": student, "teacher.model": teacher, "data.path": prompts, "loss.name": "sampled_reverse_kl"}


@pytest.fixture(scope="session")
def finished_run(distill, tmp_path_factory):
    """Four steps, with checkpoints after two and four. Tests must leave it as it is."""
    settings = distill | {"steps": 4, "checkpoint.every": 2}
    return tiny.train("distill", tmp_path_factory.mktemp("runs") / "finished", settings)
