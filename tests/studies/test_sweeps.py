"""A cell is its settings, and the sweep's table agrees with the report's. Most cells here only pretend to train."""

import json
from pathlib import Path

import jax
import pytest

import opd_jax
from opd_jax.checkpoints.record import settings_of
from opd_jax.checkpoints.run import Run
from opd_jax.files import write_json
from opd_jax.reports.groups import find_groups
from opd_jax.runs.setup import set_up
from opd_jax.studies import sweep
from tests.helpers import tiny
from tests.reports.test_report import table, write_run

MODELS = {"student.model": "student", "teacher.model": "teacher", "data.path": "prompts.jsonl", "steps": 2}


@pytest.fixture
def run_sweep(tmp_path, monkeypatch):
    """Gives the cells, and the configs that had no run yet."""
    started = []

    def train(config, path):
        if not Run(path).exists:
            started.append(config)
            write_run(path, {"loss": [1] * config.steps}, evaluations=["qa-1111"], **settings_of(config))

    def run(grid, cells=None, **overrides):
        started.clear()
        fixed = {key: value for key, value in (MODELS | overrides).items() if key not in grid}
        return opd_jax.sweep("distill", tmp_path, grid, fixed, cells=cells), list(started)

    monkeypatch.setattr(sweep, "train", train)
    monkeypatch.setattr(Run, "last_step", property(lambda run: len(run.metrics())))
    return run


def test_a_grid_that_gains_or_loses_a_key_trains_only_what_is_new(run_sweep, tmp_path):
    run_sweep({"seed": [0, 1]})
    _, started = run_sweep({"seed": [0, 1], "loss.normalise": ["token", "sequence"]})
    assert [config.loss.normalise for config in started] == ["sequence"] * 2
    assert [len(group.runs) for group in find_groups([tmp_path])] == [2, 2]
    assert run_sweep({"seed": [1, 0]}, **{"loss.normalise": "sequence"})[1] == []


def test_two_spellings_of_a_value_are_one_cell(run_sweep):
    cells, started = run_sweep({"optimizer.learning_rate": ["1e-3", "0.001"], "seed": [0, "00"]})
    assert len(cells) == len(started) == 1
    assert run_sweep({"optimizer.learning_rate": ["0.0010"]})[1] == []


def test_a_run_is_not_taken_over_by_a_cell_that_the_grid_tells_apart(run_sweep):
    assert len(run_sweep({"steps": [2, 3], "remat": [False, True]})[1]) == 4
    assert len(run_sweep({"seed": [0]}, steps=4)[1]) == 1
    assert len(run_sweep({"data.path": ["other.jsonl"]})[1]) == 1


def test_a_setting_is_left_out_of_the_cells_that_have_no_use_for_it(run_sweep):
    cells, started = run_sweep({"loss.name": ["reverse_kl", "jsd"], "loss.beta": [0.1, 0.9]})
    assert [(each.loss.name, each.loss.beta) for each in started] == [("reverse_kl", 0.5), ("jsd", 0.1), ("jsd", 0.9)]
    assert list(sweep.results_table(cells).columns[1].cells) == ["-", "0.1", "0.9"]


@pytest.mark.parametrize("key", ["loss.beta", "loss.options.beta"])
def test_so_is_a_fixed_one_unless_no_cell_uses_it(run_sweep, key):
    assert len(run_sweep({"loss.name": ["reverse_kl", "jsd"]}, **{key: 0.9})[1]) == 2
    with pytest.raises(opd_jax.UserError, match="No cell"):
        run_sweep({"loss.name": ["reverse_kl", "forward_kl"]}, **{key: 0.9})


RATES = [{"loss.name": "reverse_kl", "optimizer.learning_rate": 3e-4}, {"loss": {"name": "jsd", "beta": 0.9}}]


def test_cells_are_crossed_with_the_grid_and_win_over_a_fixed_setting(run_sweep):
    cells, started = run_sweep({"seed": [0, 1]}, RATES, **{"optimizer.learning_rate": 0.5})
    assert [(each.loss.name, each.loss.beta, each.optimizer.learning_rate, each.seed) for each in started] == [
        *(("reverse_kl", 0.5, 3e-4, seed) for seed in (0, 1)),
        *(("jsd", 0.9, 0.5, seed) for seed in (0, 1)),
    ]
    columns = {column.header: list(column.cells) for column in sweep.results_table(cells).columns}
    assert (columns["loss.beta"], columns["runs"]) == (["-", "0.9"], ["2", "2"])


def test_a_cells_file_reads_the_same_with_a_bom_and_crlf(run_sweep, tmp_path):
    file = tmp_path / "cells.json"
    file.write_text(json.dumps([*RATES, {}], indent=2), encoding="utf-8-sig", newline="\r\n")
    cells, started = run_sweep({}, file, **{"loss.name": "forward_kl"})
    assert len(started) == 3 and cells[2].run.path.name == "default"
    assert run_sweep({}, [*RATES, {}], **{"loss.name": "forward_kl"})[1] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('[{"remat": true},]', "not valid JSON"),
        ('{"remat": true}', "one object for each cell"),
        ("[]", "one object for each cell"),
        ("[1]", "one object for each cell"),
        ('[{"remat": true, "remat": false}]', "sets remat twice"),
        ('[{}, {"lora.rank": null}]', "In cell 2 .* lora.rank is null"),
        ('[{}, {"lora.rnak": 1}]', "Did you mean lora.rank"),
        ('[{"seed": 1}]', "both in the grid and in the cells"),
        pytest.param(json.dumps([{}] * 5001), "10,000 cells", id="many"),
    ],
)
def test_a_bad_cells_file_starts_nothing(run_sweep, tmp_path, text, message):
    (file := tmp_path / "cells.json").write_text(text)
    with pytest.raises(opd_jax.UserError, match=message):
        run_sweep({"seed": [0, 1]}, file)
    assert list(tmp_path.iterdir()) == [file]


def test_a_sweep_needs_a_grid_or_cells(run_sweep, tmp_path):
    with pytest.raises(opd_jax.UserError, match=r"needs --grid .* or --cells"):
        run_sweep({})
    with pytest.raises(opd_jax.UserError, match="There is no file"):
        run_sweep({}, tmp_path / "missing.json")


def test_a_seed_that_was_run_twice_counts_once(tmp_path):
    for name, seed, losses in [("a", 0, [1]), ("b", 0, [1, 2]), ("c", 1, [3, 4])]:
        write_run(tmp_path / name, {"loss": losses}, seed=seed)
    assert [[run.path.name for run in group.runs] for group in find_groups([tmp_path])] == [["b", "c"]]


@pytest.mark.parametrize(("start", "best", "step"), [(0.0, "0.5 ± 0.42", 1), (0.7, "0.7 ± 0", 0)])
def test_the_sweep_and_the_report_agree_on_the_best_step(run_sweep, tmp_path, start, best, step):
    cells, _ = run_sweep({"seed": [0, 1]})
    for cell, scores in zip(cells, ([start, 0.8, 0.2], [start, 0.2, 0.6]), strict=True):
        for number, score in enumerate(scores):
            write_json(cell.run.evaluation_file("qa-1111", number), {"task": "qa", "score": score})
    assert {column.header: list(column.cells) for column in sweep.results_table(cells).columns}["best qa"] == [best]
    assert table(opd_jax.report(tmp_path, tmp_path / "report.html"))[1][2].endswith(f"best {best} at step {step}")


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux has the limit")
@pytest.mark.parametrize(("limit", "cleared"), [(100, [True]), (10**9, [])])
def test_programs_are_unloaded_before_memory_mappings_run_out(distill, tmp_path, monkeypatch, limit, cleared):
    calls = []
    (tmp_path / "limit").write_text(str(limit))
    monkeypatch.setattr("opd_jax.parallel.programs._LIMIT", tmp_path / "limit")
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(True))
    set_up(opd_jax.load_config("distill", tiny.SMALL | distill))
    assert calls == cleared
