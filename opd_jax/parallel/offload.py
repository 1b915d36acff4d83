"""Arrays that wait in host memory while the devices need the room."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np


class _OnHost(NamedTuple):
    """This host's shards of an array."""

    shape: tuple[int, ...]
    sharding: jax.sharding.Sharding
    shards: dict[Any, np.ndarray]  # by device

    @classmethod
    def of(cls, x: jax.Array) -> Self:
        x.copy_to_host_async()
        return cls(x.shape, x.sharding, {shard.device: np.asarray(shard.data) for shard in x.addressable_shards})

    def on_devices(self) -> jax.Array:
        shards = [jax.device_put(data, device) for device, data in self.shards.items()]
        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, shards)


class Offload:
    def __init__(self) -> None:
        self._kept: dict[tuple[int, str], _OnHost] = {}

    @contextmanager
    def __call__(self, changing: Any, frozen: Sequence[dict[str, Any]]) -> Iterator[None]:
        """Takes the arrays out of these dicts, and puts them back afterwards, so that all who hold the dicts see it.

        `changing` is a pytree with dicts in it. The `frozen` arrays are copied to the host only the first time.
        """
        holders = list(_dicts(changing))
        try:
            for holder in holders:
                holder.update({name: _OnHost.of(x) for name, x in holder.items() if _is_worth_moving(x)})
            for holder in frozen:
                for name in holder:
                    key = id(holder), name
                    holder[name] = self._kept[key] = self._kept.get(key) or _OnHost.of(holder[name])
            yield
        finally:
            for holder in (*holders, *frozen):
                holder.update({name: x.on_devices() for name, x in holder.items() if isinstance(x, _OnHost)})


def _is_worth_moving(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.ndim > 0 and jnp.issubdtype(x.dtype, jnp.number)


def _dicts(tree: Any) -> Iterator[dict]:
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, dict)):
        if isinstance(node, dict):
            yield node
            yield from _dicts(list(node.values()))
