"""The post's models at full size: planned, compiled and lowered without weights or accelerators."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import opd_jax
from experiments.benchmark.random_models import MODELS, QWEN3_8B, with_layers
from opd_jax.cli import main
from opd_jax.kernels.table import Job, best_kernels
from opd_jax.models.architecture import Lora, normalise_config, read_architecture
from opd_jax.models.families import FAMILIES
from opd_jax.models.model import Model
from opd_jax.parallel import chips
from opd_jax.parallel.chips import CHIPS
from opd_jax.parallel.devices import assuming
from opd_jax.parallel.exchange import ROUND_SHARE
from opd_jax.parallel.mesh import abstract_mesh
from opd_jax.rollouts.forecast import tick_seconds
from opd_jax.rollouts.shape import SamplerShape
from opd_jax.rollouts.weights import abstract_copy
from opd_jax.studies.compiler import ENVIRONMENT
from tests.helpers import tiny

LONG = {"batch.prompts": 512, "sampling.max_new_tokens": 16384 - 1024, "remat": True}
EXPERTS = "Qwen3-30B-A3B", "Qwen3-235B-A22B-Instruct-2507"
DENSE = "Qwen3-8B", "Qwen3-32B"
HYBRID = "Qwen3.5-9B", "Qwen3.5-9B"


def pair(public_data, student="Qwen3-8B", teacher="Qwen3-32B"):
    return {
        "student.model": str(public_data / "models" / student),
        "teacher.model": str(public_data / "models" / teacher),
    }


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    folders = {role: tmp_path_factory.mktemp(role) for role in ("student", "teacher")}
    for folder in folders.values():
        (folder / "config.json").write_text(json.dumps(QWEN3_8B | {"max_position_embeddings": 32768}))
    return {f"{role}.model": str(folder) for role, folder in folders.items()}


@pytest.fixture
def gpu_compiler(monkeypatch):
    """It lies outside the environment, so that the other tests' JAX never looks for a GPU."""
    folder = Path(sys.prefix, "gpu-compiler")
    if not folder.exists():
        pytest.skip("`make test-all` installs XLA's GPU compiler")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.syspath_prepend(folder)


def build(devices, settings, *programs):
    command = [sys.executable, tiny.HELPERS / "pod.py", devices, json.dumps(settings), *programs]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    assert "Involuntary full rematerialization" not in result.stderr or "copy" in programs  # which changes meshes
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "program"), [("bfloat16", "decode"), ("int8", "decode"), ("bfloat16", "tail")])
def test_an_h100s_tick_has_no_inner_loop_and_copies_neither_weights_nor_pool(gpu_compiler, qwen3_8b, dtype, program):
    built = build("h100:8", qwen3_8b | {"sampling.cache_dtype": dtype}, program)
    tick, shape = built[program], built["shape"]
    rows = shape["tail" if program == "tail" else "slots"]
    assert shape["table"] * shape["page"] >= 1024 + 16384
    assert (tick["open_loops"], tick["branches"]) == (1, 0)  # the loop over ticks is the one wait for the host
    assert tick["attention_calls"] == 36
    pool, smallest_matrix = shape["pages"] * shape["page"] * 1024 // shape["tensor"], 4096 * 1024 // shape["tensor"]
    assert any(math.prod(result["shape"]) == pool for result in tick["written"])
    for result in tick["written"]:
        size = math.prod(result["shape"])
        assert size < pool or result["in_place"], result
        assert size < smallest_matrix or 4096 not in result["shape"] or rows in result["shape"], result
    assert tick["temporaries"] < pool


@pytest.mark.slow
@pytest.mark.parametrize("name", ["8B", "30B-A3B", "3.5-9B"])
def test_no_layer_of_an_h100s_prefill_or_int8_scaling_waits_for_the_host(gpu_compiler, tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(with_layers(MODELS[name], 4 if name == "3.5-9B" else 2)))
    settings = {"student.model": str(tmp_path), "teacher.model": str(tmp_path), "sampling.cache_dtype": "int8"}
    built = build("h100:2", settings | {"sampling.tensor": 2, "lora.rank": 8}, "prefill", "empty", "decode")
    assert [built[program]["open_loops"] for program in ("prefill", "empty", "decode")] == [0, 0, 1]


@pytest.mark.slow
def test_copying_adapters_on_experts_to_the_sampler_needs_little_room(gpu_compiler, public_data):
    built = build("h100:16", pair(public_data, *EXPERTS) | {"lora.rank": 32}, "copy", "copy the rest")
    assert max(built[program]["temporaries"] for program in ("copy", "copy the rest")) < 3 << 30


@pytest.mark.slow
def test_the_estimate_has_each_product_once_and_few_passes_over_the_logits(gpu_compiler, tmp_path):
    script = Path(__file__).parents[2] / "experiments/benchmark/estimate.py"
    subprocess.run(
        [sys.executable, script, "small", "--out", tmp_path / "e.json"], env=os.environ | ENVIRONMENT, check=True
    )
    found = json.loads((tmp_path / "e.json").read_text())["milliseconds"]["small"]
    needed = 2 * 4096 * (3 * 596e6 + 151936 * 4096) / 700e12  # both passes of the student, and the teacher's head
    assert found["products"] == pytest.approx(1e3 * needed, rel=0.06)
    assert found["the rest"] < 29  # with JAX 0.10's copies of the weights; twenty passes would add 11


@pytest.mark.slow
def test_the_plans_memory_is_the_h100_compilers(gpu_compiler, qwen3_8b):
    plan = opd_jax.plan(opd_jax.load_config("reasoning", qwen3_8b), "h100:8", compile=True)
    assert plan.fits
    assert plan.as_dict()["compiled_peak_bytes"] == pytest.approx(plan.peak, rel=0.02)
    for phase in plan.by_phase:
        assert plan.bytes_while(phase) == pytest.approx(plan.compiled[phase], rel=0.1), phase


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_the_steps_lower_for_tpu(qwen3_8b, dtype):
    built = build("v6e:8", qwen3_8b | {"sampling.cache_dtype": dtype})
    assert built["decode"] == built["tail"] == built["update"] == ["tpu_custom_call"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("models", "chips", "data", "expert", "tensor"),
    [
        (EXPERTS, 64, 0, 1, 1),
        (EXPERTS, 64, 0, 4, 2),
        (DENSE, 8, 1, 1, 1),
        (DENSE, 8, 1, 1, 2),
        (DENSE, 16, 2, 1, 2),
        (HYBRID, 8, 1, 1, 1),
        (HYBRID, 8, 1, 1, 2),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else None,
)
def test_the_updates_memory_is_the_h100_compilers(gpu_compiler, public_data, models, chips, data, expert, tensor):
    mesh = {"mesh.data": data, "mesh.expert": expert, "mesh.tensor": tensor}
    built = build(f"h100:{chips}", pair(public_data, *models) | mesh, "update")
    assert built["fits"] and built["compiled"] < CHIPS["h100"].memory
    assert built["planned"] == pytest.approx(built["compiled"], rel=0.15)
    if models == EXPERTS:
        # The kernels' rows are all that any routing can fill, padding and all.
        choices = 17408 * 8 * (ROUND_SHARE if expert > 1 else 1)
        for program in (built["score"], built["update"]):
            assert program["expert_rows"] and not program["ragged_dots"]
            assert all(choices <= rows < 1.3 * choices for rows in program["expert_rows"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("models", "mesh", "decoding", "updating"),
    [
        (EXPERTS, {"mesh.expert": 4, "mesh.tensor": 2}, {"gmm"}, {"gmm", "tgmm", "all_to_all"}),
        (DENSE, {"mesh.tensor": 2}, set(), set()),
        (HYBRID, {}, set(), set()),
    ],
    ids=["experts", "dense", "hybrid"],
)
def test_larger_teachers_experts_and_hybrids_lower_for_tpu(public_data, models, mesh, decoding, updating):
    built = build("v5p:64", pair(public_data, *models) | mesh)
    assert set(built["decode"]) == {"tpu_custom_call"} | decoding
    assert set(built["update"]) == {"tpu_custom_call"} | updating


@pytest.mark.slow
def test_every_family_lowers_for_tpu_at_a_real_size(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "tests.helpers.real_families", tmp_path],
        capture_output=True,
        text=True,
        env=os.environ | ENVIRONMENT,
    )
    assert result.returncode == 0, result.stderr
    built = json.loads(result.stdout)
    assert built.keys() == FAMILIES.keys()
    for family, programs in built.items():
        assert all("ragged_paged_attention" in programs[name] for name in ("prefill", "decode")), family
        assert "splash_mha_dkv" in programs["update"], family
        assert ("splash_mha_dq" in programs["update"]) == FAMILIES[family].windows, family
        assert ("tgmm" in programs["update"]) == FAMILIES[family].experts, family


# From the makers' data sheets: GB of memory, its TB/s, and TFLOP/s in bfloat16.
DATA_SHEETS = {
    "h100": (80, 3.35, 989),
    "h200": (141, 4.8, 989),
    "v5p": (95, 2.765, 459),
    "v6e": (32, 1.64, 918),
    "v5e": (16, 0.819, 197),
}


@pytest.mark.parametrize("devices", ["h100:8", "h100:64", "v5p:64", "v6e:8"])
def test_the_posts_step_is_planned_near_its_floor(qwen3_8b, devices):
    plan = opd_jax.plan(opd_jax.load_config("reasoning", qwen3_8b), devices)
    _, bandwidth, flops = DATA_SHEETS[plan.kind]
    cache_bytes = 2048 * 16384 * (1024 + 16384 / 2) * 36 * 2 * 8 * 128 * 2
    floor = (cache_bytes / bandwidth + 2.79e18 / flops) / 1e12 / plan.chips
    assert plan.fits
    assert floor < sum(plan.seconds.values()) < (1.35 if plan.kind != "h100" else 2) * floor  # TPUs at peak rates

    halved = opd_jax.plan(opd_jax.load_config("reasoning", qwen3_8b | {"sampling.cache_dtype": "int8"}), devices)
    assert halved.seconds["sample"] < 0.66 * plan.seconds["sample"]


@pytest.mark.parametrize(
    ("name", "layers", "rank", "dtype", "slots", "cached", "milliseconds"),
    [  # Measured on an H100. The plan's rates are fitted to the first four.
        ("0.6B", 0, 0, "bfloat16", 64, 640, 3.60),
        ("8B", 0, 0, "bfloat16", 32, 1024, 9.36),
        ("8B", 0, 0, "bfloat16", 32, 4096, 14.28),
        ("8B", 0, 0, "int8", 32, 4096, 11.62),
        ("0.6B", 0, 0, "bfloat16", 64, 2048, 7.09),
        ("8B", 0, 0, "int8", 32, 8192, 15.48),
        ("8B", 0, 32, "bfloat16", 32, 1024, 10.63),
        ("30B-A3B", 12, 0, "bfloat16", 64, 2048, 9.28),
        ("3.5-9B", 8, 0, "bfloat16", 64, 4096, 4.95),
    ],
)
def test_the_plans_tick_is_the_measured_one(name, layers, rank, dtype, slots, cached, milliseconds):
    spec = read_architecture(normalise_config(with_layers(MODELS[name], layers)))
    with assuming("gpu"):
        lora, kernels = Lora(rank, 1, spec.matrices) if rank else None, best_kernels(Job("bfloat16", 256))
        copy = abstract_copy(Model({}, spec, lora, "bfloat16", abstract_mesh(), kernels), abstract_mesh())
        seconds = tick_seconds(copy, SamplerShape(1, 1, slots, 1, 64, 1, 512, dtype, 0), slots * cached, CHIPS["h100"])
    assert 1e3 * seconds == pytest.approx(milliseconds, rel=0.15)


def test_one_h100_has_a_large_pool_for_long_rollouts_and_moves_nothing_for_short_ones(qwen3_8b):
    def plan(settings):
        return opd_jax.plan(opd_jax.load_config("reasoning", qwen3_8b | {"lora.rank": 128} | settings), "h100:1")

    def pool(plan):
        return plan.sampler.shape.pages * plan.sampler.shape.page

    long, kept = plan({}), plan({"offload": False})
    own_base = plan({"teacher.model": qwen3_8b["student.model"], "offload": False})
    assert long.fits and long.offload and "wait in host memory" in str(long)
    assert min(pool(long), pool(own_base)) > 300_000 > pool(kept)
    assert not plan({"sampling.max_new_tokens": 256, "batch.prompts": 16}).offload


def following(advice, settings, devices):
    for change in advice:
        if change.startswith("--devices"):
            devices = change.split()[1]
        else:
            key, value = change.removeprefix("--config.").split("=")
            settings = settings | {key: value}
    return opd_jax.plan(opd_jax.load_config("distill", settings), devices)


@pytest.mark.parametrize("devices", ["v5e:256", "v6e:64", "h100:8", "v5e:4"])
@pytest.mark.slow
def test_following_the_plans_advice_makes_the_run_fit(public_data, devices):
    settings = pair(public_data) | LONG | {"remat": False, "mesh.tensor": 1}
    plan = opd_jax.plan(opd_jax.load_config("distill", settings), devices)
    assert not plan.fits
    advised = following(plan.advice, settings, devices)
    assert advised.fits
    # Weights, gradients and Adam's moments in float32, the teacher, and each layer's input for one sequence.
    least = (8.19e9 * 16 + 32.8e9 * 2) / advised.chips + 36 * 16384 * 4096 * 2 / advised.mesh.tensor
    assert least < advised.bytes_while("updating") < DATA_SHEETS[plan.kind][0] * 2**30


def test_lora_is_advised_where_it_saves_buying_chips(qwen3_8b):
    plan = opd_jax.plan(opd_jax.load_config("distill", qwen3_8b), "h200:1")
    assert not plan.fits
    assert "--config.lora.rank=32" in str(plan)
    with_lora = following(plan.lora_advice, qwen3_8b, "h200:1")
    assert (with_lora.fits, with_lora.chips) == (True, 1)


def test_a_served_teacher_is_advised_where_it_saves_buying_chips(qwen3_8b, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(with_layers(QWEN3_8B, 360)))
    settings = qwen3_8b | {"teacher.model": str(tmp_path), "lora.rank": 8}
    plan = opd_jax.plan(opd_jax.load_config("distill", settings), "h100:1")
    assert "--config.teacher.url=http://HOST:8000 and --config.loss.name=sampled_reverse_kl" in str(plan)
    served = following(plan.served_advice, settings, "h100:1")
    assert (served.fits, served.chips, served.resident["teacher"]) == (True, 1, 0)


@pytest.mark.parametrize(
    ("platform", "name", "kind"),
    [
        ("tpu", "TPU7x", "tpu7x"),
        ("gpu", "NVIDIA B200", "b200"),
        ("tpu", "TPU v5 lite", "v5e"),
        ("gpu", "NVIDIA L4", ""),
    ],
)
def test_a_run_knows_its_chip_or_says_that_it_does_not(monkeypatch, capsys, platform, name, kind):
    device = mock.Mock(platform=platform, device_kind=name, slice_index=0, memory_stats=lambda: {"bytes_limit": 123})
    monkeypatch.setattr(
        chips, "jax", mock.Mock(devices=lambda: [device], local_devices=lambda: [device], local_device_count=lambda: 1)
    )
    chip, _ = chips.this_chip(), chips.this_chip()
    assert (chip.flops, chip.memory) == (CHIPS[kind or "a100"].flops, 123)
    assert capsys.readouterr().err.count(f"{name} is not in") == (not kind)


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/task", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")]
)
def test_a_control_groups_limit_caps_the_hosts_memory(tmp_path, line, file):
    for name, text in {
        "proc/self/cgroup": line,
        f"sys/fs/cgroup/{file}": "4096\n",
        "sys/fs/cgroup/memory.max": "max",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert chips._allowed_host_memory(tmp_path) == 4096


def test_the_plan_counts_the_optimizers_state_and_each_kind_of_teacher(qwen3_8b):
    def resident(settings):
        return opd_jax.plan(opd_jax.load_config("distill", qwen3_8b | settings), "h200:8").resident

    adamw = resident({})
    assert adamw["optimizer"] == pytest.approx(2 * adamw["weights"], rel=0.01)
    assert adamw["teacher"] == pytest.approx(adamw["weights"] / 2, rel=0.01)
    assert resident({"optimizer.name": "adafactor"})["optimizer"] < 0.01 * adamw["weights"]
    assert resident({"teacher.ema": 0.9})["teacher"] == adamw["weights"]
    assert resident({"teacher.url": "http://127.0.0.1:1", "loss.name": "sampled_reverse_kl"})["teacher"] == 0


@pytest.mark.slow
def test_plan_prints_and_writes_the_cost_and_fails_if_it_does_not_fit(teacher, qwen3_8b, capsys, tmp_path):
    flags = [f"--config.student.model={teacher}", f"--config.teacher.model={teacher}", "--config.lora.rank=4"]
    assert main(["plan", "--config", "distill", "--devices", "v5p:32", *flags]) == 0
    text = capsys.readouterr().out
    assert text.startswith("32 v5p chips as data 1 x fsdp 32 x tensor 1")
    assert text.endswith("It fits.\n")
    assert main(["plan", "--config", "distill", "--devices", "v5p-64", *flags]) == 2

    flags = [f"--config.{key}={value}" for key, value in qwen3_8b.items()]
    assert main(["plan", "--config", "reasoning", "--devices", "v5e:4", "--out", str(tmp_path / "p.json"), *flags]) == 2
    written = json.loads((tmp_path / "p.json").read_text())
    assert not written["fits"]
    assert written["peak_bytes"] == sum(written["memory"].values()) > written["device_bytes"] == 16 << 30
    assert set(written["seconds"]) == {"sample", "score", "update"}
