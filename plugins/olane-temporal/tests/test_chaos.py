import asyncio
import random
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import payments
from olane_temporal.pool import Pool

from olane import Host, StoreError
from olane.plugins.archive import verify

LANES, WORKERS = 1000, 3
# What happens when so many effects have been made. A lane makes two.
MISHAPS = {100: "kill", 350: "kill", 600: "crash", 850: "kill", 1100: "restart", 1350: "kill"}


def effects():
    return Path("effects").read_text().splitlines()


async def test_1000_lanes_survive_killed_workers_and_restarts_of_postgres(
    postgres, store, temporal, client, queue
):
    chance, started = random.Random(0), []
    command = [sys.executable, "-m", "olane.plugins.cli", "temporal-worker", payments.__file__]
    command += ["--store", store, "--temporal", temporal, "--task-queue", queue]
    command += ["--model", "scripted"]

    def start_worker():
        with Path("workers.log").open("a") as log:
            started.append(subprocess.Popen(command, stdout=log, stderr=log))
        return started[-1]

    async def all_are_up():
        """A worker that finds no database as it starts is meant to exit."""
        while Path("workers.log").read_text().count("Running the lanes") < len(started):  # noqa: ASYNC110, ASYNC240
            await asyncio.sleep(0.05)

    async def submit(numbers):
        for number in numbers:
            # So that lanes are still arriving at each mishap.
            while number > len(effects()) / 2 + 300:  # noqa: ASYNC110
                await asyncio.sleep(0.2)
            while True:
                with suppress(StoreError):
                    await pool.submit("Pay twice.", "o://payments", id=f"{queue}-{number}")
                    break
                await asyncio.sleep(0.1)

    async def one_that_is_paying():
        """Chance alone may never hit a payment."""
        await asyncio.to_thread(Path("hang").touch)
        while True:
            for worker in workers:
                if await asyncio.to_thread(Path(f"hanging-{worker.pid}").exists):
                    return worker
            await asyncio.sleep(0.01)

    async def do_harm():
        for count, mishap in MISHAPS.items():
            while len(effects()) < count:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            await all_are_up()
            if mishap == "kill":
                is_first = count == min(MISHAPS)
                victim = await one_that_is_paying() if is_first else chance.choice(workers)
                workers.remove(victim)
                victim.kill()
                victim.wait()
                workers.append(start_worker())
            else:
                await asyncio.to_thread(postgres.stop, crash=mishap == "crash")
                await asyncio.to_thread(postgres.start)

    Path("effects").touch()  # noqa: ASYNC240
    workers = [start_worker() for _ in range(WORKERS)]
    try:
        async with (
            asyncio.timeout(600),
            Host(store=store, model=payments.MODEL, adopt=False) as host,
        ):
            await host.start(payments.Payments("o://payments"))
            pool, numbers = Pool(host, client, queue), iter(range(LANES))
            await asyncio.gather(do_harm(), *(submit(numbers) for _ in range(10)))
            ids = [f"{queue}-{number}" for number in range(LANES)]
            await all_are_up()
            stops = [await client.get_workflow_handle(f"olane:{each}").result() for each in ids]
        assert [worker.poll() for worker in workers] == [None] * WORKERS
        for worker in workers:
            worker.terminate()
        assert [worker.wait(60) for worker in workers] == [0] * WORKERS
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()

    made, outcomes = Counter(effects()), Counter()
    assert set(made.values()) == {1}
    async with Host(store=store, adopt=False) as host:
        assert len(await host.lanes.list(limit=None)) == LANES
        for lane_id, stop in zip(ids, stops, strict=True):
            lane = await host.lanes.load(lane_id)
            assert (await verify(host, lane_id)).cid == lane.cid == stop["cid"]
            paid = [step for step in (1, 2) if made[f"{lane_id} {step}"]]
            if lane.status == "completed":
                assert (lane.result, paid) == ("Paid twice.", [1, 2])
            else:
                (wait,) = lane.waiting_on
                assert (lane.status, wait.kind, wait.method) == ("waiting", "outcome", "pay")
                assert paid in (([], [1]) if "1" in wait.arguments else ([1], [1, 2]))
            events = [event async for event in lane.events()]
            crashed = any(e.type == "status" and e.data.reason == "crash" for e in events)
            outcomes[f"{lane.status}{' after a crash' * crashed}"] += 1
    print(dict(outcomes), len(made), "effects")
    assert outcomes["completed after a crash"]
    assert outcomes["waiting after a crash"]
    assert postgres.password not in Path("workers.log").read_text()  # noqa: ASYNC240
