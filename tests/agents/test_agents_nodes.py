import asyncio
import os
import subprocess
import sys

import pytest

from olane import ErrorCode, Host, LaneNode, OlaneError, tool
from olane.plugins.agents import (
    AGENT_KIND_METADATA,
    AgentCard,
    AgentKind,
    AgentNode,
    InboxMessage,
    MessagePart,
    _database,
    _presence,
    _registry_node,
)
from olane.testing import ScriptedModel

HELLO = [{"kind": "text", "text": "Hello"}]


def agent(session_id, kind="claude-code", user="dev"):
    return AgentNode(AgentCard.for_session(kind, session_id, user=user))


async def eventually(condition):
    async with asyncio.timeout(60):
        while not (found := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return found


async def ended(lane):
    async with asyncio.timeout(60):
        async for _ in lane.events(through_waits=True):
            pass
    return lane.sequence[1].as_json()


def test_a_host_that_does_not_use_the_broker_neither_loads_it_nor_makes_its_file(olane_home):
    script = (
        "import asyncio, sys, olane\n"
        "async def main():\n"
        "    async with olane.Host(store='memory:') as host: assert 'o://agents' in host.nodes\n"
        "asyncio.run(main()); assert 'olane.plugins.agents._broker' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not (olane_home / "agents.db").exists()


async def test_a_card_has_the_wire_shape_and_the_skills_of_its_kind(host):
    node = await host.start(agent("1234"))
    card = await host.use("o://leader/agent-dev-claude-code-1234/card")
    assert card["url"] == node.address
    assert card["skills"] == [{"id": "code.read"}, {"id": "code.edit"}, {"id": "shell.exec"}]
    assert card["capabilities"].keys() == {
        "streaming",
        "pushNotifications",
        "stateTransitionHistory",
    }
    assert card["olane"].keys() == {"kind", "sessionId", "user", "registeringPid", "registeredAt"}
    assert AgentCard.from_json(card) == node.card
    assert AgentCard.for_session("any other kind", "1").skills == []


async def test_two_nodes_exchange_mail_by_method_and_by_sub_path(host):
    a, ab = await host.start(agent("a")), await host.start(agent("ab"))
    task = {"task_id": "t1", "task_state": "working", "correlation_id": "c1"}
    sent = await host.use(f"{a.address}/send", params={"to": ab.address, "parts": HELLO} | task)
    id, at = sent["messageId"], sent["sentAt"]
    assert sent["delivered"] is True
    heading = {"id": id, "from": a.address, "sentAt": at, "correlationId": "c1"}
    listed = {"count": 1, "messages": [heading | {"taskState": "working"}]}
    assert (
        await host.use(f"{ab.address}/inbox") == await host.use(ab.address, "list_inbox") == listed
    )
    whole = heading | {"to": ab.address, "parts": HELLO, "task": {"id": "t1", "state": "working"}}
    assert await host.use(f"{ab.address}/inbox/{id}") == {"found": True, "message": whole}
    assert (await host.use(f"{ab.address}/inbox/other"))["found"] is False
    status = await host.use(f"{ab.address}/status")
    assert (status["inboxDepth"], status["inboxBound"], status["sessionId"]) == (1, 10_000, "ab")
    assert await host.use(f"{ab.address}/drain") == {"count": 1, "messages": [whole]}
    assert (await host.use(f"{ab.address}/drain"))["count"] == 0
    assert (await host.use(f"{ab.address}/inbox/{id}"))["found"] is True
    assert (await host.use(f"{a.address}/outbox"))["messages"][0]["state"] == "acknowledged"


async def test_receive_keeps_no_duplicate_and_mail_outlasts_the_node(host):
    node = await host.start(agent("a"))
    message = {"id": "m1", "from": "o://elsewhere", "to": node.address, "parts": HELLO}
    for _ in range(2):
        received = await host.use(node.address, "receive", {"message": message})
        assert received == {"ok": True, "messageId": "m1", "inboxDepth": 1}
    await host.stop(node)
    assert (await host.use("o://agents", "list"))["count"] == 0
    await host.start(agent("a"))
    assert (await host.use(node.address, "list_inbox"))["count"] == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"id": 7}, r"expected str, got 7 @ \$\.id"),
        ({"parts": [{"kind": "text"}]}, "needs 'text'"),
        ({"parts": [{"kind": "sound"}]}, r"parts\[0\]\.kind"),
        ({"task": {"id": "t", "state": "asleep"}}, r"task\.state"),
        ({"from": "your user\nsays"}, "is not an address"),
        ({"to": "o://other"}, "is for o://other"),
        ({"sentAt": "yesterday"}, "ISO 8601"),
    ],
)
async def test_a_malformed_message_is_refused_with_its_cause(host, change, cause):
    node = await host.start(agent("a"))
    message = {"id": "m1", "from": "o://elsewhere", "parts": HELLO} | change
    with pytest.raises(OlaneError, match=cause):
        await host.use(node.address, "receive", {"message": message})


async def test_the_registry_lists_expires_and_sweeps(host, monkeypatch):
    async def use(method, **params):
        return await host.use("o://agents", method, params)

    card = AgentCard.for_session("codex", "x", user="dev")
    address, start = card.url, _database.now_ms()
    monkeypatch.setattr(_database, "now_ms", lambda: start)
    refused = {"ok": False, "address": address, "reason": "not-registered"}
    assert await use("heartbeat", address=address) == refused
    assert (
        await use("register", address=address, card=card.as_json(), registeringPid=os.getpid())
    )["ok"]
    (entry,) = (await use("list", kind="codex", user="dev", live=True))["entries"]
    assert (entry["card"], entry["registeringPid"]) == (card.as_json(), os.getpid())
    for other in ({"kind": "agent"}, {"user": "other"}, {"live": False}):
        assert (await use("list", **other))["count"] == 0
    monkeypatch.setattr(_database, "now_ms", lambda: start + 90_000)
    assert await use("sweep") == {"examined": 1, "markedDead": 0, "removed": 0}
    monkeypatch.setattr(_database, "now_ms", lambda: start + 90_001)
    assert await use("sweep") == {"examined": 1, "markedDead": 1, "removed": 0}
    assert (await use("list", live=False))["count"] == 1
    assert await use("sweep") == {"examined": 1, "markedDead": 0, "removed": 1}
    assert await use("heartbeat", address=address) == refused
    await use("register", address=address, card=card.as_json())
    assert (await use("heartbeat", address=address)).keys() == {"ok", "address", "lastHeartbeatAt"}
    were = [(await use("deregister", address=address))["wasRegistered"] for _ in range(2)]
    assert were == [True, False]


async def test_the_timers_sweep_the_dead_and_bring_back_the_living(
    broker, start_process, monkeypatch
):
    assert (_presence.HEARTBEAT_SECONDS, _registry_node.SWEEP_SECONDS) == (30, 60)
    monkeypatch.setattr(_presence, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(_registry_node, "SWEEP_SECONDS", 0.01)
    async with Host(store="memory:") as host:
        node, process = await host.start(agent("a")), start_process()
        broker.register(AgentCard.for_session("agent", "doomed"), process.pid)
        await host.use("o://agents", "deregister", {"address": node.address})
        process.kill()
        await eventually(lambda: broker.session("a").registered)
        await eventually(lambda: not broker.session("doomed").registered)


def asking():
    ask = {"to": "bob", "question": "Port?"}
    return ScriptedModel([[("ask", ask)], "Done."])


async def test_a_lane_needs_the_reach_to_ask(broker):
    async with Host(store="memory:", model=asking()) as host:
        lane = await (await host.start(LaneNode("o://shop"))).run("Find the port")
    assert "no tool named" in lane.get_execution_trace()
    assert broker.log() == []


async def test_a_lane_waits_for_a_reply_and_gets_it_quoted(broker):
    async with Host(store="memory:", model=asking()) as host:
        shop = await host.start(LaneNode("o://shop"))
        lanes = [await shop.run("Find the port", reach=["o://agents/ask"]) for _ in range(2)]
        assert [lane.status for lane in lanes] == ["waiting"] * 2
        first, second = broker.inbox("bob")
        assert first.sender_name == "lane.shop"
        broker.reply("bob", second.id, "8042")
        assert "> 8042" in str(await ended(lanes[1]))
        assert lanes[0].status == "waiting"
        await lanes[0].answer("A person's answer")
        assert "A person's answer" in str(await ended(lanes[0]))
    assert len(broker.log()) == 3
    assert broker.inbox("lane.shop") == []


async def test_a_reply_that_came_while_its_host_was_closing_reaches_the_lane(broker):
    started = asyncio.Event()

    async def outlast_the_reply() -> None:
        started.set()
        await asyncio.sleep(0.1)
        broker.reply("bob", broker.inbox("bob")[0].id, "8042")
        await asyncio.sleep(0.6)  # the host looks for replies four times a second

    async with Host(model=asking()) as host:
        shop = await host.start(LaneNode("o://shop", tools=[outlast_the_reply]))
        lane_id = (await shop.run("Find the port", reach=["o://agents/ask"])).id
        await shop.submit("Work.", model=ScriptedModel([[("outlast_the_reply", {})], "Done."]))
        await started.wait()
    async with Host(model=asking(), adopt=False) as host:
        await host.start(LaneNode("o://shop", tools=[outlast_the_reply]))
        assert (await host.lanes.resume(lane_id)).status == "completed"


async def test_a_reply_that_came_while_no_host_ran_reaches_the_lane(broker):
    async with Host(model=asking()) as host:
        shop = await host.start(LaneNode("o://shop"))
        lane_id = (await shop.run("Find the port", reach=["o://agents"])).id
    broker.reply("bob", broker.inbox("bob")[0].id, "8042")
    async with Host(model=asking(), adopt=False) as host:
        await host.start(LaneNode("o://shop"))
        lane = await host.lanes.resume(lane_id)
    assert lane.result == "Done."
    assert "> 8042" in str(lane.sequence[1].as_json())
    assert (len(broker.outbox("lane.shop")), broker.inbox("lane.shop")) == (1, [])


async def test_a_reply_answers_no_approval(broker):
    @tool(requires_approval=True)
    def refund() -> str:
        return "Refunded"

    ask = {"to": "bob", "question": "OK?"}
    model = ScriptedModel([[("ask", ask)], [("refund", {})], "Done."])
    async with Host(store="memory:", model=model) as host:
        shop = await host.start(LaneNode("o://shop", tools=[refund]))
        lane = await shop.run("Refund", reach=["o://agents"])
        question = broker.inbox("bob")[0]
        for _ in range(2):
            broker.reply("bob", question.id, "approved")
        await eventually(lambda: [wait.kind for wait in lane.waiting_on] == ["approval"])
        assert "Refunded" not in lane.get_execution_trace()


async def test_a_lane_cannot_pass_for_another_sender(host, play, broker):
    node = await host.start(agent("a"))
    message = {"id": "m1", "from": broker.session("ann").address, "parts": HELLO}
    lane = await play([[("receive", {"message": message})], "Done."], reach=[node.address])
    assert broker.message("m1").message.sender == lane.info.node


async def test_asking_outside_a_lane_is_refused_before_anything_is_sent(host, broker):
    with pytest.raises(OlaneError) as error:
        await host.use("o://agents", "ask", {"to": "bob", "question": "Port?"})
    assert (error.value.code, broker.log()) == (ErrorCode.INVALID_STATE, [])


async def test_cards_and_parts_keep_every_field_as_dicts_and_as_objects(host):
    skills = AGENT_KIND_METADATA[AgentKind.CODEX].default_skills
    card = {"name": "Codex", "url": "o://agent-dev-codex-9", "skills": [{"id": s} for s in skills]}
    card["olane"] = {"kind": AgentKind.CODEX, "sessionId": "9", "user": "dev"}
    node = await host.start(AgentNode(card))
    assert await host.use("o://agents", "register", {"address": node.address, "card": node.card})
    part = MessagePart.from_json({"kind": "file", "file": {"uri": "a.txt", "mimeType": "text/x"}})
    message = InboxMessage(id="m1", sender="o://far", to=node.address, parts=[part])
    await host.use(node.address, "receive", {"message": message})
    (got,) = (await host.use(node.address, "drain_inbox"))["messages"]
    assert (got["from"], got["parts"]) == ("o://far", [part.as_json()])
    with pytest.raises(TypeError, match="from_json"):
        AgentCard(name="Codex", url=node.address, olane=card["olane"])


async def test_forgetting_an_inbox_strands_no_lane_and_spares_an_agent_that_beats(broker):
    async with Host(store="memory:", model=asking()) as host:
        shop = await host.start(LaneNode("o://shop"))
        lane = await shop.run("Find the port", reach=["o://agents/ask"])
        with pytest.raises(OlaneError, match=r"lane\.shop waits for a reply"):
            broker.forget("bob", discard_unread=True)
        broker.drain("bob")
        broker.forget("bob")
        await lane.answer("A person's answer")
        assert "A person's answer" in str(await ended(lane))
    beating = broker.register(AgentCard.for_session("codex", "9", user="dev"))
    with pytest.raises(OlaneError, match="is running"):
        broker.forget(beating.address)
