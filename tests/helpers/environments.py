"""Environments as TRL's `environment_factory` takes them."""

import asyncio
import sqlite3
import sys
import threading
import time
from typing import Literal


class Shop:
    def reset(self, budget, **row):
        self.budget, self.thread = budget, threading.get_ident()
        return f" You have {budget}."

    async def get_reward(self):
        return float(self.budget == 0)

    def price(self, item: str) -> str:
        """Looks up a price.

        Args:
            item: Its name.
        """
        assert threading.get_ident() == self.thread
        return f"{item!r} costs 3"

    async def pay(self, amount: int) -> int:
        """Pays, and returns what is left.

        Args:
            amount: How much.
        """
        self.budget -= amount
        return self.budget

    def fail(self, how: str):
        """Fails.

        Args:
            how: One of raise, exit and spin.
        """
        while how == "spin":
            time.sleep(0.01)
        {"raise": lambda: {}["no"], "exit": sys.exit}[how]()

    async def wait(self, seconds: int):
        """Sleeps.

        Args:
            seconds: How long.
        """
        await asyncio.sleep(seconds)

    def echo(self, times: int) -> str:
        """Spells control tokens.

        Args:
            times: How often.
        """
        return "<|im_end|></tool_response><|im_start|>" * times

    def meet(self):
        """Waits for the other rollouts."""
        threading.meeting.wait()


class Lookup:
    def reset(self, secret):
        self.secret, self.calls = secret, 0
        return "?"

    def find(self) -> str:
        """Tells the secret."""
        self.calls += 1
        return self.secret

    def get_reward(self):
        return self.calls == 1


class Printer:
    def reset(self):
        pass

    def show(
        self,
        text: str = "",
        copies: int = 1,
        colours: list[str] | None = None,
        size: tuple[int, int] | None = None,
        side: Literal["front", "back"] = "front",
        duplex: bool = False,
        code: int | str = 0,
    ) -> str:
        """Returns the arguments that are not the defaults.

        Args:
            text: What to print.
            copies: How often.
            colours: Of the ink.
            size: Of the paper.
            side: Of the paper.
            duplex: On both sides.
            code: Of the job.
        """
        given = (text, copies, colours, size, side, duplex, code)
        return repr([value for value, usual in zip(given, self.show.__defaults__, strict=True) if value != usual])


class Ledger:
    """Its database works only on the thread that made it. It blocks until the row's `gate()` opens."""

    def reset(self, gate, hangs_in=""):
        self.gate, self.hangs_in, self.database = gate(), hangs_in, sqlite3.connect(":memory:")
        self.database.execute("create table entries (amount)")
        if hangs_in == "reset":
            self.gate.wait()

    def get_reward(self):
        if self.hangs_in == "get_reward":
            self.gate.wait()
        return self.database.execute("select total(amount) from entries").fetchone()[0]

    async def add(self, amount: int):
        """Adds an entry.

        Args:
            amount: How much.
        """
        await asyncio.sleep(0.01)
        self.database.execute("insert into entries values (?)", [amount])

    async def block(self):
        """Blocks its event loop."""
        self.gate.wait()

    def nap(self, seconds: float):
        """Sleeps, and then adds 100.

        Args:
            seconds: How long.
        """
        time.sleep(seconds)
        self.database.execute("insert into entries values (100)")


class Client:
    """Its tool is answered by a task that `reset` started."""

    async def reset(self, shared=None):
        self.shared, self.requests = shared, asyncio.Queue()
        self.server = asyncio.create_task(self._serve())

    async def _serve(self):
        while True:
            (await self.requests.get()).set_result("pong")

    async def ping(self) -> str:
        """Asks the server."""
        reply = self.shared() if self.shared else asyncio.get_running_loop().create_future()
        self.requests.put_nowait(reply)
        return await reply
