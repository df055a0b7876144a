"""MCP servers as child processes, however they behave."""

import asyncio
import json
import logging
import os
import shlex
import signal
import sys

import psutil
import pytest
from mcp_support import SCRIPTED, SECRET, Unruly

import olane
import terminal
from helpers import answers, until
from olane import ErrorCode, Host, LaneNode, LaneStatus, Limits, OlaneError, UnknownOutcomeError
from olane.plugins.mcp import mcp_nodes
from olane.plugins.policy import PatternPolicy
from olane.testing import ScriptedModel

pytest.importorskip("mcp")


@pytest.fixture
def server(tmp_path):
    return Unruly(tmp_path)


async def test_every_page_of_tools_becomes_the_node(host, server):
    """The server's own `ping` does not hide ours, and asks like any other side effect."""
    await server.start(host)
    about = await host.use("o://s", "handshake")
    assert about["description"] == "Be careful."
    gated = {name for name, method in about["methods"].items() if method["requiresApproval"]}
    assert gated == {"write", "mcp_ping"}
    assert about["methods"]["read"]["readOnly"]
    assert await host.use("o://s", "ping") == {"message": "pong"}
    assert await host.use("o://s", "mcp_ping") == "done"
    assert server.calls == ["ping"]


async def test_a_server_that_has_only_the_newest_handshake_works_too(host, server):
    await server.start(host, "modern")
    assert await host.use("o://s", "read") == "done"
    assert len(server.living) == 1


async def test_tools_that_cannot_be_used_are_named_and_left_out(host, server, caplog):
    await server.start(host, "bad-tools")
    assert (await host.use("o://s"))["tools"] == ["read", "write", "mcp_ping"]
    assert "'odd': the schema is not valid" in caplog.text
    assert "'twin': another tool has its name" in caplog.text


async def test_a_side_effect_waits_for_approval_and_a_read_does_not(host, server, play):
    await server.start(host)
    lane = await play([[("read", {})], [("write", {})], "Done."], reach=["o://s"])
    assert [wait.kind for wait in lane.waiting_on] == ["approval"]
    assert server.calls == ["read"]
    await lane.approve()
    assert (await lane.wait()).result == "Done."
    assert server.calls == ["read", "write"]


async def test_a_policy_can_allow_it(server):
    model, policy = ScriptedModel([[("write", {})], "Done."]), PatternPolicy(allow="o://s/write")
    async with Host(store="memory:", model=model, plugins=[policy]) as host:
        await server.start(host)
        assert (await (await host.start(LaneNode("o://agent"))).run("Write.")).result == "Done."
    assert server.calls == ["write"]


def test_the_one_line_run_takes_the_nodes_and_can_take_them_again(server):
    nodes, turns = mcp_nodes(server.file()), [[("read", {"words": "hi"})], "Done."]
    for _ in range(2):
        assert answers(olane.run("Read.", tools=nodes, model=ScriptedModel(turns))) == ["hi"]
    assert (len(server.pids), server.living) == (2, [])


async def test_bad_arguments_are_not_sent(host, server):
    await server.start(host)
    with pytest.raises(OlaneError) as raised:
        await host.use("o://s", "write", {"size": "1"})
    assert (raised.value.code, server.calls) == (ErrorCode.INVALID_PARAMETERS, [])


async def test_results_keep_their_form(host, server):
    await server.start(host)
    text, image = (
        {"type": "text", "text": "a"},
        {"type": "image", "data": "AA==", "mimeType": "x/y"},
    )
    for result, value in [
        ({"content": []}, ""),
        ({"content": [text, text]}, "a\na"),
        ({"content": [text], "structuredContent": {"n": 2**70}}, {"n": 2**70}),
        ({"content": [text, image]}, {"content": [text, image]}),
    ]:
        assert await host.use("o://s", "read", {"do": "give", "result": result}) == value
    assert await host.use("o://s", "read", {"do": "half"}) == "cut \\ud83d"
    assert await host.use("o://s", "read", {"words": "\ud83d"}) == "\\ud83d"


async def test_a_failure_that_the_server_reports_is_no_unknown_outcome(host, server):
    await server.start(host)
    for do in ("fail", "raise"):
        with pytest.raises(OlaneError, match=r"\[API_TOKEN\] is wrong") as raised:
            await host.use("o://s", "write", {"do": do})
        assert not isinstance(raised.value, UnknownOutcomeError)


async def test_an_answer_that_is_not_mcp_leaves_the_outcome_unknown(host, server):
    await server.start(host)
    with pytest.raises(UnknownOutcomeError, match="not MCP: content"):
        await host.use("o://s", "write", {"do": "give", "result": {"content": 1}})


async def test_a_death_during_a_read_is_a_tool_error_and_the_server_starts_again(
    host, server, play
):
    await server.start(host)
    lane = await play([[("read", {"do": "die"})], [("read", {})], "Done."], reach=["o://s"])
    assert "exited with status 7. Its last words: cannot go on with [API_TOKEN]" in answers(lane)[0]
    assert answers(lane)[1] == "done"


@pytest.mark.parametrize(("do", "why"), [("die", "status 7"), ("stall", "timeoutSeconds")])
async def test_a_side_effect_with_no_answer_makes_the_lane_wait(host, server, play, do, why):
    """It is not sent again, though the server calls it idempotent."""
    await server.start(host, timeoutSeconds=0.3 if do == "stall" else 60)
    lane = await play([[("write", {"do": do})], "Done."], reach=["o://s"])
    await lane.approve()
    (wait,) = (await lane.wait()).waiting_on
    assert (wait.kind, why in wait.question) == ("outcome", True)
    await lane.resolve(result="written")
    assert (await lane.wait()).status is LaneStatus.COMPLETED
    await until(lambda: server.calls)
    assert server.calls == ["write"]


async def test_a_server_that_died_while_idle_starts_once_for_many_calls(host, server):
    node = await server.start(host)
    os.kill(server.pids[0], signal.SIGKILL)
    await until(lambda: node._connections[-1].is_over)
    calls = (host.use("o://s", "write", {"words": str(number)}) for number in range(20))
    assert await asyncio.gather(*calls) == [str(number) for number in range(20)]
    assert len(server.pids) == 2


async def test_a_tool_that_is_no_longer_read_only_after_a_restart_is_not_called(host, server):
    await server.start(host)
    server.config("changed")
    for why in ("status 7", "no read-only read"):
        with pytest.raises(OlaneError, match=why):
            await host.use("o://s", "read", {"do": "die"})
    assert server.calls == ["read"]


async def test_the_child_of_a_dead_server_neither_holds_the_call_nor_stays(host, server):
    await server.start(host)
    await host.use("o://s", "write", {"do": "child"})
    with pytest.raises(UnknownOutcomeError, match="status 7"):
        await host.use("o://s", "write", {"do": "die"})
    await until(lambda: not server.living)


async def test_a_server_that_ignores_end_of_input_and_sigterm_ends_with_its_node(host, server):
    before = psutil.Process().children()
    node = await server.start(host, "stubborn")
    await host.use("o://s", "write", {"do": "child"})
    assert len(server.living) == 2
    await host.stop(node)
    assert server.pids[0] not in server.living
    await until(lambda: not server.living)  # its child may still be dying of the SIGKILL
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.outside
async def test_it_ends_too_when_its_host_is_killed(server, tmp_path):
    (tools := tmp_path / "tools.py").write_text(SCRIPTED)
    turns = json.dumps([[["read", {"do": "child"}]], [["read", {"do": "stall"}]]])
    words = ["run", turns, "--model", "script", "--tools", tools, "--mcp", server.file("stubborn")]
    process = await asyncio.create_subprocess_exec(*terminal.COMMAND, *words)
    await until(lambda: len(server.calls) == 2)
    assert len(server.living) == 2
    process.kill()
    await process.wait()
    await until(lambda: not server.living)


@pytest.mark.outside
async def test_a_frozen_server_holds_neither_a_large_call_nor_the_stop(host, server):
    node = await server.start(host, timeoutSeconds=0.3)
    os.kill(server.pids[0], signal.SIGSTOP)
    with pytest.raises(UnknownOutcomeError, match="timeoutSeconds"):
        await host.use("o://s", "write", {"words": "x" * 5_000_000})
    await host.stop(node)
    assert server.living == []


async def test_a_line_of_5_mb_is_a_result(host, server, play):
    await server.start(host)
    big = {"do": "big", "size": 5_000_000}
    assert await host.use("o://s", "read", big | {"words": "y" * 5_000_000}) == "x" * 5_000_000
    assert (await play([[("read", big)], "Done."], reach=["o://s"])).result == "Done."


async def test_a_line_over_the_limit_is_an_error_that_names_it(host, server):
    await server.start(host, limits=Limits(result_bytes=100_000))
    with pytest.raises(OlaneError, match=r"over 100,000 bytes \(Limits.result_bytes\)"):
        await host.use("o://s", "read", {"do": "big", "size": 1_000_000})
    assert await host.use("o://s", "read") == "done"


@pytest.mark.parametrize(
    ("faults", "settings", "why"),
    [
        (["stillborn"], {}, r"status 7. Its last words: cannot go on with \[API_TOKEN\]$"),
        (["mute"], {"startupSeconds": 0.3}, r"within 0.3 s \(startupSeconds\)"),
        ([], {"command": "no-such-program -y"}, "No such file.*Arguments belong in 'args'"),
        ([], {"cwd": "/no/such/folder"}, "Its cwd '/no/such/folder': No such file"),
    ],
)
async def test_a_server_that_does_not_start_says_why(host, server, faults, settings, why):
    with pytest.raises(OlaneError, match=f"The MCP server 's' did not start.*{why}"):
        await server.start(host, *faults, **settings)
    assert ("o://s" in host.nodes, server.living) == (False, [])


async def test_a_start_that_is_cancelled_leaves_no_process(host, server):
    starting = asyncio.create_task(server.start(host, "mute"))
    await until(lambda: server.pids)
    starting.cancel()
    await asyncio.wait([starting])
    assert server.living == []


async def test_a_server_gets_only_the_environment_that_it_is_given(host, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "ours-alone")
    monkeypatch.setenv("CHOSEN", "passed-on")
    env = {"A": "${CHOSEN}", "B": "${CHOSEN}!", "DEBUG": 1, "MODE": "production"}
    await server.start(host, env=env, notSecret=["MODE"])
    seen = json.loads(await host.use("o://s", "read", {"do": "env"}))
    assert [seen[name] for name in env] == ["[A]", "[B]", "1", "production"]
    assert not {"ANTHROPIC_API_KEY", "CHOSEN", "OLANE_HOME"} & set(seen)


async def test_a_secret_that_the_server_repeats_reaches_no_journal_or_log(
    server, olane_home, caplog, capfd
):
    caplog.set_level(logging.DEBUG)
    turns = [[("read", {"do": do})] for do in ("env", "fail", "raise", "noise", "die")]
    async with Host(model=ScriptedModel([*turns, "Done."])) as host:
        await server.start(host)
        lane = await (await host.start(LaneNode("o://agent"))).run("Look.")
    assert answers(lane)[3] == "done"
    stored = b"".join(path.read_bytes() for path in olane_home.rglob("*") if path.is_file())
    for text in (stored.decode("latin-1"), caplog.text):
        assert "[API_TOKEN]" in text
        assert SECRET[-6:] not in text
    assert capfd.readouterr() == ("", "")


@pytest.mark.outside
def test_the_commands_that_run_prints_go_on_with_the_servers(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OLANE_MODEL", "script")
    (tools := tmp_path / "tools.py").write_text(SCRIPTED)
    loading = ["--tools", tools, "--mcp", server.file()]
    turns = json.dumps([[["read", {}]], [["write", {}]]])
    printed = terminal.olane("run", turns, *loading, status=3).stderr.splitlines()
    approve, _, resume = (shlex.split(line)[1:] for line in printed if line.startswith("    olane"))
    terminal.olane(*approve)
    assert "o://s" in terminal.olane(*resume[:-2], status=1).stderr
    assert terminal.olane(*resume).stdout == "Done.\n"
    assert "2 calls gave the same" in terminal.olane("rerun", resume[1], *loading, "--yes").stdout
    assert (server.calls, server.living) == (["read", "write"] * 2, [])


@pytest.mark.outside
def test_one_server_that_fails_stops_the_command_and_the_others(server, tmp_path):
    config = server.config("mute")
    config["mcpServers"]["bad"] = {"command": sys.executable, "args": ["-m", "no_such_module"]}
    (path := tmp_path / "mcp.json").write_text(json.dumps(config))
    said = terminal.olane("run", "Hello.", "--mcp", path, status=1).stderr
    assert "'bad' did not start" in said
    assert "No module named no_such_module" in said
    assert server.living == []
