"""One set of tests for every form of each kernel, against references of their own.

A form runs on its own kind of device. On a CPU, it runs in Pallas's interpreter.
"""

import functools
import json
import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from opd_jax.data.batch import Episode, pack
from opd_jax.kernels import attention_splash, attention_triton, checks, grouped_megablox, paged_tpu, table, tpu
from opd_jax.kernels.attention import rows_for
from opd_jax.kernels.delta_rule import delta_rule
from opd_jax.kernels.grouped import PRODUCTS, grouped_product
from opd_jax.kernels.paged import as_stored, attend_chunk, attend_tick, chunk_table
from opd_jax.kernels.table import FORMS, Form, Job, Kernels, best_kernels
from opd_jax.models.experts import sort_by_expert
from opd_jax.parallel.devices import assuming, gpu_capability
from opd_jax.parallel.mesh import make_mesh
from opd_jax.studies.compiler import ENVIRONMENT
from tests.helpers import tiny
from tests.helpers.interpreter import tpu_interpreter  # noqa: F401
from tests.planning.test_pods import gpu_compiler  # noqa: F401

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("tpu_interpreter")]
BLOCK = 128
SLOW = {"splash", "tpu", "megablox"}


def forms(*operations, slow=SLOW):
    """Each that can run here."""
    found = [pytest.param(getattr(Kernels(), operations[0]))]
    for form in (form for operation in operations for form in FORMS[operation]):
        native = form.platform == jax.default_backend() and form.capability <= gpu_capability()
        if native or (jax.default_backend() == "cpu" and form.name != "cudnn"):
            found.append(pytest.param(form.name, marks=[pytest.mark.slow] * (form.name in slow)))
    return found


@pytest.fixture(autouse=True)
def as_in_a_run():
    with jax.default_matmul_precision(None):
        yield


def kernels_with(attention):
    return Kernels(long_attention="cudnn") if attention == "cudnn" else Kernels(attention)


def packed(kernel, groups, length, rows=1):
    """Of (prompt length, completion lengths). The teacher's prompts are longer, which leaves gaps in the row."""
    layout, gap = ("few", 0) if kernel == "cudnn" else (kernels_with(kernel).layout, 9)
    episodes = [
        Episode(np.full(prompt, number), np.zeros(size, int), False, teacher_prompt=np.full(prompt + gap, number))
        for number, (prompt, sizes) in enumerate(groups)
        for size in sizes
    ]
    (batch,) = pack(episodes, rows, length, layout=layout)
    return batch.inputs


def dense_mask(inputs, window):
    _, positions, segments, prefixes, _ = inputs
    keys = segments[:, None]
    related = (segments[..., None] == keys) | (prefixes[..., None] == keys)
    behind = positions[..., None] - positions[:, None]
    return (related & (keys >= 0) & (behind >= 0) & (behind < (window or np.inf))) | np.eye(keys.shape[-1], dtype=bool)


def dense_attention(mask, queries, keys, values):
    keys, values = (jnp.repeat(x, queries.shape[2] // x.shape[2], axis=2) for x in (keys, values))
    logits = jnp.einsum("rqhd,rkhd->rhqk", queries, keys, precision="highest") / queries.shape[-1] ** 0.5
    return jnp.einsum("rhqk,rkhd->rqhd", jax.nn.softmax(logits, where=mask), values, precision="highest")


def kernel_attention(kernel, inputs, window):
    def attend(*arrays):
        rows = rows_for(kernels_with(kernel), jax.tree.map(jnp.asarray, inputs), arrays[0].shape[-1], [window])
        return rows.attend(*arrays, jnp.asarray(inputs.positions), window)

    return attend


def both_passes(attend):
    @jax.jit
    def run(queries, keys, values, cotangent):
        output, backward = jax.vjp(attend, queries, keys, values)
        return output, *backward(cotangent)

    return run


@pytest.mark.parametrize("kernel", forms("attention", "long_attention", slow={"splash", "triton"}))
@pytest.mark.parametrize(
    ("dim", "window", "dtype", "tolerance"),
    [(24, 0, "float32", 1e-5), (256, 200, "float32", 1e-5), (128, 0, "bfloat16", 0.02)],
)
def test_outputs_and_gradients_equal_dense_attention(kernel, dim, window, dtype, tolerance):
    if jax.default_backend() != "cpu" and kernel != "blockwise":  # a device's kernels are only for bfloat16
        dtype, tolerance = "bfloat16", 0.02
    inputs = packed(kernel, [(270, [300, 1, 40]), (1, [70, 5]), (30, [150])], 896, rows=2)
    real, random = (inputs.segments >= 0)[..., None, None], np.random.default_rng(0)
    arrays = [jnp.asarray(random.normal(size=(2, 896, heads, dim)), dtype) for heads in (4, 2, 2, 4)]
    arrays[-1] *= real
    mask = dense_mask(inputs, window)[:, None]
    expected = both_passes(functools.partial(dense_attention, mask))(*map(jnp.float32, arrays))
    for ours, theirs in zip(both_passes(kernel_attention(kernel, inputs, window))(*arrays), expected, strict=True):
        np.testing.assert_allclose(jnp.float32(ours) * real, theirs * real, atol=tolerance * np.abs(theirs).max())


@pytest.fixture
def large_blocks(monkeypatch):
    monkeypatch.setattr(tpu, "takes_large_blocks", lambda: True)


@pytest.mark.slow
@pytest.mark.usefixtures("cpu_tiles", "large_blocks")
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="in float32, by the interpreter")
@pytest.mark.parametrize(("window", "block", "copies"), [(0, 512, 5), (300, 256, 0)])
def test_splashs_large_blocks_pad_the_row_and_equal_dense_attention(window, block, copies):
    length = 17 * BLOCK
    assert (attention_splash.block_for(length, window), attention_splash.gradient_copies(length, window)) == (
        block,
        copies,
    )
    inputs = packed("splash", [(70, [1100, 1]), (30, [830])], length)
    real, random = (inputs.segments >= 0)[..., None, None], np.random.default_rng(0)
    arrays = [jnp.float32(random.normal(size=(1, length, heads, 16))) for heads in (2, 1, 1, 2)]
    arrays[-1] *= real
    expected = both_passes(functools.partial(dense_attention, dense_mask(inputs, window)[:, None]))(*arrays)
    for ours, theirs in zip(both_passes(kernel_attention("splash", inputs, window))(*arrays), expected, strict=True):
        np.testing.assert_allclose(ours * real, theirs * real, atol=1e-5 * np.abs(theirs).max())


def visited_blocks(kernel, inputs, window):
    """By each of the three kernels. Head h has NaN in block h, and a product spreads it even where the weight is 0."""
    length = inputs.tokens.shape[1]
    blocks = length // BLOCK
    clean = np.ones((1, length, blocks, 16), "bfloat16")
    marked = np.where((np.arange(length)[:, None] // BLOCK == np.arange(blocks))[..., None], np.nan, clean).astype(
        clean.dtype
    )
    run = both_passes(kernel_attention(kernel, inputs, window))
    output, to_queries, _, _ = run(clean, clean, marked, clean)
    *_, to_values = run(clean, clean, clean, marked)
    found = [np.isnan(x).reshape(blocks, BLOCK, blocks, -1).any((1, 3)) for x in (output, to_queries, to_values)]
    return found[0], found[1], found[2].T


@pytest.mark.slow
@pytest.mark.usefixtures("cpu_tiles")
@pytest.mark.parametrize("kernel", forms("attention")[1:])
@pytest.mark.parametrize("window", [0, 140])
def test_the_kernels_visit_only_the_blocks_that_the_sequences_need(kernel, window):
    groups = [(150, [250, 70]), (20, [260]), (5, [90, 30])]
    inputs = packed(kernel, groups, 9 * BLOCK)
    needed = dense_mask(inputs, window).reshape(9, BLOCK, 9, BLOCK).any((1, 3))
    sides = [-(-(prompt - 1 + size) // BLOCK) for prompt, sizes in groups for size in sizes]
    each_alone = sum(side * (side + 1) // 2 for side in sides)
    for visited in visited_blocks(kernel, inputs, window):
        np.testing.assert_array_equal(visited, needed)
        assert visited.sum() <= 1.5 * each_alone < 9 * 10 / 2


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
@pytest.mark.parametrize(("kind", "calls"), [("triton", 3 + 3), ("cudnn", 2 + 2), ("splash", 3 + 2)])
def test_long_rows_compile_with_one_forward_pass_and_no_loop_that_waits_for_the_host(kind, calls):
    command = [sys.executable, tiny.HELPERS / "attention_programs.py", kind]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    built = json.loads(result.stdout)
    assert built.pop("kernels") == calls  # for a sliding and a full layer: one forward, and the rest backward
    assert not built.get("open_loops")


PAGE = 16


def paged_case(dtype, kv_heads=2, heads=8):
    random = np.random.default_rng(0)
    tables = random.permutation(128).reshape(8, 16).astype(np.int32)
    keys, values = np.round(20 * random.normal(size=(2, kv_heads, 128, PAGE, 128))).astype(dtype)
    return (random.normal(size=(64, heads, 128)) / 100).astype("bfloat16").astype(np.float32), keys, values, tables


def attention_at(position, query, keys, values, table, window):
    """In float64."""
    seen = slice(max(0, position + 1 - window) if window else 0, position + 1)
    keys, values = (x[:, table].reshape(len(x), -1, 128)[:, seen].astype(float) for x in (keys, values))
    keys, values = (x.repeat(len(query) // len(x), axis=0) for x in (keys, values))
    weights = np.exp(np.einsum("hd,hkd->hk", query, keys))
    return np.einsum("hk,hkd->hd", weights / weights.sum(1, keepdims=True), values)


@pytest.mark.parametrize(("dtype", "window"), [("bfloat16", 0), ("int8", 0), ("bfloat16", 40)])
@pytest.mark.parametrize("form", forms("paged"))
def test_a_tick_is_attention_over_the_live_tokens(form, dtype, window, heads=(2, 8)):
    queries, keys, values, tables = paged_case(dtype, *heads)
    pools = as_stored(form, jnp.asarray(keys), jnp.asarray(values))
    positions = np.array([0, -1, 15, 16, 39, 40, 249, 99], np.int32)
    tick = jax.jit(functools.partial(attend_tick), static_argnums=(0, 5))
    found = np.asarray(tick(form, queries[:8, None], pools, tables, positions[:, None], window))[:, 0]
    assert not found[1].any()
    tolerance = {"plain": 1e-3, "triton": 0.15, "tpu": 0.3}[form]  # of values up to 80; kernels round to bfloat16
    for slot in np.flatnonzero(positions >= 0):
        expected = attention_at(positions[slot], queries[slot], keys, values, tables[slot], window)
        np.testing.assert_allclose(found[slot], expected, atol=tolerance)


@pytest.mark.parametrize(("dtype", "window"), [("bfloat16", 0), ("int8", 40)])
@pytest.mark.parametrize("form", forms("paged"))
def test_a_chunk_is_attention_over_the_tokens_up_to_each(form, dtype, window, heads=(2, 8)):
    queries, keys, values, tables = paged_case(dtype, *heads)
    pools = as_stored(form, jnp.asarray(keys), jnp.asarray(values))
    chunk = jax.jit(functools.partial(attend_chunk), static_argnums=(0, 5))
    for first, count in ((0, 64), (101, 50), (250, 6), (0, 0)):  # the third ends with the table; the last is blank
        positions = np.where(np.arange(64) < count, first + np.arange(64), -1).astype(np.int32)
        found = chunk(form, queries[None].astype("bfloat16"), pools, tables[:1], positions[None], window)
        found = np.asarray(found[0], float)
        assert np.isfinite(found).all()
        for index in range(count):
            expected = attention_at(first + index, queries[index], keys, values, tables[0], window)
            np.testing.assert_allclose(found[index], expected, atol=0.4)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="the TPU's kernel")
@pytest.mark.parametrize(("dtype", "window", "heads"), [("int8", 0, (3, 9)), ("bfloat16", 70, (4, 4))])
def test_a_tpu_takes_odd_heads_several_blocks_and_tables_too_large_for_one_call(monkeypatch, dtype, window, heads):
    monkeypatch.setattr(paged_tpu, "_TABLE_ENTRIES", 5 * 128)
    monkeypatch.setattr(paged_tpu, "_MOST_PAGES", 3)
    test_a_tick_is_attention_over_the_live_tokens("tpu", dtype, window, heads)
    test_a_chunk_is_attention_over_the_tokens_up_to_each("tpu", dtype, window, heads)


def tpu_calls(slots, table, window=0, kv_heads=8):
    """The arguments that the TPU's kernel would get in a tick."""
    pool = jax.eval_shape(paged_tpu.interleaved, *[jax.ShapeDtypeStruct((kv_heads, 999, 128, 128), "bfloat16")] * 2)
    shapes = (slots, 32, 128), (slots, table), (slots,)
    queries, tables, lengths = map(jax.ShapeDtypeStruct, shapes, ("float32", "int32", "int32"))
    with (
        assuming("tpu", device_kind="TPU v6 lite"),
        mock.patch.object(paged_tpu, "ragged_paged_attention", side_effect=lambda x, *_, **__: x) as kernel,
    ):
        jax.eval_shape(functools.partial(paged_tpu.attend, window=window), queries, pool, tables, lengths)
    return kernel.call_args_list


def test_a_tpu_reads_megabytes_at_a_time_only_within_the_window_and_with_tables_that_fit_scalar_memory():
    for kv_heads, mebibytes in ((8, 4), (1, 1)):
        (call,) = tpu_calls(256, 136, kv_heads=kv_heads)
        assert call.kwargs["num_kv_pages_per_block"] * 128 * kv_heads * 2 * 128 * 2 == mebibytes << 20
    (call,) = tpu_calls(256, 1024, window=4096)
    assert call.args[3].shape == (256, 4096 // 128 + 1)
    assert [call.args[3].shape for call in tpu_calls(256, 1024)] == [(128, 1024)] * 2


@pytest.mark.parametrize(
    ("chip", "users", "scoped", "overlapped", "blocks"),
    [
        ("TPU v6 lite", "", "98304", True, (1024, 2048, 1280)),
        ("TPU v5", "", "61440", True, (1024, 2048, 1280)),
        ("TPU7x", "", "61440", False, (1024, 2048, 1280)),
        ("TPU v4", "", None, False, (512, 512, 640)),
        ("TPU v99", "", None, False, (512, 512, 640)),
        ("TPU v6 lite", "--xla_tpu_scoped_vmem_limit_kib=16384", None, True, (512, 512, 640)),
        ("TPU v6 lite", "--a --xla_tpu_overlap_compute_collective_tc=false", "98304", False, (1024, 2048, 1280)),
    ],
)
def test_each_tpu_has_its_flags_unless_the_user_does_and_blocks_that_fit(
    monkeypatch, chip, users, scoped, overlapped, blocks
):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", users)
    with assuming("tpu", device_kind=chip):
        options = Kernels().compiler_options
        splash = [attention_splash.block_for(length, 0) for length in (4608, 17408)]
        assert (*splash, grouped_megablox._block(2560, 2048)) == blocks
    assert options.get("xla_tpu_scoped_vmem_limit_kib") == scoped
    assert ("xla_tpu_overlap_compute_collective_tc" in options) == overlapped


def test_a_flag_that_the_compiler_refuses_is_left_out(capsys):
    assert tpu._is_accepted.__wrapped__("xla_embed_ir_in_executable", "True")
    assert not tpu._is_accepted.__wrapped__("xla_tpu_no_such_flag", "true")
    assert "refused xla_tpu_no_such_flag=true" in capsys.readouterr().err


def test_a_gpus_prefill_takes_a_few_sizes_of_table():
    with assuming("gpu"):
        sizes = {tokens: chunk_table("triton", tokens, 272, 64) for tokens in range(1, 272 * 64 + 1)}
    assert all(tokens <= 64 * pages for tokens, pages in sizes.items())
    assert set(sizes.values()) == {32, 128, 272}


@pytest.mark.parametrize("kind", forms("grouped"))
@pytest.mark.parametrize(
    ("outputs", "dtype"),  # 800 is more than one block, and not whole ones
    [(48, "float32"), (4, "bfloat16"), pytest.param(800, "bfloat16", marks=pytest.mark.slow)],
)
def test_the_kernels_give_each_tokens_product_and_its_gradients(kind, outputs, dtype):
    dtype = "bfloat16" if kind == "megablox" else dtype  # it has no float32
    random = np.random.default_rng(0)
    x, weights, direction = (
        random.normal(size=size).astype("float32") for size in ((40, 96), (5, outputs, 96), (40, 2, outputs))
    )

    def by_kernel(x, weights, chosen):
        places, sources, counts = sort_by_expert(chosen, 5, 16)
        tokens = x.at[sources].get(mode="fill", fill_value=0)
        return grouped_product(PRODUCTS[kind], 16, counts, tokens, weights, dtype, "float32")[places]

    def plainly(x, weights, chosen):
        return jnp.einsum("ti,taoi->tao", x, weights.at[chosen].get(mode="fill", fill_value=0), precision="highest")

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(function, chosen, x, weights, direction):
        result, backward = jax.vjp(lambda *arrays: function(*arrays, chosen), x, weights)
        return result, *backward(direction)

    operands = [array.astype(jnp.dtype(dtype)).astype("float32") for array in (x, weights, direction)]
    # Some experts get no token, and 5 is the choice of none.
    for chosen in (random.choice([0, 1, 1, 1, 4, 5], (40, 2)), np.full((40, 2), 3), np.full((40, 2), 5)):
        ours, theirs = both_passes(by_kernel, chosen, x, weights, direction), both_passes(plainly, chosen, *operands)
        for found, expected in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("length", "dtype", "tolerance"), [(192, "float32", 1e-5), (1, "float32", 1e-5), (192, "bfloat16", 0.03)]
)
def test_the_delta_rule_is_its_recurrence(length, dtype, tolerance):
    random = np.random.default_rng(0)
    queries, keys, values = (random.normal(size=(2, length, 3, dim)).astype(np.float32) for dim in (16, 16, 24))
    keys = keys + 2 * keys[:, :1]  # alike, as real ones are, which makes the triangular system harder
    queries, keys = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (queries, keys))
    log_decays, rates = (-random.exponential([0.01, 0.1, 5], (2, length, 3)), random.random((2, length, 3)))
    starts = np.isin(np.arange(2 * length), [64, 70, 71, length]).reshape(2, length)
    inputs = jax.tree.map(jnp.float32, (queries, keys, values, log_decays, rates)), random.normal(size=(2, 3, 16, 24))

    def token_by_token(arrays, matrix):
        def step(matrix, token):
            q, k, v, log_decay, rate, start = token
            matrix *= jnp.where(start[:, None], 0, jnp.exp(log_decay))[..., None, None]
            matrix += k[..., None] * (rate[..., None] * (v - (k[..., None] * matrix).sum(-2)))[..., None, :]
            return matrix, (q[..., None] * matrix).sum(-2)

        matrix, outputs = jax.lax.scan(step, matrix, [x.swapaxes(0, 1) for x in (*arrays, starts)])
        return outputs.swapaxes(0, 1), matrix

    def results_and_gradients(rule):
        results, backward = jax.vjp(rule, *inputs)
        return results, backward(jax.tree.map(lambda x: jnp.cos(jnp.arange(x.size)).reshape(x.shape), results))

    inputs = jax.tree.map(jnp.float32, inputs)
    rules = (lambda arrays, matrix: delta_rule(*arrays, starts, matrix, dtype)), token_by_token
    found, expected = (jax.tree.leaves(jax.jit(results_and_gradients, static_argnums=0)(rule)) for rule in rules)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize(
    ("device", "job", "expected"),
    [
        (("gpu", 9), Job("bfloat16", 128), ("triton", "cudnn", "triton", "triton")),
        (("gpu", 9), Job("bfloat16", 256, deterministic=True), ("triton", "", "triton", "triton")),
        (("gpu", 9), Job("bfloat16", 512), ("blockwise", "", "triton", "triton")),
        (("gpu", 9), Job("bfloat16", 128, "blockwise"), ("blockwise", "", "plain", "triton")),
        (("gpu", 9), Job("float32", 128), ("blockwise", "", "plain", "triton")),
        (("gpu", 8), Job("bfloat16", 128), ("triton", "", "triton", "triton")),
        (("gpu", 7), Job("bfloat16", 128), ("blockwise", "", "plain", "plain")),
        (("tpu",), Job("bfloat16", 128), ("splash", "", "tpu", "megablox")),
        (("tpu",), Job("float32", 128), ("blockwise", "", "plain", "plain")),
        (("cpu",), Job("bfloat16", 128), ("blockwise", "", "plain", "plain")),
    ],
)
def test_each_device_takes_its_own_forms(device, job, expected):
    with assuming(*device):
        kernels = best_kernels(job)
        assert kernels[:4] == expected
        assert ("xla_gpu_deterministic_ops" in kernels.compiler_options) == job.deterministic


SIZES = checks.Sizes(heads=4, kv_heads=2, head_dim=64, window=4096, expert=(32, 64))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "form"), [(operation, each.values[0]) for operation in FORMS for each in forms(operation)[1:]]
)
def test_each_form_passes_a_runs_check_with_room_to_spare(operation, form):
    distance = checks.distance(operation, Kernels(**{operation: form}), SIZES, "bfloat16", make_mesh())
    assert distance < checks.TOLERANCE / 2


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_compiler")
@pytest.mark.parametrize(("kind", "built"), [("h100", ["cudnn", "triton"]), ("tpu", ["megablox", "splash", "tpu"])])
def test_a_runs_checks_compile_at_real_sizes_on_a_mesh(kind, built):
    command = [sys.executable, tiny.HELPERS / "attention_programs.py", "checks", kind]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == built


def test_cudnn_is_told_where_each_sequence_and_each_key_lies(monkeypatch):
    """Its stand-in reads the arrays as cuDNN does: flat, by the offsets and sizes that JAX works out."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    def stand_in(queries, keys, values, q_seqlen, kv_seqlen, q_offsets, kv_offsets, sliding_window_length, **_):
        sizes, _, *starts = cudnn._fix_seqlen_offsets(q_seqlen, kv_seqlen, q_offsets, kv_offsets, queries, keys)
        columns = jnp.arange(queries.shape[1])[:, None]

        def members(x, starts):
            first = starts[0, :-1] // (x.shape[2] * x.shape[3])
            return (first <= columns) & (columns < first + sizes[0])

        together = (members(queries, starts[0])[:, None] & members(keys, starts[1])).any(-1)
        behind = columns - columns.T
        mask = together & (behind >= 0) & (behind < (sliding_window_length or np.inf))
        return dense_attention(mask, queries, keys, values)

    monkeypatch.setattr(cudnn, "dot_product_attention", stand_in)
    assert checks.distance("long_attention", kernels_with("cudnn"), SIZES, "float32", make_mesh()) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["off by one", "not finite", "refused"])
def test_a_run_takes_the_next_form_if_a_kernel_fails_and_says_so(monkeypatch, capsys, fault):
    def faulty(queries, keys, values, routes, window):
        if fault == "refused":
            raise RuntimeError("out of shared memory")
        return right(
            queries, keys, jnp.roll(values, 1, 0) if fault == "off by one" else values * jnp.nan, routes, window
        )

    right, here = attention_triton.attend, jax.default_backend()
    monkeypatch.setattr(attention_triton, "attend", faulty)
    for operation in FORMS:
        monkeypatch.setitem(table.FORMS, operation, (Form("triton", here),) * (operation in ("attention", "grouped")))
    kernels = checks.checked_kernels.__wrapped__(Job("bfloat16", 64), (SIZES._replace(window=0),), make_mesh())
    assert kernels == Kernels(grouped="triton")
    said = " ".join(capsys.readouterr().err.split())
    assert "The triton kernel for attention failed its check, so this run takes the blockwise form" in said
    assert ("out of shared memory" if fault == "refused" else "away from the plain form") in said


@pytest.mark.slow
def test_without_pallas_triton_a_cpu_runs_and_a_gpu_is_told_what_to_install(student, teacher):
    code = f"""
import sys
sys.modules["jax.experimental.pallas.triton"] = None
import opd_jax
from opd_jax.kernels import checks, table
from opd_jax.parallel import devices, mesh
opd_jax.sample({str(teacher)!r}, ["?"], max_new_tokens=2)
models = {{"student.model": {str(student)!r}, "teacher.model": {str(teacher)!r}, "sampling.max_new_tokens": 8}}
assert all(opd_jax.plan(opd_jax.load_config("distill", models), chips).fits for chips in ("v6e:1", "h100:1"))
with devices.assuming("gpu", 8):
    kernels = checks.checked_kernels(table.Job("bfloat16", 64), (checks.Sizes(4, 2, 64),), mesh.make_mesh())
assert kernels == table.Kernels()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert 'has no Triton backend for Pallas. To get it: pip install "jax[cuda12]<0.12.2"' in " ".join(
        result.stderr.split()
    )
