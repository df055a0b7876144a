"""Nodes offered to an MCP client, which is not the application."""

import asyncio
import json
import signal
import socket
import subprocess

import pytest
from mcp_support import SCRIPTED

import terminal
from helpers import add, until
from olane import Call, Host, LaneNode, Node, OlaneError, UnknownOutcomeError, tool
from olane.plugins.mcp import mcp_nodes, mcp_server
from olane.plugins.policy import PatternPolicy
from olane.testing import ScriptedModel

mcp = pytest.importorskip("mcp")


class Shop(LaneNode):
    """Orders and refunds."""

    refunds = 0

    @tool(read_only=True)
    def order(self, call: Call) -> dict:
        return {"caller": call.caller}

    @tool(requires_approval=True)
    def refund(self) -> None:
        self.refunds += 1

    @tool
    async def settle(self, call: Call) -> None:
        await call.use(self.address, "refund")

    @tool(hidden=True)
    def audit(self) -> None:
        self.refunds += 1

    @tool(timeout=0.01)
    async def stall(self) -> None:
        await asyncio.Event().wait()


@pytest.fixture
async def shop():
    model = ScriptedModel([[("refund", {})], "Refunded."])
    async with Host(store="memory:", model=model) as host:
        shop = await host.start(Shop("o://shop"))
        shop.host = host
        yield shop


async def names(client):
    return [each.name for each in (await client.list_tools(cache_mode="refresh")).tools]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_client_sees_and_calls_the_open_tools(shop, mode):
    async with mcp.Client(mcp_server(shop.host), mode=mode) as client:
        tools = {each.name: each for each in (await client.list_tools()).tools}
        assert set(tools) == {"intent", "order", "settle", "stall"}
        assert [name for name in tools if tools[name].annotations.idempotent_hint] == ["order"]
        assert "Orders and refunds." in tools["intent"].description
        result = await client.call_tool("order")
        assert result.structured_content == {"caller": "o://mcp-client"}
        wrong = await client.call_tool("order", {"id": 1})
        assert (wrong.is_error, wrong.content[0].text) == (True, "order(): 'id' is not expected.")


async def test_a_gated_tool_does_not_run_directly_or_through_another(shop):
    async with mcp.Client(mcp_server(shop.host)) as client:
        for name in ("refund", "settle"):
            result = await client.call_tool(name)
            assert (result.is_error, result.content[0].text) == (
                True,
                "refund() needs an approval.",
            )
    assert shop.refunds == 0


@pytest.mark.parametrize("decision", ["ask", "deny"])
async def test_what_a_policy_holds_back_is_refused_and_its_allow_approves_nothing(decision):
    policy = PatternPolicy(allow="o://shop", **{decision: ["o://shop/order", "o://shop/intent"]})
    async with Host(store="memory:", plugins=[policy]) as host:
        shop = await host.start(Shop("o://shop"))
        async with mcp.Client(mcp_server(host)) as client:
            for name in ("order", "refund", "settle"):
                assert (await client.call_tool(name)).is_error
            refusal = await client.call_tool("intent", {"intent": "Hi."})
            assert {"ask": "needs an approval", "deny": "denies"}[decision] in refusal.content[
                0
            ].text
    assert shop.refunds == 0


async def test_hidden_tools_and_system_nodes_have_no_name_there(shop):
    keeper = Node("o://keeper", tools=[add])
    keeper.system_node = True
    await shop.host.start(keeper)
    async with mcp.Client(mcp_server(shop.host)) as client:
        for name in ("audit", "add", "o://keeper/add", "replay", "handshake", "approve"):
            with pytest.raises(mcp.MCPError, match="There is no tool"):
                await client.call_tool(name)
        streamed = await client.call_tool("intent", {"intent": "Hi.", "streamTo": "o://keeper"})
        assert "'streamTo' is not expected" in streamed.content[0].text
    assert (shop.refunds, await shop.host.lanes.list()) == (0, [])


async def test_an_intent_that_needs_approval_waits_for_the_application(shop):
    async with mcp.Client(mcp_server(shop.host)) as client:
        outcome = (await client.call_tool("intent", {"intent": "Refund."})).structured_content
    assert (outcome["status"], shop.refunds) == ("waiting", 0)
    lane = await shop.host.lanes.load(outcome["id"])
    await lane.approve()
    assert ((await lane.wait()).result, shop.refunds) == ("Refunded.", 1)


async def test_a_client_that_gives_up_on_an_intent_cancels_its_lane():
    async with Host(store="memory:", model=ScriptedModel(["Late."], latency=600)) as host:
        await host.start(LaneNode("o://agent"))
        async with mcp.Client(mcp_server(host), mode="legacy") as client:
            asking = asyncio.create_task(client.call_tool("intent", {"intent": "Think."}))
            await until(lambda: host.lanes.active_lanes)
            (lane,) = host.lanes.active_lanes
            asking.cancel()
            await until(lambda: lane.status == "cancelled")


async def test_the_list_follows_the_host_and_like_names_are_told_apart(host):
    async with mcp.Client(mcp_server(host)) as client:
        await host.start(Node("o://a", tools=[add]))
        assert await names(client) == ["add"]
        other = await host.start(Node("o://b", tools=[tool(lambda: "\ud83d", name="add")]))
        assert await names(client) == ["a_add", "b_add"]
        assert (await client.call_tool("b_add")).content[0].text == "\\ud83d"
        await host.stop(other)
        assert await names(client) == ["add"]


async def test_over_http_an_unknown_outcome_stays_unknown_at_the_other_end(shop, host):
    import uvicorn

    app = mcp_server(shop.host).streamable_http_app()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        entry = {"url": f"http://127.0.0.1:{listening.getsockname()[1]}/mcp"}
        serving = asyncio.create_task(server.serve([listening]))
        try:
            await until(lambda: server.started)
            node = await host.start(*mcp_nodes({"mcpServers": {"far": entry}}))
            assert await host.use("o://far", "order") == {"caller": "o://mcp-client"}
            with pytest.raises(UnknownOutcomeError, match="did not finish"):
                await host.use("o://far", "stall")
            with pytest.raises(OlaneError, match="needs an approval"):
                await host.use("o://far", "settle")
            await host.stop(node)
        finally:
            server.should_exit = True
            await serving


NOISY = """
import os, sys, olane
os.system("echo loading")

@olane.tool(read_only=True)
def shout(words: str) -> str:
    print("noise")
    os.system("echo more noise; cat")
    return words.upper() + sys.stdin.read()

@olane.tool(requires_approval=True)
def pay() -> str:
    return "paid"
"""


@pytest.fixture
def serve(tmp_path):
    (path := tmp_path / "noisy.py").write_text(SCRIPTED + NOISY)
    return [*terminal.COMMAND, "serve", str(path), "--mcp", "--model", "script"]


async def test_the_command_serves_two_clients_with_no_leader(serve, olane_home, host):
    """What its tools print or read does not touch the protocol."""
    entry = {"command": serve[0], "args": serve[1:], "env": {"OLANE_HOME": str(olane_home)}}
    await asyncio.gather(*map(host.start, mcp_nodes({"mcpServers": {"a": entry, "b": entry}})))
    assert await host.use("o://a", "shout", {"words": "é"}) == "É"
    outcome = await host.use("o://b", "mcp_intent", {"intent": '[[["pay", {}]]]'})
    assert outcome["status"] == "waiting"
    async with Host(adopt=False) as owner:
        lane = await owner.lanes.load(outcome["id"])
        await lane.approve()
        assert (await lane.wait()).result == "Done."


@pytest.mark.outside
@pytest.mark.parametrize("how", ["end of input", signal.SIGTERM, signal.SIGINT], ids=str)
def test_the_command_writes_only_the_protocol_and_ends_cleanly(serve, how):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(serve, text=True, **pipes) as process:
        hello = {"protocolVersion": "2024-11-05", "capabilities": {}}
        hello["clientInfo"] = {"name": "test", "version": "1"}
        asked = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
        print("not JSON", json.dumps(asked), sep="\n", file=process.stdin, flush=True)
        while (answer := json.loads(process.stdout.readline()))["id"] != 1:
            assert "error" in answer
        assert answer["result"]["serverInfo"]["name"] == "olane"
        process.stdin.close() if how == "end of input" else process.send_signal(how)
        assert process.wait(60) == 0
        assert process.stdout.read() == ""
        assert "Traceback" not in process.stderr.read()
