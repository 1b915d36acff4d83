"""The code keeps the shapes that it annotates, and the order of imports that the manual gives."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_imports_point_down_the_manuals_map():
    table = (ROOT / "docs/python.md").read_text().partition("## Where things are")[2]
    rows = [re.findall(r"`(\w+)/`", line.split("|")[1]) for line in table.splitlines() if re.match(r"\| `\w+/`", line)]
    level = {folder: number for number, folders in enumerate(rows) for folder in folders}
    assert level.keys() == {file.parent.name for file in ROOT.glob("opd_jax/*/__init__.py")}
    for folder in level:
        for file in (ROOT / "opd_jax" / folder).rglob("*.py"):
            for imported in re.findall(r"from opd_jax\.(\w+)", file.read_text()):
                assert level.get(imported, len(rows)) >= level[folder], (file, imported)


@pytest.mark.slow
def test_annotated_shapes_hold(tmp_path):
    result = subprocess.run(
        [sys.executable, ROOT / "tests/helpers/shapes.py", tmp_path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["wrong"] == {}
    assert found["checked"] > 100
