"""Which pages of one copy's cache are in use. The pages themselves are on the devices."""

from collections.abc import Iterable, Sequence


class PagePool:
    """A page has one holder, or several if it is full of a prompt that they share."""

    def __init__(self, size: int):
        self.holders = [0] * size
        self._free = list(reversed(range(size)))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, pages: Sequence[int]) -> list[int]:
        for page in pages:
            self.holders[page] += 1
        return list(pages)

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                self._free.append(page)
