"""Each feature at a usual size and at ten times that. Nothing may grow faster than its job."""

import asyncio
import gc
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import psutil

from harness import Targets
from olane import Host, LaneNode, Node, tool
from olane.plugins import archive, retention
from olane.plugins.rerun import rerun
from olane.testing import ScriptedModel

timings = {}


@contextmanager
def timed(what):
    gc.collect()
    began = time.perf_counter()
    yield
    timings.setdefault(what, []).append(time.perf_counter() - began)


def command(*words, note=""):
    with timed(f"olane {words[0]}{note}"):
        subprocess.run(
            [Path(sys.executable).with_name("olane"), *words], check=True, capture_output=True
        )


async def agree(call):
    return True


@tool(idempotent=True)
async def step(number: int) -> str:
    return f"{number:0100}"


@tool(requires_approval=True)
async def gated() -> None: ...


def script(*turns):
    model = ScriptedModel([*turns, "Done."])
    model.context_tokens = 10**9
    return model


async def long_lane(steps):
    """A lane of this many steps, which waits for an approval near its end."""
    model = script(
        *([("step", {"number": number})] for number in range(steps // 2)), [("gated", {})]
    )

    async def agent_in(host):
        return await host.start(LaneNode("o://agent", tools=[step, gated]))

    async with Host(model=model) as host:
        with timed("Run and stream a lane"):
            lane = await (await agent_in(host)).submit("Go.", max_cycles=steps + 3)
            events = [event async for event in lane]
    async with Host(model=model, adopt=False) as host:
        await agent_in(host)
        with timed("Resume it"):
            await (await host.lanes.load(lane.id)).approve()
            lane = await host.lanes.resume(lane.id)
        assert lane.result == "Done."
        assert len(events) > steps * 2
        with timed("Verify it"):
            await archive.verify(host, lane.id)
        with timed("Export it"):
            await archive.export_lane(host, lane.id, "lane.car")
        for words in (["show", lane.id], ["view", lane.id, "--out", "lane.html"]):
            command(*words)
        with timed("Rerun it"):
            assert len((await rerun(host, lane.id, confirm=agree)).matched) == steps // 2 + 1
        with timed("Delete it"):
            await retention.delete(host, lane.id, cascade=True)
        with timed("Import it"):
            await archive.import_lanes(host, "lane.car")


async def many_lanes(count):
    """Returns the process's memory after the first thousand, and after all."""
    memory = []
    async with Host(model=script([("step", {"number": 1})])) as host:
        agent = await host.start(LaneNode("o://agent", tools=[step, gated]))
        with timed("Run the lanes, 100 at a time"):
            for number in range(0, count, 100):
                lanes = await asyncio.gather(*(agent.run("Take a step.") for _ in range(100)))
                if number + 100 in (1000, count):
                    gc.collect()
                    memory.append(psutil.Process().memory_info().rss / 2**20)
        with timed("Start one more on a new node"):
            await (await host.start(LaneNode("o://new", tools=[step, gated]))).run(
                "Take a step.", reach=[]
            )
        with timed("List the newest"):
            assert len(await host.lanes.list()) == 100
        with timed("List the waiting"):
            assert not await host.lanes.list(status="waiting")
        with timed("Find one by a prefix"):
            assert await host.lanes.list(prefix=lanes[0].cid[:20], limit=2)
        for words in (["lanes"], ["--help"]):
            command(*words)
        command("--help", note=", again")
        with timed("Prune them"):
            assert len(await retention.prune(host, timedelta(0))) > count
    return memory


async def big_values(megabytes):
    rows = [{"id": number, "text": "x" * 80} for number in range(megabytes * 10_000)]
    tools = [
        tool(lambda: rows, name="rows", read_only=True),
        tool(lambda: "é" * (megabytes * 500_000), name="text"),
    ]
    async with Host() as host:
        agent = await host.start(LaneNode("o://agent", tools=tools))
        for name in ("rows", "text"):
            with timed(f"A result of {name}"):
                lane = await agent.run("Go.", model=ScriptedModel([[(name, {})], "Done."]))
            assert not lane.state.calls["1.1"].result.error


async def many_calls(count):
    async with Host() as host:
        await host.start(
            Node(
                "o://node",
                tools=[step, tool(lambda number: number, name="blocking", read_only=True)],
            )
        )
        agent = await host.start(LaneNode("o://agent"))
        with timed("Sync read-only calls in one turn"):
            await agent.run(
                "Go.", model=script([("blocking", {"number": n}) for n in range(count)])
            )
        with timed("Streaming nine words for each"):
            lane = await agent.submit("Go.", model=script("word " * count * 9))
            assert sum([event.type == "delta" async for event in lane]) > count


def measure(work, sizes):
    outcomes, targets_before = [], set(timings)
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["OLANE_HOME"] = folder
            outcomes.append(asyncio.run(work(size)))
    print(f"\n{work.__name__.replace('_', ' ').capitalize():<40}{sizes[0]:>11,}{sizes[1]:>11,}")
    for what in [what for what in timings if what not in targets_before]:
        print(
            f"  {what:<38}" + "".join(f"{seconds * 1e3:>8,.0f} ms" for seconds in timings[what]),
            flush=True,
        )
    return outcomes


measure(long_lane, (1000, 10_000))
measure(big_values, (6, 60))
measure(many_calls, (100, 1000))
_, (early, late) = measure(many_lanes, (10_000, 100_000))
targets = Targets()
# Times of a few milliseconds are mostly noise, so they count as 20 ms.
growth = {what: large / max(small, 0.02) for what, (small, large) in timings.items()}
worst = max(growth, key=growth.get)
targets.at_most(f"The worst growth for ten times the size ({worst})", growth[worst], 15)
targets.at_most(
    f"Memory after 100,000 lanes against 1,000 ({late:.0f} MB, {early:.0f} MB)", late / early, 1.1
)
targets.finish()
