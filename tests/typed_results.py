"""The types of results, events and deps. mypy and pyright check this file; nothing runs it."""

from dataclasses import dataclass
from typing import Any, Literal, assert_type

import olane
from olane.records import Attempt


@dataclass
class Booking:
    seats: int


async def results(host: olane.Host, node: olane.LaneNode) -> None:
    assert_type(olane.run("Go.", output=Booking).result, Booking)
    assert_type((await node.run("Go.", output=list[Booking])).result, list[Booking])
    assert_type((await (await node.submit("Go.", output=int)).wait()).result, int)
    assert_type((await host.lanes.load("id", output=Booking)).result, Booking)
    assert_type((await node.run("Go.")).result, Any)
    assert_type((await node.run("Go.", output={"type": "string"})).result, Any)
    assert_type((await node.run("Go.", output=Literal["yes", "no"])).result, Any)


async def later_lanes(lane: olane.Lane[Booking]) -> None:
    assert_type((await lane.follow_up("Again.")).result, Booking)
    assert_type((await lane.follow_up("How many?", output=int)).result, int)
    assert_type((await lane.follow_up("Why?", output=None)).result, str)
    assert_type((await lane.fork(step=1, max_cycles=5)).result, Booking)


async def events(lane: olane.Lane[Booking]) -> None:
    async for event in lane:
        if event.type == "delta":
            assert_type(event.data, olane.Delta)
        elif event.type == "step":
            assert_type(event.data, olane.Step)
        elif event.type == "attempt":
            assert_type(event.data, Attempt)


class Desk(olane.LaneNode):
    @olane.tool(read_only=True)
    def find(self, name: str) -> Booking:
        return Booking(len(name))

    @olane.tool
    async def book(self, seats: int, call: olane.Call[Booking]) -> bool:
        assert_type(call.deps, Booking)
        return True

    @olane.workflow
    async def plan(self, call: olane.Call[Booking]) -> None:
        assert_type(await call.tool(self.find, name="A17"), Booking)
        await call.tool(self.find, name=17)  # type: ignore[arg-type]
        assert_type(await call.tool(self.book, seats=2), bool)
        assert_type((await call.spawn("Go.", output=Booking)).result, Booking)
