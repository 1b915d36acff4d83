"""Run as a script: trains and scores with every annotated array's shape and dtype checked. Prints what was checked."""

import functools
import inspect
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import jaxtyping

CHECKED, WRONG = set(), {}


def checked(function):
    """A type checker for jaxtyping that looks at arrays alone, be they NumPy's, JAX's or traced."""
    signature = inspect.signature(function)

    def check(name, value, annotation):
        if inspect.isclass(annotation) and issubclass(annotation, jaxtyping.AbstractArray) and hasattr(value, "shape"):
            place = f"{function.__module__}.{function.__qualname__}: {name}"
            CHECKED.add(place)
            if not isinstance(value, annotation.dtype[Any, annotation.dim_str]):
                WRONG[place] = f"{value.dtype}{list(value.shape)} is no {annotation.__name__}"

    @functools.wraps(function)
    def checking(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            check(name, value, signature.parameters[name].annotation)
        result = function(*args, **kwargs)
        check("result", result, signature.return_annotation)
        return result

    return checking


def main():
    sys.dont_write_bytecode, sys.modules["shapes"] = True, sys.modules[__name__]
    folders = ("objectives", "models", "kernels", "parallel", "rollouts", "teachers", "training.update", "data.batch")
    jaxtyping.install_import_hook([f"opd_jax.{folder}" for folder in folders], "shapes.checked")
    import opd_jax
    from tests.helpers import tiny

    folder = Path(tempfile.mkdtemp(dir=sys.argv[1]))
    data, teacher = tiny.write_rows(folder / "d.jsonl", [{"prompt": "1+1?"}]), tiny.write_model(folder / "teacher")
    experts = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    sizes = {key: value for key, value in tiny.QWEN3_5.items() if "linear" not in key}
    for name, config in {"hybrid": tiny.QWEN3_5, "experts": sizes | experts | {"num_hidden_layers": 1}}.items():
        settings = {"student.model": tiny.write_untrained(folder / name, config), "student.random_init": True}
        settings |= {"teacher.model": teacher, "data.path": data, "loss.discount": 0.5, "loss.top_k": 4}
        tiny.Stepper("distill", settings)(1)
    opd_jax.score(teacher, teacher, ["?"], max_new_tokens=4, top_p=0.9)
    print(json.dumps({"checked": len(CHECKED), "wrong": WRONG}, indent=1))


if __name__ == "__main__":
    main()
