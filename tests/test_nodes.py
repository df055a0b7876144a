"""Addresses, the registry, and calls between nodes."""

import asyncio
import contextvars
import sys

import pytest

from helpers import add
from olane import (
    Address,
    Call,
    ErrorCode,
    Host,
    LaneNode,
    Limits,
    Node,
    OlaneError,
    UnknownOutcomeError,
    tool,
)


class Shop(Node):
    """Orders."""

    @tool(read_only=True)
    def order(self, order_id: str, call: Call) -> dict:
        """Look up an order."""
        return {"id": order_id, "caller": call.caller}

    @tool(requires_approval=True)
    async def refund(self) -> str:
        return "refunded"

    def resolve_path(self, path):
        kind, _, key = path.partition("/")
        return ("order", {"order_id": key}) if kind == "orders" else super().resolve_path(path)


async def refusal(awaitable):
    with pytest.raises(OlaneError) as caught:
        await awaitable
    return caught.value


@pytest.mark.parametrize(
    "text", ["o://shop", "o://shop/", "o://leader/shop", "O://leader/leader/shop"]
)
def test_an_address_has_one_spelling(text):
    assert Address(text) == "o://shop"


@pytest.mark.parametrize(
    "text",
    [
        "shop",
        "o://",
        "o://a//b",
        "o://a b",
        "o://a/../b",
        "o://a\n",
        "o://a?x",
        None,
        "o://" + "a" * 2000,
    ],
)
def test_a_malformed_address_is_refused(text):
    with pytest.raises(OlaneError, match="not an address"):
        Address(text)


async def test_every_node_answers_ping_whoami_and_handshake(host):
    await host.start(Shop("o://shop"))

    assert await host.use("o://shop", "ping") == {"message": "pong"}
    who = {"address": "o://shop", "description": "Orders.", "tools": ["order", "refund"]}
    assert await host.use("o://leader/shop") == who
    shake = await host.use("o://shop", "handshake", {"intent": "Discover capabilities"})
    assert shake["tools"] == ["ping", "whoami", "handshake", "order", "refund"]
    assert shake["methods"]["order"]["readOnly"] is True
    assert list(shake["methods"]["order"]["parameters"]["properties"]) == ["order_id"]


async def test_a_tool_sees_its_caller_and_stays_an_ordinary_method(host):
    shop, other = await host.start(Shop("o://shop")), await host.start(Node("o://other"))

    assert (await other.use("o://shop", "order", {"order_id": "A"}))["caller"] == "o://other"
    assert (await host.use("o://shop", "order", {"order_id": "A"}))["caller"] == "o://host"
    assert await shop.refund() == await host.use("o://shop", "refund") == "refunded"


async def test_the_longest_name_wins_and_its_node_resolves_the_rest(host):
    await host.start(Shop("o://shop"))
    await host.start(Node("o://shop/maths", tools=[add]))

    assert await host.use("o://shop/maths/add", params={"a": 1, "b": 0}) == 1
    assert (await host.use("o://leader/shop/orders/A17"))["id"] == "A17"
    assert await host.use("o://shop/refund") == "refunded"
    assert "stands for the method 'order'" in str(
        await refusal(host.use("o://shop/orders/A17", "refund"))
    )
    assert (await refusal(host.use("o://shopping"))).code == ErrorCode.NOT_FOUND


async def test_mistakes_are_named_with_near_matches(host):
    await host.start(Shop("o://shop"))

    assert str(await refusal(host.use("o://shpo"))) == "No node at o://shpo. Did you mean o://shop?"
    assert "Did you mean o://shop?" in str(await refusal(host.use("o://SHOP")))
    assert "Did you mean order?" in str(await refusal(host.use("o://shop", "orders")))
    assert "not JSON" in str(await refusal(host.use("o://shop", "order", {"order_id": object()})))


async def test_request_returns_the_envelope_for_a_result_and_for_an_error(host):
    await host.start(Node("o://maths", tools=[add]))
    good = await host.request("o://maths", "add", {"a": 0, "b": 0})
    bad = await host.request("o://maths", "add", {"a": 0})

    assert (good["jsonrpc"], good["result"]) == ("2.0", {"success": True, "data": 0})
    error = {"code": 4006, "message": "add(): 'b' is missing.", "details": None}
    assert bad["result"] == {"success": False, "error": error}
    assert good["id"] != bad["id"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "error",
    [KeyError("k"), SystemExit(2), asyncio.CancelledError(), StopIteration(), TimeoutError()],
    ids=repr,
)
async def test_whatever_a_tool_raises_becomes_an_error_for_its_caller(host, error, is_async):
    def fail():
        raise error

    async def fail_later():
        raise error

    await host.start(
        Node("o://n", tools=[tool(fail_later if is_async else fail, name="fail", timeout=60)])
    )
    found = await refusal(host.use("o://n", "fail"))
    assert found.code == ErrorCode.UNKNOWN
    assert type(error).__name__ in str(found)


async def test_a_tool_s_error_loses_the_secrets_of_the_environment_and_of_urls(host, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "key-0123456789")

    def fail():
        raise ConnectionError("GET https://me:hunter2@example.com/?key=key-0123456789")

    await host.start(Node("o://n", tools=[fail]))
    expected = "ConnectionError: GET https://me:[password]@example.com/?key=[SHOP_API_KEY]"
    assert str(await refusal(host.use("o://n", "fail"))) == expected


@pytest.mark.parametrize("read_only", [False, True])
async def test_a_timeout_is_an_unknown_outcome_unless_the_tool_only_reads(host, read_only):
    async def slow():
        await asyncio.Event().wait()

    await host.start(Node("o://n", tools=[tool(slow, timeout=0.01, read_only=read_only)]))
    error = await refusal(host.use("o://n", "slow"))
    assert (error.code, isinstance(error, UnknownOutcomeError)) == (
        ErrorCode.TIMEOUT,
        not read_only,
    )


async def test_a_synchronous_tool_sees_its_caller_s_context_variables(host):
    user = contextvars.ContextVar("user")
    await host.start(Node("o://n", tools=[tool(lambda: user.get(), name="who")]))
    user.set("me")
    assert await host.use("o://n", "who") == "me"


async def test_a_result_may_reach_its_limit_and_not_pass_it():
    async with Host(store="memory:", limits=Limits(result_bytes=12)) as host:
        await host.start(Node("o://n", tools=[tool(lambda text: text, name="echo")]))
        assert await host.use("o://n", "echo", {"text": "é" * 5}) == "é" * 5
        assert "Limits.result_bytes" in str(
            await refusal(host.use("o://n", "echo", {"text": "é" * 6}))
        )


@pytest.mark.parametrize(
    ("base", "name"), [(Node, "use"), (Node, "ping"), (Node, "address"), (LaneNode, "run")]
)
def test_a_tool_that_would_shadow_a_member_is_an_error(base, name):
    with pytest.raises(TypeError, match=f"Bad.{name} would shadow"):
        type("Bad", (base,), {name: tool(lambda self: None, name=name)})


def test_two_tools_of_one_name_are_an_error():
    with pytest.raises(TypeError, match="two tools named 'add'"):
        Node("o://n", tools=[add, add])


async def test_lane_node_is_a_mixin_and_an_override_keeps_its_flags(host):
    class Agent(LaneNode, Shop):
        async def refund(self) -> str:
            return "twice " + await super().refund()

        @staticmethod
        @tool
        def version():
            return sys.version

    agent = await host.start(Agent("o://agent"))
    methods = (await host.use("o://agent", "handshake"))["methods"]

    assert {"intent", "replay", "order"} < set(methods)
    assert methods["refund"]["requiresApproval"]
    assert await host.use("o://agent", "refund") == "twice refunded"
    assert await host.use("o://agent", "version") == sys.version
    assert (await agent.run("Go.")).result == "Done."


async def test_an_address_has_one_owner_and_a_stopped_node_frees_it(host):
    first = await host.start(Shop("o://shop"))
    assert "both Shop and Node" in str(await refusal(host.start(Node("o://leader/shop"))))

    await host.stop(first)
    assert "not running" in str(await refusal(first.use("o://lane", "ping")))
    await host.start(Node("o://shop"))
    assert (await host.use("o://shop"))["tools"] == []


async def test_nodes_are_told_of_their_start_and_stop_in_nested_order():
    seen = []

    class Noting(Node):
        async def on_start(self):
            seen.append(f"+{self.address.path}")

        async def on_stop(self):
            seen.append(f"-{self.address.path}")

    async with Host(store="memory:") as host:
        await host.start(Noting("o://a"))
        await host.start(Noting("o://b"))
    assert seen == ["+a", "+b", "-b", "-a"]
