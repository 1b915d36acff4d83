"""The comparison of the ways of sampling less."""

import itertools
from pathlib import Path

import pytest

from experiments.long_tail import __main__ as command
from experiments.long_tail import smollm, walks
from experiments.post.results import Result
from opd_jax.files import read_json
from tests.helpers import tiny

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/sampling_less.md"


def test_no_held_out_walk_is_trained_and_only_a_whole_answer_counts(tmp_path):
    walks.write_walks(tmp_path)
    splits = [tiny.read_lines(tmp_path / f"{name}.jsonl") for name in ("train", "validation", "test")]
    for first, second in itertools.combinations(splits, 2):
        assert not {row["prompt"] for row in first} & {row["prompt"] for row in second}
    row = {"prompt": "Walk from =90 by +7 to =10", "completion": "=97 =3 =10"}
    answers = [("=97 =3 =10", True), ("=97 =3 =10", False), ("=97 =3", True), ("=97 =4 =10", True)]
    assert [walks.solved(text, row, finished) for text, finished in answers] == [True, False, False, False]


@pytest.mark.parametrize("task", ["walks", "sampled/walks", "smollm"])
def test_the_manual_shows_the_results(task):
    assert Result.read(ROOT / f"experiments/long_tail/results/{task}.jsonl").table() in PAGE.read_text()


@pytest.mark.slow
def test_the_comparison_runs_on_stand_ins(student, teacher, tmp_path, monkeypatch):
    for name, value in {"STUDENT": str(student), "TEACHER": str(teacher), "LIMIT": 16, "TEST": 4}.items():
        monkeypatch.setattr(smollm, name, value)
    monkeypatch.setattr(command, "ARMS", {label: command.ARMS[label] for label in ("Plain", "Cuts, lag 4 and int8")})
    instruction = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{number}+1?", **instruction} for number in range(80)])
    options = ["--data", str(tmp_path / "rows.jsonl"), "--workdir", str(tmp_path), "--config.runs.distil.steps=2"]
    assert command.main(["smollm", *options]) == 0

    plain, both, _ = Result.read(tmp_path / "results/smollm.jsonl").arms
    assert both.costs["hours"][-1] < plain.costs["hours"][-1]
    assert plain.learning_rate == float(max(plain.search, key=plain.search.get))
    # The other exams grade the answers that the KL was taken on.
    results = map(read_json, (tmp_path / f"plain/rate={plain.learning_rate:g},seed=1").glob("evaluations/*/2.json"))
    (rows,) = (result["rows"] for result in results)
    assert plain.scores["ended"][-1][1] == sum(row["finished"] for row in rows) / 4
    followed = ["," not in row["response"] and bool(row["response"].strip()) for row in rows]
    assert plain.scores["instructions"][-1][1] == sum(followed) / 4
