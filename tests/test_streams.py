"""Events, `on_chunk`, `stream_to` and observers."""

import asyncio
import json

from helpers import Gate, add, adding, until
from olane import Host, LaneNode, Node, Observer, tool
from olane.testing import ScriptedModel

SCRIPT = [*adding(1), "It is one."]


class Receiver(Node):
    def __init__(self, address, stall=None):
        super().__init__(address)
        self.received, self.stall = [], stall

    @tool
    async def receive_stream(self, data: dict):
        self.received.append(data)
        if self.stall:
            await self.stall.wait()


async def test_iterating_gives_records_in_order_with_the_deltas_before_their_reply(host):
    node = await host.start(LaneNode("o://agent", tools=[add]))
    events = [event async for event in await node.submit("Go.", model=ScriptedModel(SCRIPT))]

    assert " ".join(event.type for event in events) == (
        "start status status prompt reply step attempt result step "
        "delta delta delta reply step status status"
    )
    assert "".join(event.data.text for event in events if event.type == "delta") == "It is one."
    assert [event.position for event in events if event.position] == list(range(1, 14))
    assert json.loads(json.dumps([event.as_json() for event in events]))[8]["data"]["result"] == [1]


async def test_a_reader_can_go_on_from_any_position(play):
    lane = await play(SCRIPT, [add])
    assert [event.position async for event in lane.events(after=3)] == list(range(4, 14))
    assert [event async for event in lane.events(lane.position)] == []


async def test_a_slow_read_only_call_is_seen_while_it_runs(host):
    gate = Gate(read_only=True)
    node = await host.start(LaneNode("o://agent", tools=[gate.tool]))
    lane = await node.submit("Go.", model=ScriptedModel([[("block", {})], "Done."]))
    async for event in lane:
        if event.type == "attempt":
            gate.opened.set()
    assert lane.result == "Done."


async def test_a_stalled_reader_loses_deltas_but_no_record_and_holds_nothing_up(host):
    node = await host.start(LaneNode("o://agent"))
    lane = await host.lanes.create_lane("Go.", node, model=ScriptedModel(["word " * 20_000]))
    reader = lane.events()
    first = await anext(reader)
    await lane.execute()

    rest = [event async for event in reader]
    assert [event.position for event in (first, *rest) if event.position] == list(
        range(1, lane.position + 1)
    )
    assert 0 < sum(event.type == "delta" for event in rest) < 20_000


async def test_on_chunk_gets_every_event_and_use_stream_turns_the_deltas_off(play):
    streamed, plain = [], []

    async def later(event):
        await asyncio.sleep(0)
        plain.append(event.type)

    await play(SCRIPT, [add], on_chunk=lambda event: streamed.append(event.type))
    await play(SCRIPT, [add], on_chunk=later, use_stream=False)

    assert streamed.count("delta") == 3
    assert plain == [kind for kind in streamed if kind != "delta"]
    assert len(plain) == 13


async def test_stream_to_gets_one_call_a_cycle_and_is_no_tool_for_the_model(host):
    receiver = await host.start(Receiver("o://receiver"))
    node = await host.start(LaneNode("o://agent", tools=[add]))
    lane = await node.run(
        "Go.", model=ScriptedModel(SCRIPT), stream_to="o://leader/receiver", request_id="r1"
    )

    assert [(data["cycle"], data["type"]) for data in receiver.received] == [
        (1, "evaluate"),
        (2, "execute"),
        (3, "stop"),
    ]
    assert {(data["lane"], data["requestId"]) for data in receiver.received} == {(lane.id, "r1")}
    assert "receive_stream" not in lane.state.tools

    await host.use("o://agent", "intent", {"intent": "Go.", "streamTo": "o://receiver"})
    assert receiver.received[-1]["result"] == "Done."


async def test_a_stalled_receiver_does_not_hold_the_lane_up_and_misses_nothing(host, play):
    receiver = await host.start(Receiver("o://receiver", stall=asyncio.Event()))
    lane = await play(SCRIPT, [add], stream_to="o://receiver")
    assert (lane.status, len(receiver.received)) == ("completed", 1)

    receiver.stall.set()
    await until(lambda: len(receiver.received) == 3)


async def test_an_observer_gets_the_records_and_what_it_raises_is_logged(caplog):
    seen = []

    class Faulty(Observer):
        async def on_event(self, lane, event):
            seen.append(event.position)
            raise RuntimeError("my own fault")

    async with Host(store="memory:", model=ScriptedModel(["Done."]), plugins=[Faulty()]) as host:
        lane = await (await host.start(LaneNode("o://agent"))).run("Go.")

    assert (lane.result, seen) == ("Done.", list(range(1, lane.position + 1)))
    assert "Faulty failed on a start event: RuntimeError: my own fault" in caplog.text
