import asyncio
import os
from types import SimpleNamespace

import pytest
from agents_support import OLANE, until
from attrs import evolve

mcp = pytest.importorskip("mcp")


def client(home, **environment):
    """As Codex starts it: the home is an argument, since the environment is not passed on."""
    arguments = ["agents", "mcp", "--home", str(home)]
    return mcp.Client(mcp.StdioServerParameters(command=OLANE, args=arguments, env=environment))


async def call(server, tool, thread=None, fails=False, **arguments):
    result = await server.call_tool(tool, arguments, meta=thread and {"threadId": thread})
    assert result.is_error is fails, result
    return result.content[0].text


async def test_two_codex_sessions_talk_through_one_server(broker, session, olane_home):
    one, two = session("codex", "one"), session("codex", "two")
    async with client(olane_home) as server:
        names = [tool.name for tool in (await server.list_tools()).tools]
        assert " ".join(names) == "list send reply ask inbox read acknowledge delegate"
        listed = await call(server, "list", "one")
        assert listed.startswith(f"You are {one.view.name} ")
        assert f"{two.view.name}: idle" in listed

        asking = asyncio.create_task(call(server, "ask", "one", to=two.view.name, text="Port?"))
        (question,) = await asyncio.to_thread(until, lambda: broker.inbox("two"))
        assert "waiting for your reply:\n> Port?" in await call(server, "inbox", "two")
        await call(server, "reply", "two", id=question.id, text='{"port": 8042}')
        assert '> {"port": 8042}' in await asking
        assert (one.fire("PostToolUse"), one.view.unread) == ("", 0)

        for _ in range(2):
            assert "next prompt" in await call(server, "send", "one", to="two", text="Hi", id="m1")
        assert "is queued" in await call(server, "read", "one", id="m1")
        assert "> Hi" in await call(server, "read", "two", id="m1")
        assert "is shown" in await call(server, "read", "one", id="m1")
        await call(server, "acknowledge", "two", ids=["m1"])
        assert "is acknowledged" in await call(server, "read", "one", id="m1")

        assert two.view.name in await call(server, "send", "one", to="all", text="News")
        assert "No reply yet" in await call(server, "ask", "one", to="bob", text="Hm?", seconds=0)
        assert "Did you mean bob" in await call(server, "send", "one", True, to="bobb", text="Hi")
        assert "No mail" in await call(server, "inbox", "without-hooks")
        assert broker.send("ann", "without-hooks", "Hi").expect == "when_read"


async def test_the_server_follows_its_claude_through_clear_and_resume(broker, session, olane_home):
    other = session(id="resumed")
    other.fire("SessionEnd")
    first = evolve(other, id="first", process=SimpleNamespace(pid=os.getpid()))
    first.fire("SessionStart", source="startup")
    name = first.view.name
    async with client(olane_home, CLAUDE_CODE_SESSION_ID="first") as server:
        cleared = evolve(first, id="cleared")
        cleared.fire("SessionStart", source="clear")
        assert f"You are {name} " in await call(server, "list")
        cleared.fire("SessionEnd", reason="resume")
        evolve(first, id="resumed").fire("SessionStart", source="resume")
        assert f"You are {other.view.name} " in await call(server, "list")
