"""A timeout is its rollout's own trouble, until there are so many that the rollouts mean nothing."""

import threading
from collections.abc import Collection

from opd_jax.console import say
from opd_jax.errors import SharedTemporaryError
from opd_jax.parallel import hosts
from opd_jax.rollouts.agents.environment import Instance

MAX_SHARE = 0.8  # that may time out
MIN_COUNT = 8  # from which a share is judged; smaller batches are added up
MAX_STUCK_THREADS = 256  # on a host


class Timeouts:
    """All hosts call these together."""

    def __init__(self, environment: str):
        self.environment = environment
        self._recent: dict[str, list[bool]] = {}
        self._threads: list[threading.Thread] = []

    def count(self, what: str, own: list[bool]) -> None:
        """`own` says of each of this host's `what` whether it timed out."""
        batch = [late for host in hosts.gather(own) for late in host]
        recent = self._recent.pop(what, []) + batch
        if len(recent) < MIN_COUNT:
            self._recent[what] = recent
        elif sum(recent) >= MAX_SHARE * len(recent):
            raise SharedTemporaryError(
                f"{sum(recent)} of the last {len(recent)} {what} of {self.environment} timed out. "
                "Fix what hangs, or raise environment.timeout (--tool-timeout)."
            )
        if any(batch):
            say(f"{sum(batch)} of {len(batch)} {what} timed out.")

    def check_threads(self, closed: Collection[Instance]) -> None:
        """Python cannot end a thread that blocks for good, so each such rollout leaves one behind."""
        self._threads += [instance.worker.thread for instance in closed if instance.is_busy]
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        stuck = max(hosts.gather(len(self._threads)))
        if stuck > MAX_STUCK_THREADS:
            raise SharedTemporaryError(
                f"{stuck} calls of {self.environment} timed out and are still running, each on a thread. "
                "Give whatever they wait for a timeout of its own."
            )
