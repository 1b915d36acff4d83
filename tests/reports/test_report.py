import argparse
import base64
import math
import re
from html import unescape

import numpy as np
import pytest

from opd_jax import UserError, report
from opd_jax.checkpoints.run import Run
from opd_jax.cli import report as command
from opd_jax.files import write_json
from opd_jax.reports.curves import make_charts
from opd_jax.reports.groups import find_groups
from opd_jax.reports.plots import plot, png


def write_run(path, metrics, flops=100, **config):
    """`metrics` holds each metric's values, from step 1."""
    run = Run(path)
    write_json(run.config_file, {"format_version": 1, **config})
    for step, values in enumerate(zip(*metrics.values(), strict=True), 1):
        sample = {"source": "data", "prompt": "<b>Why?</b>", "completion": f"<i>{path.name} at {step}</i>"}
        run.log({"step": step, "total_flops": flops * step, **dict(zip(metrics, values, strict=True))}, [sample])
    return run


def figures(*folders):
    groups = find_groups(folders)
    return {chart.measure.title: plot(chart, [group.label for group in groups]) for chart in make_charts(groups)}


def lines(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def table(page):
    rows = re.findall(r"<tr>(.*?)</tr>", page.read_text(), re.DOTALL)
    cells = [re.findall(r"<t[hd].*?>(.*?)</t[hd]>", row, re.DOTALL) for row in rows]
    return [[" ".join(unescape(re.sub(r"<.*?>", "", cell)).split()) for cell in row] for row in cells]


@pytest.fixture
def sweep(tmp_path):
    folder = tmp_path / "sweep"
    write_run(folder / "a", {"reverse_kl": [4, 2]}, flops=100, seed=0, lora={"rank": 8})
    write_run(folder / "b", {"reverse_kl": [6, 3]}, flops=300, seed=1, lora={"rank": 8})
    write_run(folder / "c", {"reverse_kl": [7, 6, 5]}, seed=0, lora={"rank": 32})
    return folder


def test_seeds_are_one_line_with_a_band(sweep):
    figure = figures(sweep)["Reverse KL"]
    by_step, by_flops = figure.axes
    assert legend(figure) == ["rank=8", "rank=32"]
    assert lines(by_step) == [[[1, 5], [2, 2.5]], [[1, 7], [2, 6], [3, 5]]]
    assert lines(by_flops) == [[[200, 5], [400, 2.5]], [[100, 7], [200, 6], [300, 5]]]
    (band,) = by_step.collections
    edges = [[1, 5 - 2**0.5], [1, 5 + 2**0.5], [2, 2.5 - 0.5**0.5], [2, 2.5 + 0.5**0.5]]
    np.testing.assert_allclose(np.unique(band.get_paths()[0].vertices, axis=0), edges)


def test_a_run_named_twice_counts_once(sweep):
    assert lines(figures(sweep, sweep / "c/../a")["Reverse KL"].axes[0])[0] == [[1, 5], [2, 2.5]]


def test_page_has_the_table_the_samples_and_the_figures(sweep, tmp_path):
    page = report(sweep, tmp_path / "new" / "out.html")
    assert table(page) == [
        ["", "Runs", "Reverse KL"],
        ["rank=8", "2", "2.5 ± 0.71 step 2"],
        ["rank=32", "1", "5 step 3"],
        ["", "lora.rank"],
        ["rank=8", "8"],
        ["rank=32", "32"],
    ]
    html = page.read_text()
    assert re.findall("&lt;i&gt;(.*?)&lt;", html) == ["a at 1", "a at 2", "c at 1", "c at 3"]
    image = (page.parent / "out_figures" / "reverse_kl.png").read_bytes()
    assert image.startswith(b"\x89PNG") and base64.b64encode(image).decode() in html


def test_unequal_unfinished_and_null(tmp_path):
    write_run(tmp_path / "a", {"loss": [1, None, 3, 4], "reward": [None] * 4}, seed=0)
    write_run(tmp_path / "b", {"loss": [3, 5, math.nan]}, seed=1)
    write_run(tmp_path / "c", {}, seed=2)
    write_run(tmp_path / "d", {}, steps=7)
    assert lines(figures(tmp_path)["Loss"].axes[0]) == [[[1, 2], [2, 5], [3, 3], [4, 4]]]
    assert table(report(tmp_path, tmp_path / "out.html"))[1:3] == [
        ["steps=7", "1", "-"],
        ["steps=100", "3", "4 step 4, 1 run"],
    ]


def test_a_run_that_has_only_started(tmp_path):
    write_run(tmp_path / "young", {})
    page = report(tmp_path / "young", tmp_path / "out.html")
    assert table(page) == [["", "Runs"], ["young", "1"]]
    assert "No run has logged a step yet" in page.read_text()


def test_a_group_keeps_its_colour_where_others_lack_a_metric(tmp_path):
    write_run(tmp_path / "a", {"loss": [1]}, steps=1)
    write_run(tmp_path / "b", {"loss": [2], "reward": [0.5], "reverse_kl/chat": [3], "grad_norm": [9]}, steps=2)
    drawn = figures(tmp_path)
    assert list(drawn) == ["Reverse KL on chat", "Loss", "Reward"]
    assert legend(drawn["Reward"]) == ["steps=2"]
    assert drawn["Reward"].axes[0].lines[0].get_color() == drawn["Loss"].axes[0].lines[1].get_color()


def test_only_equal_evaluations_share_a_chart(tmp_path):
    run = write_run(tmp_path / "a", {"grad_norm": [1] * 10})
    for step, accuracy in {0: 0.1, 2: 0.3, 10: 0.6}.items():
        write_json(run.evaluation_file("qa-1111", step), {"task": "qa", "accuracy": accuracy})
    write_json(run.evaluation_file("qa-2222", 10), {"task": "qa", "accuracy": 0.9})
    write_json(run.evaluation_file("kl-3333", 0), {"task": "kl", "reverse_kl": 1.5})
    assert {title: lines(figure.axes[1]) for title, figure in figures(tmp_path).items()} == {
        "Evaluation kl: reverse KL": [[[0, 1.5]]],
        "Evaluation qa: accuracy (1111)": [[[0, 0.1], [200, 0.3], [1000, 0.6]]],
        "Evaluation qa: accuracy (2222)": [[[1000, 0.9]]],
    }


@pytest.mark.parametrize(("flops", "scale"), [(500, "linear"), (10**21, "symlog")])
def test_very_different_costs_get_a_log_scale(tmp_path, flops, scale):
    write_run(tmp_path / "a", {"loss": [2, 1]}, steps=1)
    write_run(tmp_path / "b", {"loss": [2, 1]}, flops, steps=2)
    assert figures(tmp_path)["Loss"].axes[1].get_xscale() == scale


def test_long_labels_give_way_to_folder_names(tmp_path):
    for seed in (0, 1):
        write_run(tmp_path / "sft" / str(seed), {}, seed=seed, data={"path": "x" * 100})
    write_run(tmp_path / "rl", {})
    write_run(tmp_path / "other" / "rl", {}, steps=1)
    groups = find_groups([tmp_path / "sft", tmp_path / "rl", tmp_path / "other"])
    assert [group.label for group in groups] == ["sft", "rl", "other/rl"]


def test_labels_are_taken_literally(tmp_path):
    name = r"_$\oops$ <b>"
    write_run(tmp_path / name, {r"reverse_kl/../$\oops$": [1]})
    (figure,) = figures(tmp_path).values()
    assert legend(figure) == [name]
    page = report(tmp_path, tmp_path / "out.html")
    assert table(page)[1][0] == name
    assert [file.read_bytes() for file in (tmp_path / "out_figures").iterdir()] == [png(figure)]


@pytest.mark.parametrize("name", ["out.html", "out_figures/reverse_kl.png", "out_runs.csv", "out_table.tex"])
def test_nothing_is_overwritten_unasked(sweep, tmp_path, name):
    kept = tmp_path / "pages" / name
    kept.parent.mkdir(parents=True)
    kept.write_bytes(b"mine")
    with pytest.raises(UserError, match="--overwrite"):
        report(sweep, tmp_path / "pages" / "out.html")
    assert [file.read_bytes() for file in (tmp_path / "pages").rglob("*.*")] == [b"mine"]
    report(sweep, tmp_path / "pages" / "out.html", overwrite=True)
    assert kept.read_bytes() != b"mine"


@pytest.mark.parametrize("name", ["metrics.jsonl", "samples/1.jsonl"])
def test_a_damaged_file_is_named(sweep, tmp_path, name):
    (sweep / "a" / name).write_text("{oops\n")
    with pytest.raises(UserError, match=name):
        report(sweep, tmp_path / "out.html")


def test_runs_are_needed(tmp_path):
    with pytest.raises(UserError, match="neither a run nor"):
        report(tmp_path, tmp_path / "out.html")
    with pytest.raises(UserError, match="at least one run"):
        report([], tmp_path / "out.html")


def test_command(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parser = argparse.ArgumentParser()
    command.configure(parser)
    command.run(parser.parse_args(["sweep/a", "sweep/c"]))
    assert [row[2] for row in table(tmp_path / "report.html")[:3]] == ["Reverse KL", "2 step 2", "5 step 3"]
