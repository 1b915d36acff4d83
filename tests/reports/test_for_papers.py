"""What goes beside the page: CSV files, the LaTeX table, and figures against a setting."""

import csv
import itertools
import shutil
import statistics
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from opd_jax import UserError, report
from opd_jax.files import write_json
from opd_jax.reports.curves import make_charts
from opd_jax.reports.groups import find_groups
from opd_jax.reports.latex import latex_table
from opd_jax.reports.plots import plot_against
from opd_jax.reports.series import axis_of
from opd_jax.reports.teacher import teacher_scores
from tests.reports.test_report import legend, lines, write_run

RATES = {"reverse_kl": 3e-4, "sampled_reverse_kl": 1e-4}
SCORES = {
    ("reverse_kl", 0.0): [0.80, 0.84],
    ("reverse_kl", 0.9): [0.70, 0.71],
    ("sampled_reverse_kl", 0.0): [0.60, 0.66],
    ("sampled_reverse_kl", 0.9): [0.50, 0.52],
}
QA = {"task": "qa", "data": "test.jsonl", "data_checksum": "abc", "problems": 100, "samples": 1}
AWKWARD = ["[50%] a_b & #1", r"*$\oops{x}$ ~^", '<a>|"b"--c', "é 狐\n=1"]


@pytest.fixture
def ablation(tmp_path):
    for number, ((name, discount), scores) in enumerate(reversed(SCORES.items())):
        for seed, score in enumerate(scores):
            settings = {"loss": {"name": name, "discount": discount}, "optimizer": {"learning_rate": RATES[name]}}
            run = write_run(
                tmp_path / "runs" / f"{number}-{seed}", {"grad_norm": [1, 1]}, steps=2, seed=seed, **settings
            )
            write_json(run.evaluation_file("sums-1111", 0), QA | {"accuracy": 0.1})
            write_json(run.evaluation_file("sums-1111", 2), QA | {"accuracy": score})
    write_json(tmp_path / "teacher.json", QA | {"data": "./elsewhere.jsonl", "accuracy": 0.95})
    return tmp_path / "runs"


def groups_of(folder, settings):
    for number, one in enumerate(settings):
        write_run(folder / str(number), {"reverse_kl": [1]}, steps=1, **one)
    return find_groups([folder])


def read_csv(file):
    with file.open(newline="", encoding="utf-8") as opened:
        return list(csv.DictReader(opened))


def test_a_legend_leaves_out_the_rate_that_follows_the_loss(ablation):
    assert [group.label for group in find_groups([ablation])] == [f"{loss}, discount={x:g}" for loss, x in SCORES]


def test_a_legend_has_the_part_of_a_path_that_differs(tmp_path):
    groups = groups_of(tmp_path, [{"teacher": {"model": f"/models/Qwen3-{size}"}} for size in ("32B", "8B")])
    assert [group.label for group in groups] == ["teacher=Qwen3-32B", "teacher=Qwen3-8B"]


@pytest.mark.parametrize(("seeds", "sizes"), [((0, 1), [2]), ((0, 0), [1, 1])])
def test_eval_settings_part_runs_only_if_a_seed_was_run_with_each(tmp_path, seeds, sizes):
    groups = groups_of(tmp_path, [{"seed": seed, "eval": {"every": every}} for every, seed in enumerate(seeds)])
    assert [len(group.runs) for group in groups] == sizes


def test_final_scores_against_a_setting(ablation, tmp_path):
    groups = find_groups([ablation])
    (chart,) = make_charts(groups)
    teacher = teacher_scores([tmp_path / "teacher.json"], [chart])["eval/sums-1111"]
    figure = plot_against(axis_of("loss.discount", groups), chart, groups, teacher)
    assert legend(figure) == [*RATES, "teacher"]
    (axes,) = figure.axes
    for loss, line, bars in zip(
        RATES, [each for each in axes.lines if each.get_marker() in "os"], axes.collections, strict=True
    ):
        means, spreads = (np.array([f(SCORES[loss, x]) for x in (0, 0.9)]) for f in (statistics.mean, statistics.stdev))
        np.testing.assert_allclose(line.get_xydata(), np.c_[[0, 0.9], means])
        np.testing.assert_allclose(np.array(bars.get_segments())[:, :, 1], np.c_[means - spreads, means + spreads])
    assert [y for _, y in lines(axes)[-1]] == [0.95, 0.95]


@pytest.mark.parametrize(
    ("x", "rates", "expected"),
    [
        ("lora.rank", [[1], [2], [3], [4]], {"jsd": [0, 1], "reverse_kl": [2, 3]}),  # tuned for each cell
        ("lora.rank", [[1, 2]] * 4, 4),  # compared
        ("optimizer.learning_rate", [[1, 2], [3, 4], [5, 6], [7, 8]], 4),
    ],
)
def test_which_groups_share_a_line(tmp_path, x, rates, expected):
    cells = zip(itertools.product(["jsd", "reverse_kl"], [8, 16]), rates, strict=True)
    settings = [
        {"loss": {"name": loss}, "lora": {"rank": rank}, "optimizer": {"learning_rate": rate}}
        for (loss, rank), own in cells
        for rate in own
    ]
    found = axis_of(x, groups_of(tmp_path, settings)).lines
    assert expected in (found, len(found))


@pytest.mark.parametrize(
    ("rates", "scale"), [([1e-4, 3e-4, 1e-3], "log"), ([0.1, 0.5, 0.9], "linear"), ([0, 1, 100], "linear")]
)
def test_an_axis_is_logarithmic_if_its_values_are_spaced_so(tmp_path, rates, scale):
    groups = groups_of(tmp_path, [{"optimizer": {"learning_rate": rate}} for rate in rates])
    figure = plot_against(axis_of("optimizer.learning_rate", groups), make_charts(groups)[0], groups)
    assert figure.axes[0].get_xscale() == scale


def test_the_table(ablation, tmp_path):
    (ablation / "0-1/evaluations/sums-1111/2.json").unlink()
    groups = find_groups([ablation])
    charts = make_charts(groups)
    text = latex_table(groups, charts, teacher_scores([tmp_path / "teacher.json"], charts))
    assert [line.removesuffix(r" \\").split(" & ") for line in text.splitlines() if " & " in line] == [
        ["loss", "discount", "learning rate", "runs", r"sums accuracy (\%)"],
        [r"reverse\_kl", "0", "0.0003", "2", r"$82.0 \pm 2.8$"],
        [r"reverse\_kl", "0.9", "0.0003", "2", r"$70.5 \pm 0.7$"],
        [r"sampled\_reverse\_kl", "0", "0.0001", "2", r"$63.0 \pm 4.2$"],
        [r"sampled\_reverse\_kl", "0.9", "0.0001", "2", r"$50.0^\dagger$"],
        ["Teacher", "", "", "", "$95.0$"],
    ]


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and Poppler")
def test_the_table_compiles_and_prints_text_as_it_was_typed(tmp_path):
    groups = groups_of(tmp_path / "runs", [{"data": {"system_prompt": text}} for text in AWKWARD])
    (tmp_path / "table.tex").write_text(latex_table(groups, make_charts(groups), {}), encoding="utf-8")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    for command in (["pdflatex", "-interaction=nonstopmode", "paper.tex"], ["pdftotext", "-layout", "paper.pdf"]):
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    printed = (tmp_path / "paper.txt").read_text()
    assert [text for text in ("[50%]", "& #1", r"\oops{x}", '<a>|"b"--c', "[U+72D0] =1") if text not in printed] == []


@pytest.mark.slow
def test_the_files_beside_the_page(ablation, tmp_path):
    report(
        ablation, tmp_path / "paper/out.html", x="loss.discount", figures="pdf,svg", teacher=tmp_path / "teacher.json"
    )
    figures = {file.name: file.read_bytes() for file in (tmp_path / "paper/out_figures").iterdir()}
    assert set(figures) == {f"eval-sums-1111{x}.{kind}" for x in ("", "_by_loss.discount") for kind in ("pdf", "svg")}
    pdf = figures["eval-sums-1111_by_loss.discount.pdf"]
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf

    def scores(rows, column):
        return sorted(
            ((row["loss.name"], float(row["loss.discount"])), int(row["seed"]), float(row[column])) for row in rows
        )

    expected = [(cell, seed, score) for cell, each in SCORES.items() for seed, score in enumerate(each)]
    runs, curves = (read_csv(tmp_path / f"paper/out_{name}.csv") for name in ("runs", "curves"))
    assert (
        scores(runs, "eval/sums/accuracy") == scores([row for row in curves if row["step"] == "2"], "value") == expected
    )
    assert len(curves) == 16 and {row["metric"] for row in curves} == {"eval/sums/accuracy"}


def test_text_is_never_a_formula(tmp_path):
    texts = ["=1+1", "@SUM(A1)", " +x", "-2+3", r"$\oops$", 'a\x1b,"b"\nc']
    groups_of(
        tmp_path / "runs",
        [{"data": {"system_prompt": text}, "loss": {"options": {"k": -n}}} for n, text in enumerate(texts)],
    )
    report(tmp_path / "runs", tmp_path / "out.html", x="data.system_prompt", figures=["svg"])
    rows = read_csv(tmp_path / "out_runs.csv")[::-1]
    assert [row["data.system_prompt"] for row in rows] == [
        *(f"'{text}" for text in texts[:4]),
        texts[4],
        'a\\x1b,"b"\nc',
    ]
    assert [int(row["loss.options.k"]) for row in rows] == [0, -1, -2, -3, -4, -5]
    assert (
        r"$\oops$"
        in ElementTree.parse(tmp_path / "out_figures/reverse_kl_by_data.system_prompt.svg").getroot().itertext()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "discount"}, "Choose one of: loss.name, loss.discount"),
        ({"figures": "pdf,jpg"}, "not 'jpg'"),
        ({"teacher": "Qwen/Qwen3-8B"}, "opd eval --model TEACHER --out"),
        ({"teacher": "other.json"}, "no run was evaluated on those problems"),
    ],
)
def test_a_bad_option_writes_nothing(ablation, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path / "other.json", QA | {"data_checksum": "def", "accuracy": 0.9})
    with pytest.raises(UserError, match=message):
        report(ablation, "paper/out.html", **options)
    assert not (tmp_path / "paper").exists()
