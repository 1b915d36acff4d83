"""Environments as TRL's `environment_factory` takes them."""

import asyncio
import sys
import threading
import time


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
            how: One of raise, exit and hang.
        """
        {"raise": lambda: {}["no"], "exit": sys.exit, "hang": lambda: time.sleep(100)}[how]()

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
