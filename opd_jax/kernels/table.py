"""The one table that says which form of each operation a device takes."""

from typing import Any, NamedTuple

from opd_jax.data.batch import Layout
from opd_jax.kernels import attention_triton, tpu
from opd_jax.parallel.devices import gpu_capability, platform, tiles


class Kernels(NamedTuple):
    """The form of each operation. The defaults run anywhere."""

    attention: str = "blockwise"
    long_attention: str = ""  # for rows of a few long sequences; by default they take `attention` too
    paged: str = "plain"
    grouped: str = "plain"
    deterministic: bool = False

    @property
    def layout(self) -> Layout:
        """The densest that `attention` can read."""
        return "packed" if self.attention == "splash" else "shared"

    @property
    def row_multiple(self) -> int:
        return attention_triton.BLOCK if self.attention == "triton" else tiles().attention

    @property
    def compiler_options(self) -> dict[str, Any]:
        """For every program that runs a model."""
        if platform() == "tpu":
            return tpu.compiler_options()
        if platform() != "gpu":
            return {}
        options = {
            "xla_gpu_enable_triton_gemm": False,  # cuBLAS reads a layer's weights from the stack, with no copy
            "xla_gpu_dot_merger_threshold_mb": 0,  # or matrices that share an input are joined by a copy for each use
        }
        return options | ({"xla_gpu_deterministic_ops": True} if self.deterministic else {})


class Job(NamedTuple):
    """What the kernels are wanted for."""

    dtype: str
    widest_head: int
    attention: str = "auto"  # the setting; "blockwise" avoids every kernel of attention
    deterministic: bool = False


class Form(NamedTuple):
    """A kernel, and where it can be used."""

    name: str
    platform: str
    capability: int = 0  # the least that an NVIDIA GPU must have: 8 is Ampere, 9 is Hopper
    float32: bool = False  # as well as bfloat16
    widest_head: int = 1 << 16
    deterministic: bool = True

    def suits(self, job: Job) -> bool:
        return (
            self.platform == platform()
            and self.capability <= gpu_capability()
            and (self.float32 or job.dtype == "bfloat16")
            and self.widest_head >= job.widest_head
            and (self.deterministic or not job.deterministic)
        )


# Best first. The plain form, which is the default in `Kernels`, comes after these.
FORMS = {
    "attention": (Form("splash", "tpu"), Form("triton", "gpu", 8, widest_head=256)),
    "long_attention": (Form("cudnn", "gpu", 9, widest_head=256, deterministic=False),),
    "paged": (Form("tpu", "tpu"), Form("triton", "gpu", 8)),
    "grouped": (Form("megablox", "tpu"), Form("triton", "gpu", 8, float32=True)),
}


def candidates(operation: str, job: Job) -> list[str]:
    """The forms that this device can take, best first and the plain one last."""
    forms = FORMS[operation] if job.attention == "auto" or operation == "grouped" else ()
    return [*(form.name for form in forms if form.suits(job)), getattr(Kernels(), operation)]


def best_kernels(job: Job) -> Kernels:
    """Unchecked, for planning and compiling. A run takes `checked_kernels`."""
    best = {operation: candidates(operation, job)[0] for operation in FORMS}
    return Kernels(**best, deterministic=job.deterministic)
