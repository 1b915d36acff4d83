"""Runs that earlier releases wrote, in formats 1 and 2, still resume, score, export and report."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import opd_jax
from opd_jax.checkpoints.store import saved_steps
from tests.helpers import tiny

DATA = Path(__file__).with_name("released")
SETTINGS = {
    "student.model": "student",
    "teacher.model": "teacher",
    "data.path": "prompts.jsonl",
    "data.system_prompt": "S",
}
RUNS = {"full": SETTINGS, "lora": SETTINGS | {"student.model": "full", "lora.rank": 4}}


@pytest.fixture
def expected(tmp_path, monkeypatch):
    folder = shutil.copytree(DATA / "format_1", tmp_path / "old")
    metadata = folder / "lora/checkpoints/2/metadata/metadata"  # an adapter names its base by its absolute path
    metadata.write_text(metadata.read_text().replace("/tmp/format_1", str(folder)))
    monkeypatch.chdir(folder)
    return json.loads((folder / "expected.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_with_its_optimizer_state(expected, name):
    with pytest.raises(opd_jax.UserError, match=r"To resume it, give --config\.loss\.name=sampled_reverse_kl\."):
        tiny.train("distill", name, RUNS[name] | {"steps": 4})
    strict = {"checkpoint.every": 1, "checkpoint.keep": 1, "checkpoint.keep_weights_every": 0}
    for steps in (3, 4):  # the second resumes from the new format
        run = tiny.train("distill", name, RUNS[name] | strict | {"steps": steps, "loss.name": "sampled_reverse_kl"})
    for line, theirs in zip(run.metrics(), expected[name]["metrics"], strict=True):
        assert {key: line[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)
    assert saved_steps(run.path) == [2, 3, 4]  # other runs may stand on the old one


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_it_scores_exports_and_reports(expected, name):
    for model in (name, opd_jax.export(name, "exported")):
        (row,) = opd_jax.score(model, "teacher", [{"messages": tiny.conversation("Q", "an answer")}], dtype="float32")
        np.testing.assert_allclose(row["student_logprobs"], expected[name]["student_logprobs"], atol=1e-4)
    (earlier,) = (json.loads(file.read_text()) for file in Path(name).glob("evaluations/*/2.json"))
    result = opd_jax.evaluate(f"{name}@best", "qa", "prompts.jsonl", max_rows=2)
    assert result["rows"] == earlier["rows"]
    assert "Evaluation qa" in opd_jax.report(name).read_text()


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    shutil.copytree(DATA / "format_1", tmp_path / "old", ignore=shutil.ignore_patterns(*RUNS))
    monkeypatch.chdir(shutil.copytree(DATA / "format_2", tmp_path / "old", dirs_exist_ok=True))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize(("name", "base"), [("full", ""), ("lora", "full")])
def test_format_2_opens_whole(format_2, name, base):
    dialogue = [{"messages": tiny.conversation("Q", "an answer")}]
    for model, its_base in ((name, base), (opd_jax.export(name, "exported", base=base), "")):
        (row,) = opd_jax.score(model, "teacher", dialogue, dtype="float32", base=its_base)
        np.testing.assert_allclose(row["student_logprobs"], format_2[name]["student_logprobs"], atol=1e-4)
    (earlier,) = (json.loads(file.read_text()) for file in Path(name).glob("evaluations/*/2.json"))
    assert opd_jax.evaluate(f"{name}@best", "qa", "prompts.jsonl", max_rows=2, base=base)["rows"] == earlier["rows"]
    assert "Evaluation qa" in opd_jax.report(name).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_format_2_resumes_with_its_optimizer_state(format_2, name):
    run = tiny.train("distill", name, RUNS[name] | {"steps": 4})
    for line, theirs in zip(run.metrics(), format_2[name]["metrics"], strict=True):
        assert {key: line[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)
    assert saved_steps(run.path) == [2, 4]
