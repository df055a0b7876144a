"""A clean restart of the server, while side effects run."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from olane import Call, Host, LaneNode, tool
from olane.testing import ScriptedModel

IDS = [f"lane{number}" for number in range(20)]


class Till(LaneNode):
    def __init__(self, paid, may_return):
        super().__init__("o://till")
        self._paid = paid
        self._may_return = may_return

    @tool
    async def pay(self, call: Call) -> str:
        self._paid.append(call.lane.id)
        await self._may_return.wait()
        return f"receipt of {call.lane.id}"


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


async def until_all_are(host, status):
    while len(await host.lanes.list(status=status)) < len(IDS):
        await host.store.changed()


@pytest.mark.parametrize(
    "when", ["while it is down", "once it is back", "after another host has asked a person"]
)
async def test_the_results_of_running_effects_are_stored_and_none_is_left_to_a_person(
    server, url, when
):
    paid = []
    may_return = asyncio.Event()
    async with asyncio.timeout(60), AsyncExitStack() as hosts:

        async def open_host():
            model = ScriptedModel([[("pay", {})], "Paid."])
            host = await hosts.enter_async_context(Host(store=url, model=model))
            await host.start(Till(paid, may_return))
            return host

        host = await open_host()
        for lane_id in IDS:
            await host.lanes.submit("Pay.", "o://till", id=lane_id)
        await until(lambda: len(paid) == len(IDS))
        await asyncio.to_thread(server.stop)
        if when == "while it is down":
            may_return.set()
            await until(lambda: not host.lanes.active_lanes)
        await asyncio.to_thread(server.start)
        if when == "after another host has asked a person":
            await until_all_are(await open_host(), "waiting")
        may_return.set()

        await until_all_are(host, "completed")
        for lane_id in IDS:
            lane = await host.lanes.replay(lane_id)
            assert lane.sequence[1].result == [f"receipt of {lane_id}"]
    assert sorted(paid) == sorted(IDS)
