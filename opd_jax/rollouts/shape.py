"""The sizes that the sampler's programs are compiled for."""

from typing import NamedTuple


class SamplerShape(NamedTuple):
    copies: int  # of the model
    tensor: int  # devices in each copy
    slots: int  # the most rollouts that a copy decodes at once
    pages: int  # in each copy's pool
    page: int  # tokens
    table: int  # the most pages of one rollout
    chunk: int  # tokens prefilled at once
    dtype: str  # of keys and values
    headroom: int  # pages that admission leaves free, or a rollout would be evicted as soon as it was admitted
    tail: int = 0  # rows of a second, narrower decoding program, for when few rollouts are left; 0 for none

    @property
    def ticks(self) -> int:
        """The most between two visits to the host. So a rollout reserves one page ahead at most."""
        return self.page
