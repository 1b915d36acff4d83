"""Before a run uses a kernel, it compares it with the plain form, on its devices and as the step calls it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from opd_jax.console import say
from opd_jax.data.batch import Episode, pack
from opd_jax.kernels.attention import rows_for
from opd_jax.kernels.grouped import PRODUCTS, grouped_product
from opd_jax.kernels.paged import as_stored, attend_chunk, attend_tick, stored_dim
from opd_jax.kernels.saving import KEEP_COSTLY
from opd_jax.kernels.table import FORMS, Job, Kernels, candidates
from opd_jax.parallel import hosts
from opd_jax.parallel.devices import tiles
from opd_jax.parallel.mesh import constrain, on_mesh, per_device, row_shards
from opd_jax.parallel.storage import activation_dtype

TOLERANCE = 0.03  # of the largest value. In bfloat16, two right forms differ by under 0.01


class Sizes(NamedTuple):
    """Those of a model that its kernels are compiled for."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    expert: tuple[int, int] | None = None  # the outputs and inputs of an expert's matrix


@functools.cache
def checked_kernels(job: Job, models: tuple[Sizes, ...], mesh: Mesh) -> Kernels:
    """The best form of each operation that passes on every host. All hosts call it together."""
    kernels = Kernels(deterministic=job.deterministic)
    for operation in FORMS:
        *forms, plain = candidates(operation, job)
        users = [sizes for sizes in dict.fromkeys(models) if sizes.expert or operation != "grouped"]
        if not users:
            continue
        for form, otherwise in zip(forms, [*forms, plain][1:], strict=True):
            tried = kernels._replace(**{operation: form})  # type: ignore[arg-type]
            faults = hosts.gather([fault_of(operation, tried, sizes, job.dtype, mesh) for sizes in users])
            if not (fault := next((each for own in faults for each in own if each), "")):
                kernels = tried
                break
            say(
                f"The {form} kernel for {operation.replace('_', ' ')} failed its check, so this run takes the "
                f"{otherwise or kernels.attention} form, which is slower. {fault}"
            )
    return kernels


def fault_of(operation: str, kernels: Kernels, sizes: Sizes, dtype: str, mesh: Mesh) -> str:
    """What is wrong with that operation's kernel, or "" if nothing is."""
    try:
        found = distance(operation, kernels, sizes, dtype, mesh)
    except Exception as error:  # JAX, Pallas, XLA and cuDNN each raise their own
        return f"{type(error).__name__}: {error!s:.400}"
    return "" if found < TOLERANCE else f"It is {found:.2g} of the largest value away from the plain form."


def distance(operation: str, kernels: Kernels, sizes: Sizes, dtype: str, mesh: Mesh) -> float:
    """The largest difference from the plain form, among the results and gradients, as a share of the largest value."""
    return float(np.max(comparison(operation, kernels, sizes, dtype, mesh)()))


def comparison(operation: str, kernels: Kernels, sizes: Sizes, dtype: str, mesh: Mesh) -> functools.partial:
    """A jitted program with its arguments."""
    trial = {"paged": _paged, "grouped": _grouped}.get(operation, _attention)
    run, inputs = trial(operation, kernels, sizes, dtype, mesh)

    def compare(key: Array, inputs: Any) -> Array:
        with on_mesh(mesh):
            found, expected = (jax.tree.leaves(run(each, key, inputs)) for each in (kernels, Kernels()))
        return jnp.stack([_difference(*pair) for pair in zip(found, expected, strict=True)])

    everywhere = NamedSharding(mesh, PartitionSpec())
    program = jax.jit(compare, out_shardings=everywhere, compiler_options=kernels.compiler_options)
    return functools.partial(program, np.zeros(2, np.uint32), inputs)


def _difference(found: Array, expected: Array) -> Array:
    gaps = jnp.abs(found.astype(jnp.float32) - expected)
    return jnp.where(jnp.isnan(gaps), jnp.inf, gaps).max() / jnp.abs(expected).max()  # XLA's max may pass over NaN


Trial = tuple[Callable[[Kernels, Array, Any], Any], Any]  # a function of the kernels, a key and some inputs; and those


def _normal(key: Array, dtype: str, *shapes: tuple[int, ...]) -> list[Array]:
    keys = jax.random.split(key, len(shapes))
    return [jax.random.normal(own, shape).astype(dtype) for own, shape in zip(keys, shapes, strict=True)]


def _both_passes(layer: Callable[..., Array], stacks: list[Array]) -> tuple:
    """Of a scan over layers, as the decoder's."""
    layer = jax.checkpoint(layer, prevent_cse=False, policy=KEEP_COSTLY)
    outputs, backward = jax.vjp(lambda *stacks: jax.lax.scan(lambda _, x: (None, layer(*x)), None, stacks)[1], *stacks)
    return outputs, backward(outputs)


def _attention(operation: str, kernels: Kernels, sizes: Sizes, dtype: str, mesh: Mesh) -> Trial:
    """Uneven sequences and padding, and shared prompts if the form takes them."""
    groups = [(70, 300), (70, 1), (1, 150), (1, 1), (30, 200)]
    episodes = [Episode(np.full(prompt, prompt), np.zeros(size, int), False) for prompt, size in groups]
    layout = "few" if operation == "long_attention" else kernels.layout
    (batch,) = pack(episodes, 1, 1024, layout=layout)
    windows = sorted({0, min(sizes.window, 100)})

    def run(kernels: Kernels, key: Array, inputs: Any) -> list:
        rows, real = rows_for(kernels, inputs, sizes.head_dim, windows), (inputs.segments >= 0)[..., None, None]
        shapes = [(2, *inputs.tokens.shape, count, sizes.head_dim) for count in (sizes.heads, *[sizes.kv_heads] * 2)]
        stacks = [constrain(x, None, "rows", None, "heads") for x in _normal(key, activation_dtype(dtype), *shapes)]

        def layer(window: int, *arrays: Array) -> Array:
            queries, keys, values = arrays
            return jnp.where(real, rows.attend(queries, keys, values, inputs.positions, window), 0)

        return [_both_passes(functools.partial(layer, window), stacks) for window in windows]

    return run, jax.tree.map(lambda x: x.repeat(row_shards(mesh), axis=0), batch.inputs)


def _paged(operation: str, kernels: Kernels, sizes: Sizes, dtype: str, mesh: Mesh) -> Trial:
    """A tick with idle slots and a chunk that starts within a page, on bfloat16 and int8 pages."""
    page, dim, table = tiles().page, stored_dim(sizes.head_dim, kernels.paged), 8
    lengths = np.array([1, 0, page, page + 1, 0, table * page, 3 * page - 5, 77], np.int32)
    tables = np.random.default_rng(0).permutation(8 * table).reshape(8, table).astype(np.int32)
    chunk = np.where(np.arange(2 * page) < page + 9, page + 3 + np.arange(2 * page), -1).astype(np.int32)
    pool = (sizes.kv_heads, tables.size, page, dim)

    def run(kernels: Kernels, key: Array, inputs: tuple) -> list:
        tables, lengths, chunk = inputs
        queries, *pages = _normal(key, dtype, (len(chunk), sizes.heads, dim), pool, pool)
        queries, found = (queries / 256).astype(activation_dtype(dtype)), []
        for stored in (dtype, "int8"):
            pools = as_stored(kernels.paged, *(jnp.round(20 * x).astype(stored) for x in pages))
            for window in {0, min(sizes.window, page + 20)}:
                form, ticking = kernels.paged, queries[: len(lengths), None]
                found.append(attend_tick(form, ticking, pools, tables, lengths[:, None] - 1, window))
                prefilled = attend_chunk(form, queries[None], pools, tables[:1], chunk[None], window)
                found.append(jnp.where(chunk[:, None, None] >= 0, prefilled, 0))
        return found

    return _on_each_device(run), (tables, lengths, chunk)


def _grouped(operation: str, kernels: Kernels, sizes: Sizes, dtype: str, mesh: Mesh) -> Trial:
    """With the smallest and largest tiles, an expert that has no token, and rows that have no expert."""
    assert sizes.expert
    (outputs, width), tried = sizes.expert, PRODUCTS[kernels.grouped]

    def run(kernels: Kernels, key: Array, counts: Array) -> list:
        def both_passes(tile: int) -> tuple:
            (tokens,) = _normal(key, activation_dtype(dtype), (2, 5 * tile, width))
            (weights,) = _normal(key, "float32", (2, len(counts), outputs, width))
            multiply = functools.partial(grouped_product, PRODUCTS[kernels.grouped], tile, tile * counts)
            owned = (
                jnp.arange(5 * tile)[:, None] < tile * counts.sum()
            )  # a TPU's plain form may leave the rest unwritten

            def layer(x: Array, weights: Array) -> Array:
                return jnp.where(owned, multiply(jnp.where(owned, x, 0), weights, dtype, x.dtype.name), 0)

            return _both_passes(layer, [tokens, weights])

        return [both_passes(tile) for tile in (tried.least_tile, tried.most_tile)]

    return _on_each_device(run), np.array([1, 0, 3], np.int32)


def _on_each_device(run: Callable[[Kernels, Array, Any], Any]) -> Callable[[Kernels, Array, Any], Any]:
    whole = PartitionSpec()
    return lambda kernels, *arrays: per_device(functools.partial(run, kernels), whole, whole)(*arrays)
