"""One application, whole or without one of its parts, and a store that counts what a host asks."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

from calls_support import calling
from pydantic import BaseModel, field_validator

from olane import Call, Capability, CapabilityResult, Host, LaneNode, Middleware, Policy, tool
from olane.plugins.stores.sqlite.store import SqliteStore
from olane.records import Reply
from olane.testing import FunctionModel

# By the part that a host lacks: what is said to be missing, and what is said to help.
LACKS = {
    "model": ("the model 'house'", "Give that model to its node or its host"),
    "class": ("output class is missing", "as output="),
    "capability": ("The capability 'audit'", "as capabilities="),
    "policy": ("The policy 'limit' is missing", "Give it to the host"),
    "middleware": ("The middleware 'Redact' is missing", "as middleware="),
    "parameters": ("The parameters of settle()", "Start a host with the code that it had"),
    "calls": ("settle() no longer does what it recorded", "code that makes the recorded calls"),
}
_ABOUT_ONE_LANE = ("append", "claim", "info", "read", "read_shared", "release", "signals", "unmark")


class Verdict(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def is_positive(cls, cents):
        assert cents > 0
        return cents


class Audit(Capability):
    type = "audit"
    description = "Check the books."

    async def run(self, call):
        return CapabilityResult(result="In order.")


class Limit(Policy):
    name = "limit"

    async def check(self, call):
        return None


class Redact(Middleware):
    pass


def _turn(conversation):
    if any(isinstance(message, Reply) for message in conversation.messages):
        return calling("final_answer", cents=5)
    return calling("settle", order="A17")


def house_model():
    return FunctionModel(_turn, name="house")


def tools(note, lacking=None):
    async def pay(cents: int) -> None:
        note("paid", cents)

    async def settle(order: str, call: Call) -> None:
        await call.use("o://shop", "pay", {"cents": 6 if lacking == "calls" else 5})
        await call.ask("Send a receipt?")

    async def settle_by_number(order: int) -> None:
        note("paid", "by number")

    chosen = settle_by_number if lacking == "parameters" else settle
    return [pay, tool(chosen, name="settle", idempotent=True)]


def node(note, lacking=None):
    defaults = {
        "model": None if lacking == "model" else house_model(),
        "output": None if lacking == "class" else Verdict,
        "middleware": None if lacking == "middleware" else [Redact()],
    }
    return LaneNode("o://shop", tools=tools(note, lacking), **defaults)


def plugins(lacking=None):
    parts = {"capability": Audit(), "policy": Limit()}
    return [part for name, part in parts.items() if name != lacking]


@asynccontextmanager
async def application(site, lacking=None, **options):
    usual = {"store": site.url, "plugins": plugins(lacking), "adopt": False}
    async with Host(**usual | options) as host:
        await host.start(node(site.note, lacking))
        yield host


async def answered_lane(site):
    """It has paid and has had its answer, so it needs only a host."""
    async with application(site) as host:
        lane = await host.lanes.run("Settle A17.", "o://shop", id="job")
        await lane.answer("yes")
    return lane


class WatchedStore(SqliteStore):
    """Its host polls as fast as it can, and `calls` counts all else that the host asks for."""

    def __init__(self, site):
        super().__init__(site.path)
        self.calls = Counter()
        self._polled = asyncio.Event()
        for name in _ABOUT_ONE_LANE:
            setattr(self, name, self._counting(name, getattr(self, name)))

    def _counting(self, name, method):
        def counted(*arguments):
            self.calls[name] += 1
            return method(*arguments)

        return counted

    async def changed(self):
        self._polled.set()
        await asyncio.sleep(0.001)

    async def next_poll(self):
        self._polled.clear()
        await self._polled.wait()
