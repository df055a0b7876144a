"""The same jobs through the library, another process, MCP and the command line, at two sizes.

It needs the extra `mcp`. Nothing may grow faster than its job.
"""

import asyncio
import json
import os
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from mcp import Client, StdioServerParameters

import workshop
from harness import Targets
from olane import Host
from olane.plugins.transports.zeromq.leader import Leader

OLANE = [sys.executable, "-m", "olane.plugins.cli"]
SERVE = ["serve", workshop.__file__, "--model", "workshop"]
SHOP = "o://workshop"


async def command_line(method, params):
    words = ["use", SHOP, method, json.dumps(params)]
    if method == "intent":
        words = ["run", params["intent"], "--tools", workshop.__file__, "--model", "workshop"]
    child = await asyncio.create_subprocess_exec(
        *OLANE, *words, "--json", stdout=asyncio.subprocess.PIPE
    )
    return json.loads((await child.communicate())[0])


async def open_interfaces(stack):
    """Each is an async function of a method of the workshop and its parameters."""
    enter = stack.enter_async_context
    local = await enter(Host(model=workshop.MODEL, adopt=False))
    await local.start(workshop.shop)
    await enter(Leader())
    server = await asyncio.create_subprocess_exec(*OLANE, *SERVE, stdout=asyncio.subprocess.PIPE)
    stack.push_async_callback(server.wait)
    stack.callback(server.terminate)
    await server.stdout.readline()
    remote = await enter(Host(transport="ipc", store="memory:"))
    mcp = StdioServerParameters(
        command=OLANE[0], args=[*OLANE[1:], *SERVE, "--mcp"], env=dict(os.environ)
    )
    client = await enter(Client(mcp))

    async def through_mcp(method, params):
        return json.loads((await client.call_tool(method, params)).content[0].text)

    calls = {
        "Library": partial(local.use, SHOP),
        "Remote": partial(remote.use, SHOP),
        "MCP": through_mcp,
        "Command": command_line,
    }
    return calls, {"Library": local, "Remote": remote}


async def sync_calls(call, count):
    for number in range(count):
        assert await call("double", {"number": number}) == 2 * number


async def large_result(call, megabytes):
    assert len(await call("rows", {"count": megabytes * 10_000})) == megabytes * 10_000


async def lane(call, rounds):
    assert (await call("intent", {"intent": f"rounds {rounds}"}))["result"] == "Done."


async def replay(call, rounds):
    """Reads back the lane that `lane` ran."""
    async with Host(adopt=False) as host:
        cid = next(i.cid for i in await host.lanes.list() if i.intent == f"rounds {rounds}")
    began = time.perf_counter()
    assert (await call("replay", {"cid": cid}))["cycles"] == 2 * rounds + 1
    return time.perf_counter() - began


async def streamed_lane(host, rounds):
    running = await host.lanes.submit(f"rounds {rounds}", SHOP)
    assert sum([event.type == "result" async for event in running]) == rounds


async def streamed_words(host, words):
    running = await host.lanes.submit(f"words {words}", SHOP)
    events = [event async for event in running]
    assert len(events) > 5
    assert len(running.result.split()) == words


async def main():
    growth = {}
    async with AsyncExitStack() as stack:
        calls, hosts = await open_interfaces(stack)
        for call in calls.values():
            await lane(call, 1)  # so that first imports are not counted
        held_open = {name: calls[name] for name in ("Library", "Remote", "MCP")}
        for title, job, size, interfaces in [
            ("Calls of a sync tool", sync_calls, 100, held_open),
            ("Megabytes of result", large_result, 2, calls),
            ("Rounds of an intent", lane, 100, calls),
            ("Rounds replayed", replay, 100, {k: v for k, v in calls.items() if k != "MCP"}),
            ("Rounds streamed", streamed_lane, 100, hosts),
            ("Words streamed", streamed_words, 1000, hosts),
        ]:
            print(f"{title:<24}{size:>11,}{size * 10:>11,}")
            for name, interface in interfaces.items():
                seconds = []
                for each in (size, size * 10):
                    began = time.perf_counter()
                    seconds.append(await job(interface, each) or time.perf_counter() - began)
                print(f"  {name:<22}" + "".join(f"{s * 1e3:>8,.0f} ms" for s in seconds))
                # Times of a few milliseconds are mostly noise, so they count as 20 ms.
                growth[f"{title}, {name}"] = seconds[1] / max(seconds[0], 0.02)
    targets, worst = Targets(), max(growth, key=growth.get)
    targets.at_most(f"The worst growth for ten times the size ({worst})", growth[worst], 15)
    return targets


with tempfile.TemporaryDirectory() as folder:
    os.environ |= {"OLANE_HOME": folder, "MAX_CYCLES": "10000"}
    os.chdir(Path(folder))
    asyncio.run(main()).finish()
