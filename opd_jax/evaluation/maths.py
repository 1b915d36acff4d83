"""Grade maths answers with math-verify, in worker processes that a bad answer may take down.

The workers are plain subprocesses that run this module and speak JSON lines. `multiprocessing` would
either fork, which is unsafe under JAX, or import the caller's main script again.
"""

import contextlib
import functools
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from opd_jax.evaluation.answers import final_answer

MAX_WORKERS = 8
CPU_SECONDS_PER_ANSWER = 5  # CPU time, so that a busy machine gives the same verdicts
BYTES_PER_WORKER = 2 * 2**30

_this_thread = threading.local()


def grade_maths(responses: Sequence[str], answers: Sequence[str]) -> list[bool]:
    """Whether each response's final answer has the value of its gold answer.

    A gold answer is bare LaTeX, a number, yes/no/true/false, or a GSM8K solution ending in `#### N`.
    A response that takes too much time or memory to grade is wrong. Any thread may call this.
    """
    pairs = [(final_answer(text), str(answer)) for text, answer in zip(responses, answers, strict=True)]
    return list(_threads(os.getpid()).map(_grade_in_worker, pairs))


@functools.cache
def _threads(process_id: int) -> ThreadPoolExecutor:
    """One thread to drive each worker. Keyed by process, as a forked caller inherits no threads."""
    return ThreadPoolExecutor(min(MAX_WORKERS, os.cpu_count() or 1), thread_name_prefix="grade_maths")


def _grade_in_worker(pair: tuple[str, str]) -> bool:
    if not hasattr(_this_thread, "worker") or not _this_thread.worker.is_alive():
        _this_thread.worker = _Worker()
    return _this_thread.worker.grade(*pair)


class _Worker:
    """The caller's end of one grading process."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the caller
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        weakref.finalize(self, _stop, self._process)
        # Without the greeting, a broken installation would look like a model that is always wrong.
        if "ready\n" not in self._replies:
            raise RuntimeError("The maths grader did not start; its error is on standard error.")

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def grade(self, response: str, gold: str) -> bool:
        print(json.dumps([response, gold]), file=self._requests, flush=True)
        reply = self._replies.readline()
        if not reply:
            self._process.wait()  # so that `is_alive` knows at once
        return reply == "True\n"


def _stop(process: subprocess.Popen[str]) -> None:
    with process:  # closes the pipes and waits
        process.kill()


def _serve() -> None:
    """Answer requests until the caller's pipe closes, which it does however the caller ends."""
    from opd_jax.evaluation.equality import is_correct  # slow to import, and only the workers need it

    replies, sys.stdout = sys.stdout, sys.stderr  # a stray print must not pass for a reply
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off
    is_correct("$1$", "1")  # pays for the imports before any clock runs
    with contextlib.suppress(ValueError):  # macOS refuses, and a lower hard limit may be in force
        resource.setrlimit(resource.RLIMIT_AS, (BYTES_PER_WORKER, BYTES_PER_WORKER))
    # With no handler, the kernel ends the process on these signals, even in the middle of C code.
    fatal_signals = (signal.SIGPROF, signal.SIGPIPE)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, fatal_signals)
    for number in fatal_signals:
        signal.signal(number, signal.SIG_DFL)

    print("ready", file=replies, flush=True)
    for request in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_PER_ANSWER)
        verdict = is_correct(*json.loads(request))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(verdict, file=replies, flush=True)


if __name__ == "__main__":
    _serve()
