"""What a large or busy SQLite store costs: a delete, a poll, and streaming other hosts' lanes."""

import asyncio
import hashlib
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

from attrs import evolve

from harness import Targets
from olane import Host, LaneNode, LaneStatus, tool
from olane.kit import CANCEL, Batch, LaneInfo, now_ms
from olane.plugins.retention import delete
from olane.testing import ScriptedModel

NODE = "o://shop"
STORE_BYTES = 10**9
DELETES = 3
STREAMS = 1000
ROUNDS = 6
ROUND_SECONDS = 3  # about what a model takes for a short reply
MARK = "only-this-lane-says"


def made_up(lane, status, position=0, data=b""):
    info = LaneInfo(id=lane, node=NODE, intent=lane, status=status, cid=lane, created=1, updated=1)
    block = hashlib.sha256(data).digest(), data
    return Batch(lane, position, [block], {}, None if position else info)


@asynccontextmanager
async def in_another_process(main, *arguments):
    """Run `async def main(pipe, *arguments)`, which first says that it is ready."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(main, theirs, *arguments))
    process.start()
    theirs.close()
    try:
        await asyncio.to_thread(ours.recv)
        yield ours
    finally:
        process.kill()
        process.join()


def serve(main, *arguments):
    asyncio.run(main(*arguments))


# A delete


async def fill(store, size):
    """Lanes of 50 batches, 250 of them side by side, so that they share pages."""
    chance = random.Random(0)
    first = 0
    while (await store.usage())["bytes"] < size:
        lanes = [f"{chance.getrandbits(64):x}-{number}" for number in range(first, first + 250)]
        first += len(lanes)
        for position in range(50):
            batches = [
                made_up(lane, LaneStatus.COMPLETED, position, chance.randbytes(length))
                for lane in lanes
                for length in [chance.choice([200, 600, 1500, 6000])]
            ]
            await asyncio.gather(*map(store.append, batches))
        await asyncio.gather(*map(store.release, lanes))


async def run_marked_lanes(host):
    @tool(read_only=True)
    async def read(number: int, page: int) -> str:
        await asyncio.sleep(0.03)  # so that the store's other lanes come in between
        return f"{MARK}-{number} " * 100

    await host.start(LaneNode(NODE, tools=[read]))
    for number in range(DELETES):
        turns = [[("read", {"number": number, "page": page})] for page in range(50)]
        model = ScriptedModel([*turns, "Done."])
        mark = f"{MARK}-{number}"
        await host.lanes.run(mark, NODE, id=mark, scope=mark, model=model, max_cycles=101)


async def longest_write(store, name, is_over):
    """Of synced writes, made one after another with 2 ms between them."""
    longest = 0
    position = 0
    while not is_over():
        batch = made_up(name, LaneStatus.RUNNING, position, bytes(2000))
        batch.sync = True
        started = time.perf_counter()
        await store.append(batch)
        longest = max(longest, time.perf_counter() - started)
        position += 1
        await asyncio.sleep(0.002)
    return longest


async def write_until_told(pipe, url, name):
    async with Host(store=url, adopt=False) as host:
        pipe.send("ready")
        pipe.send(await longest_write(host.store, name, pipe.poll))


async def count_in_files(pipe, folder, text):
    """In another process, since closing a file drops a process's locks on it."""
    found = sum(path.read_bytes().count(text) for path in files_in(folder))
    pipe.send("ready")
    pipe.send(found)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


async def copies_of(text, folder):
    async with in_another_process(count_in_files, folder, text.encode()) as pipe:
        return pipe.recv()


async def longest_write_during(work, host, url, name):
    """Among those of the host itself and of another process."""
    async with in_another_process(write_until_told, url, f"{name}-there") as pipe:
        working = asyncio.ensure_future(work())
        here = await longest_write(host.store, f"{name}-here", working.done)
        await working
        pipe.send("stop")
        return max(here, pipe.recv())


async def deleting(folder, targets):
    url = f"sqlite:///{folder}/lanes.db"
    async with Host(store=url, adopt=False) as host:
        await asyncio.gather(fill(host.store, STORE_BYTES), run_marked_lanes(host))
        usage = await host.store.usage()
        print(f"The store has {usage['lanes']:,} lanes in {usage['bytes'] / 10**6:,.0f} MB.")
        usual = await longest_write_during(lambda: asyncio.sleep(3), host, url, "usual")
        print(f"With no delete, the longest write took {usual * 1000:.0f} ms.")
        stalls = []
        left = 0
        for number in range(DELETES):
            mark = f"{MARK}-{number}"
            if not await copies_of(mark, folder):
                sys.exit("The lane's text was not found before its delete.")

            async def timed_delete(lane=mark):
                started = time.perf_counter()
                await delete(host, lane)
                print(f"A delete took {time.perf_counter() - started:.1f} s", end=", ")

            stalls.append(await longest_write_during(timed_delete, host, url, f"during{number}"))
            print(f"and the longest write meanwhile {stalls[-1] * 1000:.0f} ms.")
            left += await copies_of(mark, folder)
    targets.at_most("The longest write during a delete, in ms", max(stalls) * 1000, 100)
    targets.at_most("Copies of the deleted lanes' text", left, 0)


# A poll


async def poll_us(store):
    """What a host with room for 100 lanes asks at each poll."""
    samples = []
    for _ in range(100):
        started = time.perf_counter()
        await store.owned_with(CANCEL.id)
        ready = await store.claimable([NODE], 100)
        await store.blocked_since(0, 100)
        samples.append(time.perf_counter() - started)
    if len(ready) != 100:
        sys.exit("The poll did not find the queued lanes.")
    return statistics.median(samples) * 1e6


async def queue(store, count):
    """Half of them are timers that are overdue."""
    for first in range(0, count, 1000):
        batches = [made_up(f"lane{first + n}", LaneStatus.PENDING) for n in range(1000)]
        for due, batch in enumerate(batches[::2], 1):
            batch.info = evolve(batch.info, status=LaneStatus.WAITING, due=first + due)
        await store.restore(batches)


async def polling(name, urls, targets):
    async with Host(store=urls[0], adopt=False) as few, Host(store=urls[1], adopt=False) as many:
        await queue(few.store, 1000)
        await queue(many.store, 100_000)
        turns = [(await poll_us(few.store), await poll_us(many.store)) for _ in range(9)]
    small, large = map(statistics.median, zip(*turns, strict=True))
    print(f"{name}: a poll takes {small:.0f} µs with 1,000 lanes queued, {large:.0f} with 100,000.")
    targets.at_most(f"{name}: a poll with 100,000 queued, against 1,000", large / small, 1.25)


# Streaming


async def run_streamed_lanes(pipe, url):
    begun = asyncio.Event()
    chance = random.Random(0)

    async def work(number: int) -> str:
        await begun.wait()
        await asyncio.sleep(
            ROUND_SECONDS * (chance.uniform(0.5, 1.5) if number else chance.random())
        )
        return "A line of a result. " * 10

    turns = [*([("work", {"number": number})] for number in range(ROUNDS)), "Done."]
    async with Host(store=url, model=ScriptedModel(turns), max_lanes=STREAMS) as host:
        shop = await host.start(LaneNode(NODE, tools=[work]))
        await asyncio.gather(*(shop.submit("Work.", id=f"lane{n}") for n in range(STREAMS)))
        pipe.send("ready")
        await asyncio.to_thread(pipe.recv)
        begun.set()
        await asyncio.Event().wait()


async def streaming(name, url, targets):
    delays = []

    async def stream(lane):
        async for event in lane.events(lane.position):
            delays.append(now_ms() - event.time)

    async def share_of_a_core(seconds):
        started, cpu = time.perf_counter(), time.process_time()
        await asyncio.sleep(seconds)
        return (time.process_time() - cpu) / (time.perf_counter() - started)

    async with in_another_process(run_streamed_lanes, url) as pipe, Host(store=url) as host:
        lanes = [await host.lanes.load(f"lane{number}") for number in range(STREAMS)]
        streams = asyncio.gather(*map(stream, lanes))
        await asyncio.sleep(2)
        idle = await share_of_a_core(2)
        delays.clear()
        pipe.send("begin")
        seconds = ROUND_SECONDS * (ROUNDS - 2)  # while nearly all of them still run
        busy = await share_of_a_core(seconds)
        rate = len(delays) / seconds
        await streams
    if {lane.result for lane in lanes} != {"Done."}:
        sys.exit("The streams did not reach their lanes' ends.")
    print(
        f"{name}: {STREAMS:,} streams take {idle:.0%} of a core while their lanes are quiet, and "
        f"{busy:.0%} at {rate:,.0f} events a second. "
        f"The median event comes {statistics.median(delays):.0f} ms late."
    )
    targets.at_most(f"{name}: the cores that {STREAMS:,} streams take", busy, 0.25)


async def main(parts):
    targets = Targets()
    with tempfile.TemporaryDirectory() as name:
        urls = [f"sqlite:///{name}/{file}.db" for file in ("few", "many", "streams")]
        if "poll" in parts:
            await polling("Memory", ["memory:", "memory:"], targets)
            await polling("SQLite", urls[:2], targets)
        if "streams" in parts:
            await streaming("SQLite", urls[2], targets)
    if "delete" in parts:
        with tempfile.TemporaryDirectory() as name:
            await deleting(Path(name), targets)
    targets.finish()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["poll", "streams", "delete"]))
