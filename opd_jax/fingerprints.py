"""Short names for contents, by which a changed input is noticed."""

import zlib
from collections.abc import Iterable
from typing import Any


def checksum(texts: Iterable[Any]) -> str:
    """Tells whether data has changed."""
    total = 0
    for text in texts:
        total = zlib.crc32(repr(text).encode(), total)
    return f"{total:08x}"
