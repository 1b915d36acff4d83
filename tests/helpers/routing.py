"""Run on 8 devices: scores and updates on meshes with an expert axis. Prints each one's distance from one device."""

import json
import sys
from pathlib import Path

import jax
import numpy as np

from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import resolve_untrained
from opd_jax.kernels.table import Kernels
from opd_jax.models.architecture import Lora
from opd_jax.objectives.objective import Objective
from opd_jax.parallel.mesh import make_mesh
from tests.helpers import tiny
from tests.training.test_gradient import gradients_of, random_episodes

CONFIG = {key: value for key, value in tiny.QWEN3_5.items() if not key.startswith("linear")}
CONFIG |= {"model_type": "qwen3_moe", "num_hidden_layers": 2, "initializer_range": 0.2}
CONFIG |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CASES = [
    ({"fsdp": 2, "expert": 2, "tensor": 2}, 0, "plain"),
    ({"expert": 8}, 0, "triton"),
    ({"fsdp": 2, "expert": 2, "tensor": 2}, 4, "plain"),
]


def loss_and_gradients(folder, mesh, rank, same_experts, grouped="plain"):
    def load(seed, rank):
        stored = resolve_untrained(str(folder), seed)
        lora = Lora(rank, 8, stored.architecture.matrices) if rank else None
        model, random, changed = (
            Loader(mesh, "float32", Kernels(grouped=grouped)).student(stored, lora, 0),
            np.random.default_rng(0),
            {},
        )
        for name, weight in sorted(model.weights.items()):
            if name.endswith("lora_B"):  # which starts at zero, and so would give A no gradient
                changed[name] = jax.device_put(random.normal(0, 0.1, weight.shape).astype("float32"), weight.sharding)
            if name.endswith("mlp.gate.weight") and same_experts:  # a tie goes to the first experts
                changed[name] = jax.device_put(np.zeros(weight.shape, "float32"), weight.sharding)
        return model.with_weights(changed)

    episodes = random_episodes(0, groups=4)  # which leave some rows empty
    loss, gradients = gradients_of(load(0, rank), load(1, 0), episodes, Objective.of("reverse_kl"), rows=8)
    return jax.device_get(gradients | {"loss": loss})


def main(root):
    folder, errors = tiny.write_untrained(Path(root, "model"), CONFIG), {}
    for shape, rank, kind in CASES:
        for same_experts in (False, True):
            expected = loss_and_gradients(folder, make_mesh(), rank, same_experts)
            found = loss_and_gradients(folder, make_mesh(**shape), rank, same_experts, kind)
            distances = [np.abs(found[name] - value).max() / np.abs(value).max() for name, value in expected.items()]
            errors[f"{shape}, {rank=}, {kind}, {same_experts=}"] = float(np.max(distances))
    print(json.dumps(errors, indent=1))


if __name__ == "__main__":
    main(sys.argv[1])
