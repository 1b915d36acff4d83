"""Each host's part of a batch, and moving its rows to the devices and back."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from opd_jax.errors import UserError
from opd_jax.parallel.hosts import Value, gather
from opd_jax.parallel.mesh import ROW_AXES, row_shards


class Part(NamedTuple):
    """This host's part of a batch. Hosts that the `tensor` axis joins have the same one."""

    number: int
    parts: int
    shards: int  # row shards in each part
    speakers: tuple[int, ...]  # a host for each part

    def gather(self, value: Value) -> list[Value]:
        """Each part's `value`."""
        values = gather(value)
        return [values[host] for host in self.speakers]


@functools.cache
def my_part(mesh: Mesh) -> Part:
    hosts_by_shard = [
        frozenset(device.process_index for device in row) for row in mesh.devices.reshape(row_shards(mesh), -1)
    ]
    parts = list(dict.fromkeys(hosts_by_shard))
    if sum(map(len, parts)) != jax.process_count() or len(set(map(hosts_by_shard.count, parts))) > 1:
        raise UserError(
            "This mesh cuts across the hosts unevenly. Let mesh.tensor divide a host's devices, or be a multiple."
        )
    number = next(index for index, hosts in enumerate(parts) if jax.process_index() in hosts)
    return Part(number, len(parts), len(hosts_by_shard) // len(parts), tuple(map(min, parts)))


def shard_rows(tree: Value, mesh: Mesh) -> Value:
    """Puts this host's rows on its devices, as part of global arrays."""
    rows = NamedSharding(mesh, PartitionSpec(ROW_AXES))
    parts = my_part(mesh).parts
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(rows, x, (len(x) * parts, *x.shape[1:])), tree)


def shard_agreed_rows(tree: Value, mesh: Mesh) -> Value:
    """As `shard_rows`, if hosts with the same rows may differ in the last digit. The first one's are kept."""
    parts, tensor = my_part(mesh).parts, mesh.shape["tensor"]
    if parts == jax.process_count():
        return shard_rows(tree, mesh)
    rows, versions = (NamedSharding(mesh, PartitionSpec(*lead, ROW_AXES)) for lead in ((), ("tensor",)))

    def place(x: np.ndarray) -> jax.Array:
        # The tensor axis spans hosts, so each host has one row shard.
        return jax.make_array_from_callback((tensor, len(x) * parts, *x.shape[1:]), versions, lambda _: x[None])

    return jax.jit(_first_version, out_shardings=rows)(jax.tree.map(place, tree))


def _first_version(tree: Value) -> Value:
    return jax.tree.map(lambda x: x[0], tree)


def local_rows(tree: Value) -> Value:
    """The inverse of `shard_rows`."""

    def fetch(x: jax.Array) -> np.ndarray:
        shards = {shard.index[0].start or 0: shard.data for shard in x.addressable_shards}
        return np.concatenate([np.asarray(shards[start]) for start in sorted(shards)])

    return jax.tree.map(fetch, tree)
