"""Turn 1,000 of a thread beside turn 10: the CPU, and the reads of the store.

The model ignores its prompt and has room for all of it, so no summary shortens the thread.
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from harness import Targets
from olane import Host, LaneNode, Model
from olane.records import Reply

READS = ("read", "read_shared", "info", "lanes", "signals")
THREADS = 15


class Brief(Model):
    name = "brief"
    context_tokens = 10**9
    messages = 0

    async def reply(self, conversation, emit):
        self.messages = len(conversation.messages)
        return Reply("An answer of about the usual length for a short exchange. " * 3)


async def take_turn(host, thread):
    return await host.lanes.run("And what about the next one?", "o://chat", thread=thread)


async def measure(host, model, thread, turn):
    reads = []
    for name in READS:
        method = getattr(host.store, name)
        setattr(host.store, name, lambda *given, method=method: reads.append(1) or method(*given))
    began = time.process_time()
    await take_turn(host, thread)
    spent = time.process_time() - began
    for name in READS:
        delattr(host.store, name)
    if model.messages != 2 * turn - 1:
        raise SystemExit(f"Turn {turn} was shown {model.messages} messages.")
    return spent * 1000, len(reads)


async def costs(path, turn):
    """The medians over several threads: in the host that ran the last turn, and in another."""
    model = Brief()
    warm, cold = [], []
    async with Host(store=f"sqlite:///{path}", model=model, adopt=False) as host:
        await host.start(LaneNode("o://chat"))
        for thread in map(str, range(THREADS)):
            for _ in range(turn - 1):
                await take_turn(host, thread)
            warm.append(await measure(host, model, thread, turn))
    async with Host(store=f"sqlite:///{path}", model=model, adopt=False) as host:
        await host.start(LaneNode("o://chat"))
        await take_turn(host, "warm-up")
        for thread in map(str, range(THREADS)):
            cold.append(await measure(host, model, thread, turn + 1))
    return [
        [statistics.median(column) for column in zip(*rows, strict=True)] for rows in (warm, cold)
    ]


with tempfile.TemporaryDirectory() as folder:
    early, late = (asyncio.run(costs(Path(folder, f"{turn}.db"), turn)) for turn in (10, 1000))
targets = Targets()
for where, first, last in zip(("the same host", "another host"), early, late, strict=True):
    print(
        f"In {where}: {first[0]:.2f} ms and {first[1]} reads, then {last[0]:.2f} ms and {last[1]}"
    )
    targets.at_most(f"CPU in {where}, turn 1,000 against 10", last[0] / first[0], 2)
    targets.at_most(f"Reads in {where}, turn 1,000 against 10", last[1] / first[1], 2)
targets.finish()
