"""What an environment takes as its state is not shown to the student."""

import pytest

from opd_jax.config import Config, Inference
from opd_jax.evaluation.tasks import Task
from opd_jax.rollouts.completions import Completions
from opd_jax.runs.reading import open_sources
from tests.helpers import tiny

ROW = {"prompt": "Q", "context": "C", "input": "I", "system": "S"}
TOOL = '''
    def find(self) -> str:
        """Finds."""
'''


@pytest.mark.parametrize(
    ("reset", "more", "expected"),
    [
        ("(self, context, **row): self.secret = context", {}, tiny.conversation("Q\n\nI", system="S")),
        ("(self, input, context, system): pass", {}, tiny.conversation("Q")),
        ("(self, choices, context, input): pass", {"choices": [1]}, tiny.conversation("Q", system="S")),
        ("(self, **row): self.row = row", {"history": [["a", "b"]]}, tiny.conversation("Q", system="S")),
        ("(self, **row): pass", {}, tiny.conversation("Q\n\nI\n\nC", system="S")),
    ],
)
def test_in_training_sampling_and_evaluation(tmp_path, reset, more, expected):
    (tmp_path / "world.py").write_text(f"class World:\n    def reset{reset}\n{TOOL}")
    name, data = f"{tmp_path}/world.py:World", tiny.write_rows(tmp_path / "d.jsonl", [ROW | more])
    model = tiny.write_model(tmp_path / "m", tokenizer={"template": tiny.WITH_TOOLS})
    config = Config.read({"data": {"path": data}, "environment": {"name": name}})
    (source,) = open_sources(config, None, tiny.chat_of(model), 512)
    assert source.messages(0) == expected
    assert source.row(0).values == ROW | more
    options = Inference(environment=name)
    assert next(Completions(model, data, options).conversations()).messages == expected
    assert Task("kl", str(data), options).problems[0].messages == expected
