import asyncio
import json
from subprocess import PIPE

import pytest
from agents_support import OLANE, until

from olane import Host, LaneNode, Node, tool
from olane.plugins.transports.zeromq.leader import Leader
from olane.testing import FunctionModel, ScriptedModel


@pytest.fixture
async def joined(olane_home):
    async with Leader(), Host(transport="ipc", store="memory:") as host:
        yield host


@pytest.mark.parametrize("ending", ["SIGTERM", "the session's end"])
async def test_a_daemon_serves_sub_paths_and_deregisters(joined, broker, start_process, ending):
    agent = start_process()
    arguments = "daemon", "codex", "s1", "--pid", str(agent.pid), "--json"
    daemon = start_process(OLANE, "agents", *arguments, stdout=PIPE)
    address = json.loads(await asyncio.to_thread(daemon.stdout.readline))["address"]
    message = {"id": "m1", "from": "o://test", "parts": [{"kind": "text", "text": "Hello"}]}
    await joined.use(address.replace("o://", "o://leader/"), "receive", {"message": message})
    assert (await joined.use(f"{address}/inbox/m1"))["message"]["parts"] == message["parts"]
    assert (await joined.use("o://agents", "list", {"kind": "codex", "live": True}))["count"] == 1
    (daemon if ending == "SIGTERM" else agent).terminate()
    assert await asyncio.to_thread(daemon.wait) == 0
    assert not broker.session(address).registered
    assert [mail.text for mail in broker.inbox(address)] == ["Hello"]


async def test_a_session_hands_over_an_intent_and_cannot_approve(joined, broker, start_process):
    @tool(requires_approval=True)
    def refund(**_) -> str:
        raise AssertionError("nobody approved this")

    async def delegate(address):
        process = start_process(
            OLANE, "agents", "delegate", address, "Refund A17", stdout=PIPE, stderr=PIPE
        )
        out, errors = await asyncio.to_thread(process.communicate)
        return process.returncode, (out + errors).decode()

    async with Host(
        transport="ipc", store="memory:", model=ScriptedModel([[("refund", {})]])
    ) as host:
        await host.start(LaneNode("o://shop", tools=[refund]))
        await host.start(Node("o://plain"))
        status, text = await delegate("o://plain")
        assert (status, broker.log()) == (1, [])
        assert "is not a lane node" in text
        await host.start(Node("o://gated", tools=[tool(refund, name="intent", schema={})]))
        assert "needs an approval" in (await delegate("o://gated"))[1]
        status, text = await delegate("o://shop")
        assert status == 3
        assert "only a person can let it go on" in text
        assert [lane.status for lane in await host.lanes.list()] == ["waiting"]
        assert not any(each.unread for each in broker.sessions())


async def test_the_outcome_of_a_slow_intent_arrives_as_mail(joined, broker, session, olane_home):
    mcp = pytest.importorskip("mcp")
    agent, go_on = session("codex"), asyncio.Event()

    async def answer(_):
        await go_on.wait()
        return "It has shipped."

    server = mcp.StdioServerParameters(
        command=OLANE, args=["agents", "mcp", "--home", str(olane_home)]
    )
    async with (
        Host(transport="ipc", store="memory:", model=FunctionModel(answer)) as host,
        mcp.Client(server) as client,
    ):
        await host.start(LaneNode("o://shop"))
        arguments = {"address": "o://shop", "intent": "Where is A17?", "seconds": 0}
        result = await client.call_tool("delegate", arguments, meta={"threadId": agent.id})
        assert "No reply yet" in result.content[0].text
        go_on.set()
        await asyncio.to_thread(until, lambda: broker.inbox(agent.id))
    assert "from peer lane.shop" in (shown := agent.fire("Stop"))
    assert "> It has shipped." in shown
