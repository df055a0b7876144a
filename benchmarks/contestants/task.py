"""The one task that every contestant does, and the stopwatch. Import it before anything else.

The model reads the last total and asks for `add(total, 1)` until the total is `rounds`. So the
right answer shows that every result came back, and `calls` shows that the tool really ran.
"""

import time

_STARTED = time.perf_counter()

import asyncio  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402
import random  # noqa: E402
import resource  # noqa: E402
import sys  # noqa: E402
import tempfile  # noqa: E402
from pathlib import Path  # noqa: E402


class Settings:
    mode = "rounds"  # or "together", or "start"
    rounds = 100
    lanes = 1000  # in the mode "together"
    latency = 0.0  # of the scripted model, in seconds
    padding = 0  # bytes added to each result
    sync_tool = False
    durable = False
    idempotent = False
    workflow = False  # code decides in place of the model, so a round is one step
    store = None  # a URL, in place of a new SQLite file
    url = None  # of a server that speaks Anthropic's API, in place of the scripted model
    seconds = 1.0  # how long to repeat for, in the mode "rounds"


settings = Settings()
vars(settings).update(json.loads(sys.argv[1]))
INTENT = f"Count to {settings.rounds} with add."
ANSWER = f"Counted to {settings.rounds}."
MODEL = "claude-sonnet-5-6"
calls = []
_random = random.Random(0)
_folder = tempfile.TemporaryDirectory(prefix="olane-benchmark-")
DATABASE = Path(_folder.name, "runs.db")


def add_now(a: int, b: int) -> str:
    """Add two integers."""
    calls.append(a)
    padding = _random.randbytes(settings.padding // 2).hex() if settings.padding else ""
    return f"total {a + b};{padding}"


async def add_later(a: int, b: int) -> str:
    """Add two integers."""
    return add_now(a, b)


add = add_now if settings.sync_tool else add_later
add.__name__ = "add"


def next_arguments(last_text):
    """What the model asks `add` for, or None when it is time to answer."""
    total = int(last_text[6 : last_text.index(";")]) if last_text.startswith("total ") else 0
    return {"a": total, "b": 1} if total < settings.rounds else None


async def think(last_text):
    if settings.latency:
        await asyncio.sleep(settings.latency)
    return next_arguments(last_text)


def _database_bytes():
    import sqlite3
    from contextlib import closing

    if not DATABASE.exists():
        return 0
    with closing(sqlite3.connect(DATABASE, timeout=60)) as db:
        sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return db.execute(sql).fetchone()[0]


def _peak_mb():
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage starts from the peak of the parent process
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


async def _timed(run, lanes=1):
    calls.clear()
    wall, cpu = time.perf_counter(), time.process_time()
    answers = await asyncio.gather(*(run() for _ in range(lanes)))
    spent = time.perf_counter() - wall, time.process_time() - cpu
    if answers != [ANSWER] * lanes or sorted(calls) != sorted([*range(settings.rounds)] * lanes):
        raise SystemExit(f"The work was not done: {len(calls)} calls, answers {set(answers)}")
    return spent


async def _measure(build):
    run = await build()
    ready = time.perf_counter() - _STARTED
    first, _ = await _timed(run)
    if settings.mode == "start":
        return {"ready_ms": ready * 1e3, "first_run_ms": first * 1e3}
    if settings.mode == "together":
        wall, cpu = await _timed(run, settings.lanes)
        return {"seconds": wall, "cpu_seconds": cpu, "peak_mb": _peak_mb()}
    before = _database_bytes()
    samples, stop = [], time.perf_counter() + settings.seconds
    while len(samples) < 3 or time.perf_counter() < stop:
        samples.append(await _timed(run))
    walls, cpus = (sorted(column)[len(samples) // 2] for column in zip(*samples, strict=True))
    figures = {"round_us": walls / settings.rounds * 1e6, "cpu_us": cpus / settings.rounds * 1e6}
    return figures | (
        {"disk_kb": (_database_bytes() - before) / len(samples) / 1e3} if before else {}
    )


def main(build):
    """`build` is async, and returns an async function that does the task once for its answer."""
    print(json.dumps(asyncio.new_event_loop().run_until_complete(_measure(build))), flush=True)
    _folder.cleanup()
    os._exit(0)  # some peers leave threads behind
