"""What a type checker makes of `output`. mypy checks this file; nothing runs it."""

from dataclasses import dataclass
from typing import Any, Literal, assert_type

import olane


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
