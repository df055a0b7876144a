"""A turn through each front end at turn 10 and at turn 1,000: CPU, time and bytes sent back.

The application is called as a server would call it, on SQLite, with a model that answers at once.
"""

import asyncio
import json
import statistics
import tempfile
import time

from harness import Targets
from olane import Host, LaneNode
from olane.plugins.frontends import Access, FrontEnd
from olane.testing import FunctionModel

ANSWER = "Here is an answer of about a dozen words, which comes word by word."
SAMPLES = 21
MIDDLES = (10, 1000)


def message(protocol, role, number):
    text = f"Question {number}" if role == "user" else ANSWER
    content = {"parts": [{"type": "text", "text": text}]}
    return {"id": f"{role}-{number}", "role": role} | (
        content if protocol == "ai-sdk" else {"content": text}
    )


async def post(app, body):
    """Returns the response's body."""
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent = []

    async def send(event):
        sent.append(event.get("body", b""))

    headers = [(b"content-type", b"application/json")]
    await app(
        {"type": "http", "method": "POST", "path": "/", "headers": headers}, incoming.get, send
    )
    return b"".join(sent)


async def measure(host, node, protocol):
    """The client posts its whole history with each turn, as both do by default."""
    access = Access(scope="user", by="user", may_approve=True)
    app = FrontEnd(host, node, protocol=protocol, authenticate=lambda _: access)
    histories = {middle: [] for middle in MIDDLES}

    async def take_turn(middle):
        messages = histories[middle]
        number = len(messages) // 2
        messages.append(message(protocol, "user", number))
        thread = f"{protocol}-{middle}"
        fields = {"id": thread, "threadId": thread, "runId": str(number), "messages": messages}
        body = json.dumps(fields).encode()
        cpu = time.process_time()
        wall = time.perf_counter()
        response = await post(app, body)
        figures = time.process_time() - cpu, time.perf_counter() - wall, len(response)
        assert b"word." in response, response
        messages.append(message(protocol, "assistant", number))
        return figures

    for _ in range(MIDDLES[-1] - SAMPLES // 2):
        await take_turn(MIDDLES[-1])
    # The two threads take turns, so that noise falls on both alike.
    samples = {middle: [] for middle in MIDDLES}
    for _ in range(SAMPLES):
        for middle in MIDDLES:
            samples[middle].append(await take_turn(middle))
    return {
        middle: [statistics.median(column) for column in zip(*rows, strict=True)]
        for middle, rows in samples.items()
    }


async def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        async with Host(store=f"sqlite:///{folder}/lanes.db") as host:
            node = await host.start(LaneNode("o://chat", model=FunctionModel(lambda _: ANSWER)))
            for protocol in ("ai-sdk", "ag-ui"):
                found = await measure(host, node, protocol)
                for middle, (cpu, wall, size) in found.items():
                    times = f"{cpu * 1000:.1f} ms of CPU, {wall * 1000:.1f} ms in all"
                    print(f"{protocol}, turn {middle}: {times}, {size} bytes")
                ratio = found[1000][0] / found[10][0]
                targets.at_most(f"{protocol}: CPU of turn 1,000 over turn 10", ratio, 2)
    targets.finish()


if __name__ == "__main__":
    asyncio.run(main())
