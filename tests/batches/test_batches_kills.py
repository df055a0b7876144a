"""Batch lanes in real processes, two at a time, which are killed again and again."""

import asyncio
import os
import random
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from batches_support import billed_tokens, intent_of

from billing_server import Failure, turns_taken
from olane import Host

HERE = Path(__file__).parent
# Where the server has both hosts killed. After "create" is the worst place.
PLACES = [("after", "create"), ("before", "create"), ("after", "results"), ("after", "list")]


class Workers:
    def __init__(self, folder, lanes, upload_seconds):
        self._command = [sys.executable, HERE / "batches_worker.py", folder]
        self._command += [str(lanes), str(upload_seconds)]
        self._lock = threading.Lock()
        self.kills = Counter()
        self.processes = [self._start(0), self._start(1)]

    def _start(self, number):
        paths = os.pathsep.join(sys.path)
        first = ["first"] if number == 0 else []
        return subprocess.Popen([*self._command, *first], env=os.environ | {"PYTHONPATH": paths})

    def kill(self, numbers, why):
        with self._lock:
            for number in numbers:
                if self.processes[number].poll() is None:
                    self.processes[number].kill()
                    self.processes[number].wait()
                    self.processes[number] = self._start(number)
                    self.kills[why] += 1

    def have_ended(self):
        with self._lock:
            return all(process.poll() is not None for process in self.processes)

    def stop(self):
        with self._lock:
            for process in self.processes:
                process.kill()
                process.wait()


def run_through_kills(server, folder, *, lanes, places, random_kills, upload_seconds):
    (folder / "refunds").touch()
    places = list(places)
    chance = random.Random(lanes)
    workers = Workers(folder, lanes, upload_seconds)

    def hook(when):
        def kill_here(action):
            if places and places[0] == (when, action):
                workers.kill([0, 1], " ".join(places.pop(0)))
                raise Failure

        return kill_here

    server.before = hook("before")
    server.after = hook("after")
    # By progress and not by the clock, so that they fall among the work on any machine.
    moments = sorted(chance.uniform(0.05, 0.97) for _ in range(random_kills))
    try:
        while not workers.have_ended():
            time.sleep(0.1)
            if moments and progress(folder) >= moments[0] * 5 * lanes:
                moments.pop(0)
                workers.kill([chance.randrange(2)], "at random")
                time.sleep(chance.uniform(0, 1))
        assert [process.returncode for process in workers.processes] == [0, 0]
    finally:
        workers.stop()
    return workers.kills


def progress(folder):
    """The steps of all lanes, of which each has five."""
    if not (folder / "lanes.db").exists():
        return 0
    with closing(sqlite3.connect(folder / "lanes.db", timeout=30)) as db:
        try:
            return db.execute("SELECT total(cycles) FROM lanes").fetchone()[0]
        except sqlite3.OperationalError:  # its tables are not there yet
            return 0


def check_each_once(server, folder, lanes):
    async def read():
        async with Host(store=f"sqlite:///{folder / 'lanes.db'}", adopt=False) as host:
            return [await host.lanes.replay(order) for order in orders]

    orders = [f"A{number}" for number in range(lanes)]
    stored = asyncio.run(read())
    assert [lane.error or lane.result for lane in stored] == [f"Refunded {x}." for x in orders]
    assert sorted((folder / "refunds").read_text().split()) == sorted(orders)
    billed = [(intent_of(each.request), turns_taken(each.request)) for each in server.charges]
    assert sorted(billed) == sorted((order, turn) for order in orders for turn in range(3))
    assert sum(lane.usage.total_tokens for lane in stored) == billed_tokens(server)


@pytest.mark.outside
def test_a_few_lanes_finish_through_kills(server, tmp_path):
    kills = run_through_kills(
        server, tmp_path, lanes=10, places=PLACES[:2], random_kills=1, upload_seconds=2
    )
    assert kills.keys() == {"after create", "before create", "at random"}
    check_each_once(server, tmp_path, 10)


@pytest.mark.soak
def test_a_thousand_lanes_finish_through_kills(server, tmp_path):
    kills = run_through_kills(
        server, tmp_path, lanes=1000, places=PLACES * 3, random_kills=30, upload_seconds=6
    )
    print(f"Kills: {dict(kills)}. Batches: {len(server.batches)}. Calls: {dict(server.actions)}.")
    assert kills["after create"] >= 3
    assert kills["at random"] >= 20
    check_each_once(server, tmp_path, 1000)
