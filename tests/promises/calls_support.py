"""What the tests of calls, approvals and waits share."""

import asyncio

import pytest

from durability.victims import Site
from olane import Call, tool

PLANNING = ["evaluate", "execute", "multiple_step"]


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path / "site") as site:
        yield site


def calling(name, **arguments):
    """A model's turn with one call."""
    return [(name, arguments)]


def refunding(log):
    @tool(requires_approval=True)
    async def refund(cents: int) -> str:
        log.append(cents)
        return "refunded"

    return refund


def paying(log, **flags):
    @tool(**flags)
    async def pay(cents: int) -> str:
        log.append(cents)
        return "paid"

    return pay


def asking(log):
    @tool(read_only=True)
    async def ask(question: str, call: Call) -> str:
        answer = await call.ask(question)
        log.append((question, answer))
        return answer

    return ask


def stalling(log):
    """A side effect that always times out, so that its outcome is unknown."""

    @tool(timeout=0.01)
    async def stall() -> None:
        log.append("stall")
        await asyncio.Event().wait()

    return stall


@tool(idempotent=True)
async def delegate(intents: list[str], call: Call) -> list[str]:
    """Run sub-lanes, one after the other."""
    return [(await call.spawn(intent)).result for intent in intents]


async def open_waits(lane):
    return [wait for _, wait in await lane.open_waits()]


async def only_wait(lane):
    (wait,) = await open_waits(lane)
    return wait


async def agree_to_all(lane, most=5):
    """Say yes to each approval and question until none is left. Returns the waits that it met."""
    met = []
    while len(met) < most and (waits := await open_waits(lane)):
        wait = waits[0]
        met.append(wait)
        if wait.kind == "approval":
            await lane.approve(wait.id)
        elif wait.kind == "answer":
            await lane.answer("yes", wait.id)
        else:
            break
        await lane.wait()
    return met
