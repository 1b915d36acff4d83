import re
import shlex
import subprocess
from pathlib import Path

import nbclient
import nbformat
import pytest

from experiments.post.results import Result
from opd_jax.checkpoints.run import Run
from opd_jax.cli import main
from opd_jax.config import Config, flatten
from opd_jax.files import read_json
from opd_jax.objectives.losses import LOSSES
from tests.helpers import tiny

DOCS = Path(__file__).parent.parent / "docs"


def test_every_setting_and_loss_is_documented():
    text = (DOCS / "configuration.md").read_text()
    shared = ("sampling.", "data.")  # eval.X is described once, where X first appears
    for key in flatten(Config().model_dump()):
        names = [key, *(prefix + key.removeprefix("eval.") for prefix in shared if key.startswith("eval."))]
        assert any(f"`{name}`" in text for name in names), key
    assert all(f"`{name}`" in (DOCS / "losses.md").read_text() for name in LOSSES)


@pytest.mark.slow
def test_the_python_page_runs(student, teacher, tmp_path, monkeypatch):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL))
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(teacher)).replace(
        "HuggingFaceTB/SmolLM2-135M", str(student)
    )
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(
        tmp_path / "questions.jsonl", [{"prompt": "1+1?", "answer": "2"}, {"prompt": "2+2?", "answer": "4"}]
    )
    names = {}
    exec(code, names)
    assert (tmp_path / "exported" / "model.safetensors").exists()
    assert (tmp_path / "runs/by-hand/checkpoints/2").exists()
    assert len(names["scores"]) >= 3


@pytest.mark.slow
def test_the_extending_page_runs(distill, tmp_path, monkeypatch):
    page = (DOCS / "extending.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("ideas.py").write_text("\n\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    flags = " ".join(tiny.flags({key: value for key, value in distill.items() if key != "loss.name"}))
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace('"${models_and_data[@]}"', flags)
    for command in script.replace("\\\n", "").replace("STUDENT", str(distill["student.model"])).splitlines():
        assert main(shlex.split(command)[1:]) == 0
    rates = [Run(path).metrics()[0]["gate_rate"] for path in sorted(Path("runs/gated").iterdir())]
    assert (rates[0], rates[2]) == (1, 0)
    assert Path("report_figures/gate_rate.png").exists()
    assert "reward/brevity" in Run("runs/brief").metrics()[0]
    assert Run("runs/lion").last_step == 2


@pytest.mark.slow
def test_the_agents_page_runs(tmp_path, monkeypatch):
    page = (DOCS / "agents.md").read_text().partition("## A rollout")[0]
    page = re.sub(r"Qwen/Qwen3-[\d.]+B", str(tiny.write_caller(tmp_path) / "run"), page)
    page = page.replace("agent=(", f"agent=({' '.join(tiny.flags({'sampling.max_new_tokens': 128}))} ")
    monkeypatch.chdir(tmp_path)
    Path("warehouse.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    listing = subprocess.run(
        ["bash", "-ec", 'opd() { echo "$@"; }\n' + script], capture_output=True, text=True, check=True
    )
    assert [main(line.split()) for line in listing.stdout.splitlines()] == [0] * 5
    assert Run("runs/agent").metrics()[0].keys() >= {"turns", "tool_calls", "tool_errors", "reward"}
    assert "The order is for lamp." in Path("turns.html").read_text()


def test_the_agents_page_shows_its_results():
    assert (
        Result.read(DOCS.parent / "experiments/agents/results/lookups.jsonl").table()
        in (DOCS / "agents.md").read_text()
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["method", "ablation", "checkpoint"])
def test_the_notebooks_run(name, student, teacher, prompts, tmp_path):
    notebook = nbformat.read(DOCS.parent / "notebooks" / f"{name}.ipynb", 4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    paths = {"STUDENT": student, "TEACHER": teacher, "PROMPTS": prompts, "TEST": prompts, "WORKDIR": tmp_path / "run"}
    small = {key: str(path) for key, path in paths.items()} | {"SETTINGS": tiny.SMALL, "SEEDS": [0]}
    small |= {"DISCOUNTS": [0, 1], "RATES": {"sampled_reverse_kl": 1e-3}}
    parameters.source += f"\nglobals().update({small!r})"
    nbclient.execute(notebook, cwd=tmp_path)
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", ()) for kind in output.get("data", ())}
    assert ("text/html" if name == "checkpoint" else "image/png") in shown


def test_the_readmes_figures_are_those_of_the_results_files():
    results = DOCS.parent / "experiments"
    bench, sampling, quickstart, h100 = (
        read_json(results / f"benchmark/results/{name}.json") for name in ("cpu", "sampling", "quickstart", "h100")
    )
    long = Result.read(results / "post/results/smollm-long/dense_reward.jsonl")
    steps = {arm.label: arm.cost_to_reach("reasoning", long.target, "steps") for arm in long.arms}
    phrases = [
        "takes {opd_jax} s where TRL takes {trl}".format(**h100["step_seconds"]),
        f"takes {steps['Exact loss']:.0f} steps to get where RL takes {steps['RL']:.0f}",
        *(f"about {run['seconds'] / 60:.0f} minutes" for run in quickstart["forward_kl"]),
        *(
            "{step_seconds:.0f} s and {peak_gb:.1f} GB".format(**bench["results"][name])
            for name in ("opd_jax", "gkd-float32")
        ),
        "in {paged:.0f} seconds of one core, where fixed batches in the same memory take {fixed:.0f}".format(
            **sampling["cpu_seconds"]
        ),
    ]
    readme = " ".join((DOCS.parent / "README.md").read_text().split())
    assert [phrase for phrase in phrases if phrase not in readme] == []


def test_the_manuals_estimates_are_those_of_the_results_file():
    page = (DOCS / "performance.md").read_text()
    for name, found in read_json(DOCS.parent / "experiments/benchmark/results/estimate.json")["milliseconds"].items():
        row = next(line for line in page.splitlines() if line.startswith(f"| `{name}` |"))
        assert f"| {found['products']} | " in row and f"| **{found['the rest']}** |" in row
