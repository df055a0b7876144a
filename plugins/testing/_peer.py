"""The far side of the transport suite: `python -m olane.testing._peer TRANSPORT STORE`."""

import asyncio
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from olane import (
    Call,
    Conversation,
    ErrorCode,
    File,
    Host,
    LaneNode,
    Node,
    OlaneError,
    tool,
    workflow,
)
from olane.kit import from_json
from olane.records import Notice, Reply
from olane.testing._models import FunctionModel

PNG = b"\x89PNG\r\n\x1a\n"


async def _play(host: Host, conversation: Conversation) -> Any:
    """The intent is the script: a JSON list of turns, where a first null waits for `proceed`."""
    first = conversation.messages[0]
    assert isinstance(first, Notice)
    turns: list[Any] = [*from_json(first.text.rpartition("\n")[2]), "Done."]
    played = sum(isinstance(message, Reply) for message in conversation.messages)
    if turns[0] is None:
        del turns[0]
        await host.use("o://far", "held")
    return turns[played]


def new_host(transport: str | None, store: str, **options: Any) -> Host:
    model = FunctionModel(lambda conversation: _play(host, conversation), name="peer")
    host: Host = Host(
        transport=transport, store=store, model=model, deps=lambda scope: {"for": scope}, **options
    )
    return host


class Far(LaneNode):
    """A node in another process."""

    def __init__(self, address: str = "o://far") -> None:
        super().__init__(address)
        self.log: list[Any] = []
        self._proceeding = asyncio.Event()

    def resolve_path(self, path: str) -> tuple[str, Mapping[str, Any]]:
        kind, _, rest = path.partition("/")
        return ("echo", {"value": rest}) if kind == "items" else super().resolve_path(path)

    @tool(read_only=True)
    async def echo(self, value: Any) -> Any:
        """Return the value."""
        return value

    @tool(read_only=True)
    async def seen(self) -> list[Any]:
        return self.log

    @tool(read_only=True)
    async def context(self, call: Call) -> list[Any]:
        return [call.scope, call.deps, call.idempotency_key]

    @tool(read_only=True)
    async def fail(self, code: int) -> None:
        raise OlaneError("As asked.", ErrorCode(code), {"why": [1]}) if code else KeyError("k")

    @tool
    async def note(self, text: str) -> int:
        self.log.append(text)
        return len(self.log)

    @tool(requires_approval=True)
    async def gated(self) -> str:
        self.log.append("gated")
        return "paid"

    @tool
    async def hang(self) -> None:
        self.log.append("hanging")
        try:
            await asyncio.Event().wait()
        finally:
            self.log.append("stopped")

    @tool(read_only=True)
    async def hang_reading(self) -> None:
        await self.hang()

    @tool(idempotent=True)
    async def errand(self, call: Call) -> list[Any]:
        return [await call.use(self.address, "note", {"text": "once"}), await call.ask("And now?")]

    @tool(read_only=True)
    async def scan(self, size: int) -> File:
        return File(PNG.ljust(size, b"."), "scan.png")

    @tool(read_only=True)
    async def raw(self) -> bytes:
        return PNG

    @workflow
    async def measure(self, size: int, call: Call) -> list[int]:
        """The sizes of a new scan, and of all the lane's files."""
        scan = await call.tool(self.scan, size=size)
        return [len(file.data) for file in (scan, *await call.files())]

    @tool
    async def receive_stream(self, data: dict[str, Any]) -> None:
        self.log.append(data["type"])

    @tool(read_only=True, hidden=True)
    async def held(self) -> None:
        await self._proceeding.wait()

    @tool(hidden=True)
    async def proceed(self) -> None:
        self._proceeding.set()

    @tool
    async def die(self) -> None:
        os._exit(9)

    @tool
    async def freeze(self) -> None:
        time.sleep(600)  # noqa: ASYNC251


async def start_nodes(host: Host) -> None:
    await host.start(Far())
    await host.start(Node("o://far/deeper", tools=[tool(lambda: "deeper", name="which")]))


async def _serve(transport: str, store: str) -> None:
    async with new_host(transport, store) as host:
        await start_nodes(host)
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)  # so that it never outlives its test


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
