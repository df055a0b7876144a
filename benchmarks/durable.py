"""What a durable round takes of CPU and disk, and the event loop while the store is locked.

Each round has a side effect and a 2 kB result. Olane is on its default settings.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import Targets, compare
from olane import Host, LaneNode
from olane.testing import ScriptedModel

LOCK_SECONDS = 2
HOLD_THE_LOCK = f"""
import sqlite3, sys, time
db = sqlite3.connect(sys.argv[1], timeout=60)
db.execute("BEGIN IMMEDIATE")
print(flush=True)
time.sleep({LOCK_SECONDS})
"""


def sync_us(folder):
    """What the disk takes for one small synced write, which no durable round can avoid."""
    samples = []
    with (folder / "probe").open("wb", buffering=0) as file:
        for _ in range(300):
            start = time.perf_counter()
            os.pwrite(file.fileno(), os.urandom(4096), 0)
            getattr(os, "fdatasync", os.fsync)(file.fileno())
            samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6


async def longest_stall(path):
    """The longest gap between 1 ms ticks while ten lanes wait for another process's lock."""

    async def pay() -> str:
        return "paid"

    model = ScriptedModel([[("pay", {})], "Paid."])
    async with Host(store=f"sqlite:///{path}", model=model) as host:
        shop = await host.start(LaneNode("o://shop", tools=[pay]))
        await shop.run("Warm up.")
        holder = await asyncio.create_subprocess_exec(
            sys.executable, "-c", HOLD_THE_LOCK, path, stdout=asyncio.subprocess.PIPE
        )
        await holder.stdout.readline()
        ticks = [time.perf_counter()]
        lanes = asyncio.gather(*(shop.run("Pay.") for _ in range(10)))
        while not lanes.done():
            await asyncio.sleep(0.001)
            ticks.append(time.perf_counter())
        await holder.wait()
    if {lane.result for lane in lanes.result()} != {"Paid."}:
        sys.exit("The lanes did not finish.")
    if ticks[-1] - ticks[0] < LOCK_SECONDS * 0.9:
        sys.exit("The lanes did not wait for the lock.")
    return max(map(float.__sub__, ticks[1:], ticks))


usual = {"durable": True, "padding": 2000}
found = compare(
    {
        "DBOS, async": ("dbos", usual),
        "Olane, async": ("olane", usual),
        "DBOS, sync": ("dbos", usual | {"sync_tool": True}),
        "Olane, sync": ("olane", usual | {"sync_tool": True}),
    }
)
for label, figures in found.items():
    print(
        f"{label:<14}{figures['round_us']:7.0f} µs a round, {figures['cpu_us']:5.0f} µs of CPU, "
        f"{figures['disk_kb']:4.0f} kB for 100 rounds"
    )
with tempfile.TemporaryDirectory() as folder:
    print(f"One synced write takes {sync_us(Path(folder)):.0f} µs on this disk.")
    stall = asyncio.run(longest_stall(Path(folder, "lanes.db")))
print(f"The longest stall under a lock of {LOCK_SECONDS} s was {stall * 1000:.1f} ms.")

ours = found["Olane, async"]
best = {key: min(found[f"DBOS, {way}"][key] for way in ("async", "sync")) for key in ours}
targets = Targets()
targets.at_most("Disk, against DBOS", ours["disk_kb"] / best["disk_kb"], 1)
targets.at_most("The longest stall, as a part of the lock's time", stall / LOCK_SECONDS, 0.02)
targets.finish()
