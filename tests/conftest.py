import os
from pathlib import Path

# The reference tests and the slow ones may download models; `make test` sets HF_HUB_OFFLINE.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # tiny models spend their time compiling
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"

import jax
import pytest
import tiny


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
    """Every compiled kernel holds memory mappings, and XLA crashes at Linux's limit of 65,530 for a process."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 30_000:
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
