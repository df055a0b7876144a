"""`use()` between processes, beside a bare blocking ZeroMQ echo, and how soon a death shows."""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import zmq

from harness import Targets
from olane import Host, UnknownOutcomeError
from olane.plugins.transports.zeromq.leader import Leader

TEXT, CALLS, WINDOW, TURNS = "x" * 300, 3000, 100, 7
ECHO = """
import sys, zmq
socket = zmq.Context().socket(zmq.ROUTER)
socket.bind(sys.argv[1])
print(flush=True)
while True:
    socket.send_multipart(socket.recv_multipart())
"""
NODE = """
import asyncio, olane

async def echo(text: str) -> str:
    return text

async def hang() -> None:
    await asyncio.Event().wait()

async def main():
    async with olane.Host(transport="ipc", store="memory:") as host:
        await host.start(olane.Node("o://echo", tools=[echo, hang]))
        print(flush=True)
        await hang()

asyncio.run(main())
"""


@contextmanager
def child(*words):
    with subprocess.Popen([sys.executable, "-c", *words], stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def bare(socket, window):
    data, began = TEXT.encode(), time.perf_counter()
    for number in range(CALLS + window):
        if number >= window and socket.recv() != data:
            raise SystemExit("The echo is wrong.")
        if number < CALLS:
            socket.send(data)
    return (time.perf_counter() - began) / CALLS


async def ours(host, window):
    async def caller():
        for _ in range(CALLS // window):
            if await host.use("o://echo", "echo", {"text": TEXT}) != TEXT:
                raise SystemExit("The echo is wrong.")

    began = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(window)))
    return (time.perf_counter() - began) / CALLS


async def death(host, node):
    calling = asyncio.create_task(host.use("o://echo", "hang"))
    await asyncio.sleep(0.1)
    began = time.perf_counter()
    node.kill()
    await asyncio.wait([calling])
    if not isinstance(calling.exception(), UnknownOutcomeError):
        raise SystemExit("The death gave no unknown outcome.")
    return time.perf_counter() - began


async def main(folder):
    os.environ["OLANE_HOME"], endpoint = folder, f"ipc://{folder}/echo"
    async with Leader(), Host(transport="ipc", store="memory:") as host:
        with (
            child(ECHO, endpoint) as echo,
            child(NODE) as node,
            zmq.Context().socket(zmq.DEALER) as socket,
        ):
            for process in (echo, node):
                await asyncio.to_thread(process.stdout.readline)
            socket.connect(endpoint)
            samples = [
                (
                    bare(socket, 1),
                    await ours(host, 1),
                    bare(socket, WINDOW),
                    await ours(host, WINDOW),
                )
                for _ in range(TURNS)
            ]
            heard = await death(host, node)
    floor, trip, floor_each, each = map(statistics.median, zip(*samples, strict=True))
    print(f"A bare echo  {floor * 1e6:6.0f} µs a round trip, {1 / floor_each:8,.0f}/s pipelined")
    print(f"use()        {trip * 1e6:6.0f} µs a round trip, {1 / each:8,.0f}/s pipelined")
    targets = Targets()
    targets.at_most("The round trip, against the echo", trip / floor, 3)
    targets.at_least("The pipelined rate, against the echo", floor_each / each, 0.25)
    targets.at_most("Milliseconds to hear of a killed peer", heard * 1e3, 1000)
    targets.finish()


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(folder))
