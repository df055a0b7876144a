import pytest

from olane._values import world


class Clock(world.World):
    """The time of day, from noon on 1 March 2027. It moves only when a test moves it."""

    now = 1_803_902_400_000

    def now_ms(self):
        return self.now

    def skip(self, seconds):
        self.now += round(seconds * 1000)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(world, "current", clock)
    return clock
