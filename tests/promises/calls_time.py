"""Letting time pass without sitting through it."""

import asyncio

import pytest

from olane._values import world


class Clock(world.World):
    """The time of day, which moves only when a test moves it. Chance always picks the middle."""

    def __init__(self):
        self.start = self.now = super().now_ms()
        self._skipped = 0

    def now_ms(self):
        return self.now

    def uniform(self, low, high):
        return (low + high) / 2

    def skip(self, seconds):
        """Move the event loop's clock on too, so that pauses and timers run out."""
        loop = asyncio.get_running_loop()
        self.now += round(seconds * 1000)
        self._skipped += seconds
        loop.time = lambda: type(loop).time(loop) + self._skipped


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(world, "current", clock)
    return clock
