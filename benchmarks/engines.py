"""What a lane costs on each engine, and from that what 10,000 lanes a minute would need.

A lane has five rounds, each with a side effect and a 2 kB result, and a model that takes 50 ms.
It needs the three distributions under plugins/ installed, and `.ci/install-engines` on PATH.
"""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
from olane_store_postgres.testing import PostgresServer
from olane_temporal.pool import Pool
from olane_temporal.testing import temporal_server
from temporalio.client import Client

from olane import Host, LaneNode, Node
from olane.testing import ScriptedModel

LANES, AT_ONCE, ROUNDS, CALLS = 1000, 100, 5, 5000
WANTED = 10_000 / 60
MODEL = ScriptedModel([*([("pay", {"step": n})] for n in range(ROUNDS)), "Paid."], latency=0.05)
paid, noise = [], random.Random(0)


async def pay(step: int) -> str:
    paid.append(step)
    return noise.randbytes(1000).hex()


def cpu_seconds():
    """Those of this process, and of the servers that it started, by name."""
    spent = Counter(Olane=time.process_time())
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            spent[child.name()] += sum(child.cpu_times()[:4])
    return spent


async def measure(count, once):
    """The milliseconds of CPU that one takes in each program, and how many were done a second."""

    async def repeat(turns):
        for _ in turns:
            await once()

    await once()
    paid.clear()
    turns, before, start = iter(range(count)), cpu_seconds(), time.perf_counter()
    await asyncio.gather(*(repeat(turns) for _ in range(AT_ONCE)))
    rate, spent = count / (time.perf_counter() - start), cpu_seconds() - before
    return {name: seconds * 1000 / count for name, seconds in spent.items()}, rate


async def lanes(label, store, temporal=None):
    async with AsyncExitStack() as stack:
        host = await stack.enter_async_context(Host(store=store, model=MODEL, adopt=not temporal))
        node = await host.start(LaneNode("o://payments", tools=[pay]))
        if temporal:
            client = await Client.connect(temporal)
            await stack.enter_async_context((pool := Pool(host, client)).worker())

        async def once():
            if temporal:
                lane = await pool.submit("Pay.", node)
                await client.get_workflow_handle(f"olane:{lane.id}").result()
            else:
                await (await node.submit("Pay.")).wait()

        cpu, rate = await measure(LANES, once)
        done = await host.lanes.list(status="completed", limit=None)
        if (len(done), Counter(paid)) != (LANES + 1, dict.fromkeys(range(ROUNDS), LANES)):
            sys.exit(f"{label}: the work was not done.")
        kept = (await host.store.usage())["bytes"] / LANES
    print(f"{label}: {rate * 60:,.0f} lanes a minute here, {kept / 1e3:.0f} kB stored for each")
    print(f"  10,000 a minute store {kept * WANTED * 86400 / 1e9:.0f} GB a day")
    for name, ms in cpu.items():
        print(f"  {name:<9}{ms:6.1f} ms of CPU a lane, so {ms * WANTED / 1000:.1f} cores")


def log_written(url):
    """Bytes and syncs of PostgreSQL's write-ahead log. The second needs version 18."""
    time.sleep(1)  # a connection hands its counts in as it ends
    with psycopg.connect(url) as db:
        return db.execute(
            "SELECT pg_current_wal_lsn() - '0/0', sum(fsyncs) FROM pg_stat_io WHERE object = 'wal'"
        ).fetchone()


@contextmanager
def nats_server(folder):
    command = f"nats-server -a 127.0.0.1 -p -1 -l {folder}/log --ports_file_dir {folder}"
    with subprocess.Popen(command.split()) as server:
        try:
            while (
                not (ports := [each.read_text() for each in folder.glob("*.ports")]) or not ports[0]
            ):
                time.sleep(0.05)
            yield json.loads(ports[0])["nats"][0]
        finally:
            server.kill()


async def calls(url):
    async with (
        Host(transport=url, store="memory:") as far,
        Host(transport=url, store="memory:") as near,
    ):
        await far.start(Node("o://payments", tools=[pay]))
        cpu, rate = await measure(CALLS, lambda: near.use("o://payments", "pay", {"step": 0}))
    if len(paid) != CALLS:
        sys.exit("NATS: the work was not done.")
    print(f"NATS, with both ends in one process: {rate:,.0f} calls a second here")
    for name, ms in cpu.items():
        cores = ms * ROUNDS * WANTED / 1000
        print(f"  {name:<12}{ms:6.3f} ms of CPU a call, so {cores:.2f} cores if all are remote")


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(lanes("SQLite", f"sqlite:///{folder}/lanes.db"))
    with nats_server(Path(folder)) as url:
        asyncio.run(calls(url))
with PostgresServer() as server:
    before = log_written(url := server.new_database())
    asyncio.run(lanes("PostgreSQL", url))
    size, syncs = (float(b - a) / LANES for a, b in zip(before, log_written(url), strict=True))
    print(f"  log      {size / 1e3:6.0f} kB a lane, so {size * WANTED / 1e6:.1f} MB a second")
    print(f"  syncs    {syncs:6.2f} a lane, so {syncs * WANTED:.0f} a second")
    with temporal_server() as address:
        asyncio.run(lanes("Temporal and PostgreSQL", server.new_database(), address))
