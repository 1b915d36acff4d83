"""Compares each of the device's kernels with its plain form, at real models' sizes. It fails if any differs.

python experiments/benchmark/kernel_checks.py
"""

import sys

import jax

from opd_jax.kernels.checks import Sizes, fault_of
from opd_jax.kernels.table import FORMS, Job, Kernels, best_kernels
from opd_jax.parallel.mesh import make_mesh

SIZES = {
    "Qwen3-30B-A3B": Sizes(32, 4, 128, expert=(768, 2048)),
    "Qwen3-8B on 8 devices": Sizes(4, 1, 128),
    "Gemma 3 12B": Sizes(16, 8, 256, window=1024),
    "SmolLM2-135M": Sizes(9, 3, 64),
}


def main() -> None:
    best, mesh, failures = best_kernels(Job("bfloat16", 256)), make_mesh(), 0
    forms = {name: getattr(best, name) for name in FORMS if getattr(best, name) != getattr(Kernels(), name)}
    if not forms:
        sys.exit("This device has no kernels of its own to check.")
    print(f"{jax.devices()[0].device_kind}, with the compiler options {best.compiler_options}")
    for operation, form in forms.items():
        for model, sizes in SIZES.items():
            if sizes.expert or operation != "grouped":
                fault = fault_of(operation, Kernels(**{operation: form}), sizes, "bfloat16", mesh)
                print(f"{operation} by {form}, for {model}: {fault or 'it agrees with the plain form'}")
                failures += bool(fault)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
