"""Builds a decoder's two passes over rows of 16,384 tokens for absent chips, and counts the kernels in JSON."""

import json
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp

from opd_jax.data.batch import FEW, Inputs
from opd_jax.kernels.checks import Sizes, comparison
from opd_jax.kernels.table import FORMS, Job, Kernels, best_kernels
from opd_jax.models.architecture import normalise_config, read_architecture
from opd_jax.models.head import hidden_states
from opd_jax.models.model import Model
from opd_jax.models.placement import job_for
from opd_jax.parallel.mesh import make_mesh, on_mesh, sharding
from opd_jax.studies.compiler import absent_devices
from tests.helpers.pod import as_on_tpu

SHAPE = (2, 16384)
GEMMA3 = {
    "model_type": "gemma3_text",
    "vocab_size": 262208,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 1024,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}


def traced(devices, few=False):
    spec = read_architecture(normalise_config(GEMMA3))
    mesh = make_mesh(data=2, tensor=2, devices=devices)
    model = Model({}, spec, None, "bfloat16", mesh, best_kernels(job_for([spec], "bfloat16")))
    ids = jax.ShapeDtypeStruct(SHAPE, jnp.int32, sharding=sharding(mesh, ("rows",), SHAPE))

    def total(weights, inputs):
        with on_mesh(mesh):
            return hidden_states(model.with_weights(weights), inputs).sum()

    return jax.jit(jax.grad(total)).trace(
        model.shapes("float32"), Inputs(ids, ids, ids, ids, ids.update(shape=(2, FEW + 1)) if few else None)
    )


def for_gpu(form):
    with absent_devices("h100", 4) as devices:
        text = traced(devices, form == "cudnn").lower().compile().as_text()
    return {
        "kernels": len(re.findall(r"custom-call\(.*(?:attention_forward|attention_to_|__cudnn.fmha)", text)),
        "open_loops": sum(" while(" in line and "known_trip_count" not in line for line in text.splitlines()),
    }


def for_tpu():
    jax.config.update("jax_num_cpu_devices", 4)
    with as_on_tpu("v6e"):
        text = traced(jax.devices()).lower(lowering_platforms=("tpu",)).as_text()
    return {"kernels": text.count("@tpu_custom_call")}


def checks_built(kind):
    """A check that did not compile would send every run to the plain forms."""
    jax.config.update("jax_num_cpu_devices", 4)
    on_tpu, built = kind == "tpu", []
    with as_on_tpu("v6e") if on_tpu else absent_devices(kind, 4) as devices:
        mesh, best = make_mesh(fsdp=2, tensor=2, devices=devices or ()), best_kernels(Job("bfloat16", 256))
        for operation, form in zip(FORMS, best, strict=False):
            for sizes in (Sizes(32, 4, 128, 0, (768, 2048)), Sizes(8, 1, 256, 1024, (512, 2560))) if form else ():
                check = comparison(operation, Kernels(**{operation: form}), sizes, "bfloat16", mesh)
                traced = check.func.trace(*check.args)
                traced.lower(lowering_platforms=("tpu",)) if on_tpu else traced.lower().compile()
                built.append(form)
    return sorted(set(built))


if __name__ == "__main__":
    mock.patch.multiple(  # JAX would ask the device whether it can run cuDNN's attention
        "jax._src.cudnn.fused_attention_stablehlo",
        check_cudnn_version=lambda: 91000,
        check_compute_capability=lambda _: True,
        is_cuda_compute_capability_equal=lambda _: False,
    ).start()
    if sys.argv[1] == "checks":
        print(json.dumps(checks_built(sys.argv[2])))
    else:
        print(json.dumps(for_tpu() if sys.argv[1] == "splash" else for_gpu(sys.argv[1])))
