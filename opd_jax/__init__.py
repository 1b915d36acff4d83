"""On-policy distillation of language models in JAX. docs/python.md describes these names."""

import importlib
import os
from typing import Any

# Only tokenizers and configs are used, so its advice to install PyTorch would mislead.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
# JAX takes 75% of a GPU, and reads this when it first opens one. It refuses to have both names set.
if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")

# Imported on first use, so that `opd --help` and the grading processes start at once.
_EXPORTS = {
    "errors": ("UserError",),
    "config": ("default_config", "load_config"),
    "runs.loop": ("train",),
    "runs.watch": ("watch",),
    "studies.sweep": ("sweep",),
    "studies.by_hand": ("Steps",),
    "studies.tune": ("tune",),
    "studies.variance": ("gradient_variance",),
    "studies.plan": ("plan",),
    "parallel.hosts": ("connect",),
    "rollouts.completions": ("sample", "sample_to_file"),
    "evaluation.score": ("score",),
    "evaluation.evaluate": ("evaluate", "evaluate_checkpoints"),
    "evaluation.responses": ("evaluate_responses",),
    "checkpoints.notebook": ("load_model",),
    "checkpoints.export": ("export",),
    "reports.report": ("report",),
    "reports.tokens": ("TokenView",),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
