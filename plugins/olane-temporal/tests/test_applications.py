"""Workflows and threads in a pool."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest
from olane_temporal.pool import Pool
from temporalio.client import Client

from olane import Call, File, Host, LaneNode, tool, workflow
from olane.kit import workflow_intent
from olane.records import Notice
from olane.testing import FunctionModel


class Shop(LaneNode):
    def __init__(self, paid):
        super().__init__("o://shop", model=FunctionModel(self._reply))
        self._paid = paid

    async def _reply(self, conversation):
        """All that the user has said so far."""
        await asyncio.sleep(0.1)  # so that later turns have to queue
        said = [each.text for each in conversation.messages if isinstance(each, Notice)]
        return [("refund", {"cents": 1})] if said[-1] == "refund" else " ".join(said)

    @tool(requires_approval=True)
    async def refund(self, cents: int) -> int:
        self._paid.append(cents)
        return cents

    @workflow
    async def refund_later(self, cents: int, call: Call) -> list[str]:
        await call.wait_until(await call.now() + timedelta(seconds=1))
        await asyncio.gather(*(call.tool(self.refund, cents=cents + n) for n in range(2)))
        return [file.text for file in await call.files()]


@pytest.fixture
def paid():
    return []


@pytest.fixture
async def front(store, temporal, queue, paid):
    """A host that only submits, beside two workers that each run one lane at a time."""

    @asynccontextmanager
    async def member():
        async with Host(store=store, adopt=False, max_lanes=1) as host:
            await host.start(Shop(paid))
            yield host, Pool(host, await Client.connect(temporal), queue)

    async with member() as front, member() as (_, one), member() as (_, other):  # noqa: SIM117
        async with one.worker(), other.worker():
            yield front


async def until(lane, has_come):
    async with asyncio.timeout(90):
        async for _ in lane.events(through_waits=True):
            if has_come():
                return
    assert has_come()


async def test_a_workflow_goes_through_a_timer_and_approvals_with_its_files(front, paid):
    _, pool = front
    asked = {"workflow": "refund_later", "params": {"cents": 5}, "files": [File(b"A17", "a.txt")]}
    lane = await pool.submit(workflow_intent("refund_later", {"cents": 5}), "o://shop", **asked)
    await until(lane, lambda: [wait.kind for wait in lane.waiting_on] == ["approval"] * 2)
    for wait in lane.waiting_on:
        await lane.approve(wait.call)
    await until(lane, lambda: lane.status.ended)
    assert (lane.result, sorted(paid)) == (["A17"], [5, 6])


async def test_more_turns_than_the_workers_have_room_for_run_in_order(front, paid):
    host, pool = front
    words = ["one", "two", "refund", "three", "four", "five"]
    turns = [await pool.submit(word, "o://shop", thread="t") for word in words]
    await until(turns[-1], lambda: turns[-1].status.ended)
    assert turns[-1].result == " ".join(words)
    assert ((await host.lanes.info(turns[2].id)).status, paid) == ("cancelled", [])
