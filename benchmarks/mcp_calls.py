"""A call through MCP in both directions, beside the bare SDK. It needs the extra `mcp`."""

import asyncio
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from mcp import Client, StdioServerParameters

from harness import Targets
from olane import Host
from olane.plugins.mcp import mcp_nodes

CALLS, TURNS = 300, 9
ECHO = "async def echo(text: str) -> str:\n    return text\n"
SDK_SERVER = f"""
from mcp.server import MCPServer
server = MCPServer("echo", log_level="WARNING")
@server.tool(structured_output=False)
{ECHO}
server.run()
"""
OLANE_TOOLS = f"import olane\n@olane.tool(read_only=True)\n{ECHO}"


async def contestants(stack, folder):
    (folder / "sdk.py").write_text(SDK_SERVER)
    (folder / "tools.py").write_text(OLANE_TOOLS)
    sdk = {"command": sys.executable, "args": [str(folder / "sdk.py")]}
    serve = ["-m", "olane.plugins.cli", "serve", str(folder / "tools.py"), "--mcp"]
    ours = {"command": sys.executable, "args": serve, "env": {"OLANE_HOME": str(folder)}}
    host = await stack.enter_async_context(Host(store="memory:"))
    await host.start(*mcp_nodes({"mcpServers": {"echo": sdk | {"env": {"KEY": "to-look-for"}}}}))

    async def through_sdk(server):
        # The revision of the protocol that Olane's client uses, so that all three speak alike.
        client = Client(StdioServerParameters(**server), mode="legacy")
        await stack.enter_async_context(client)

        async def call(arguments):
            return (await client.call_tool("echo", arguments)).content[0].text

        return call

    return {
        "SDK client, SDK server": await through_sdk(sdk),
        "Olane client, SDK server": partial(host.use, "o://echo", "echo"),
        "SDK client, Olane server": await through_sdk(ours),
    }


async def milliseconds(call, size, calls):
    texts = [str(number).ljust(size, "x") for number in range(calls)]
    started = time.perf_counter()
    answers = [await call({"text": text}) for text in texts]
    elapsed = time.perf_counter() - started
    assert answers == texts
    return elapsed / calls * 1000


async def main():
    targets = Targets()
    async with AsyncExitStack() as stack:
        entries = await contestants(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        for size, calls in ((10, CALLS), (5_000_000, 2)):
            samples = {label: [] for label in entries}
            for _ in range(TURNS):
                for label, call in entries.items():
                    samples[label].append(await milliseconds(call, size, calls))
            medians = {label: statistics.median(times) for label, times in samples.items()}
            for label, median in medians.items():
                print(f"{size:>9,} bytes each way  {label:<25}{median:8.2f} ms")
            bare = medians.pop("SDK client, SDK server")
            for label, median in medians.items():
                targets.at_most(f"{label}, {size:,} bytes, over the bare SDK", median / bare, 1.5)
    return targets


if __name__ == "__main__":
    asyncio.run(main()).finish()
