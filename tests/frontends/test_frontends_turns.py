"""Turns that queue, wait, hand over or run in another host."""

import asyncio
from datetime import timedelta

from frontends_support import Actor, calls

from helpers import until
from olane import Call, Host, LaneNode, tool

REFUND = {"cents": 5, "currency": "EUR"}


def pieces_of_text(client):
    kinds = ("text-delta", "TEXT_MESSAGE_CONTENT")
    return [event["delta"] for event in client.events if event["type"] in kinds]


async def test_a_handoffs_text_comes_word_by_word_and_is_never_taken_back(service):
    inner = Actor("inner", go=[calls("One two three.", pay={"cents": 1}), "One four five."])
    billing = LaneNode("o://billing", tools=service.shop.tools, model=inner)
    model = Actor(go=[calls(handoff={"to": "o://billing"})])
    client = await service.start(model, billing, reach=["o://billing/intent"], offer=["handoff"])
    await client.send("go")
    assert "".join(pieces_of_text(client)) == "One two three.One four five."
    assert len(pieces_of_text(client)) > 2

    shown = await client.regenerate()
    assert shown[2:] == [("pay", {"cents": 1}, {"paid": 1}), "Done with go."]
    assert (await service.history(), service.shop.paid) == (shown, [1])


async def test_a_second_tab_queues_behind_the_first(service):
    first = await service.start(Actor(go=[calls(slow={})]))
    await first.send("go", drop_at="slow")
    second = await service.client()
    sending = asyncio.create_task(second.send("next"))
    await until(lambda: second.events)
    assert await service.history() == ["> go", ("slow", {}, ...), "> next"]
    service.shop.gate.set()
    assert await sending == ["> next", "Done with next."]
    assert await service.history() == [
        *["> go", ("slow", {}, "at last"), "Done with go."],
        *second.shown,
    ]


async def test_stop_ends_a_queued_turn_and_the_one_before_it(service):
    first = await service.start(Actor(go=[calls(slow={})]))
    await first.send("go", drop_at="slow")
    second = await service.client()
    sending = asyncio.create_task(second.send("next"))
    await until(lambda: second.events)
    await second.http.post("t/stop", json={})
    assert await sending == ["> next"]
    assert [info.status for info in await service.host.lanes.list()] == ["cancelled"] * 2
    assert await second.regenerate() == ["> next", "Done with next."]


async def test_the_stream_stays_open_through_a_wait_for_a_time_and_then_asks(service):
    @tool(read_only=True)
    async def nap(call: Call) -> str:
        await call.wait_until(await call.now() + timedelta(seconds=0.3))
        return "awake"

    service.shop.tools.append(nap)
    client = await service.start(Actor(go=[calls(nap={}), calls(refund={"cents": 5})]))
    assert await client.send("go") == ["> go", ("nap", {}, "awake"), ("refund", REFUND, ...)]


async def test_a_turn_that_another_host_runs_is_followed(service, tmp_path):
    model = Actor(go=[calls("Wait.", slow={})])
    client = await service.start(model)
    async with Host(store=f"sqlite:///{tmp_path}/lanes.db") as other:
        shop = await other.start(LaneNode("o://shop", tools=service.shop.tools, model=model))
        await shop.submit("go", thread="t", scope="user-1")
        await until(lambda: model.requests)
        await client.load()
        following = asyncio.create_task(client.reconnect())
        await until(lambda: "slow" in client.wire)
        service.shop.gate.set()
        assert await following == ["> go", "Wait.", ("slow", {}, "at last"), "Done with go."]
    assert len(model.requests) == 2


async def test_a_reconnect_with_only_the_message_is_no_edit(service):
    model = Actor()
    client = await service.start(model)
    notes = ("no\ttes.txt", "text/plain", b"\xef\xbb\xbfa\r\nb")
    await client.send("  h\u00e9llo \n", files=[notes, notes])
    sent = client.messages[:1]
    await client.load()
    for messages in (sent, client.messages[:1]):
        client.messages = messages
        await client.post(
            client.body(messageId=sent[0]["id"]) if "parts" in sent[0] else client.body()
        )
    assert (len(model.requests), client.shown) == (1, await service.history())
