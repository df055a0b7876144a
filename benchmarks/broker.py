"""The broker by each way in, at a usual size and at ten times that.

Nothing may grow faster than its job: one message costs the same however many there are.
"""

import asyncio
import json
import os
import platform
import shutil
import sqlite3
import statistics
import subprocess
import sysconfig
import tempfile
import time
from contextlib import asynccontextmanager, closing
from datetime import timedelta
from inspect import isawaitable
from pathlib import Path

from mcp import Client, StdioServerParameters

from harness import Targets
from olane import Host
from olane.plugins.agents import AgentCard, Broker
from olane.plugins.transports.zeromq.leader import Leader

SIZES = (10, 1000), (100, 10_000)  # sessions, messages
ROUNDS, SLOW_ROUNDS = 21, 3
SCRIPTS = Path(sysconfig.get_path("scripts"))
TEXT = "Keep /v1/orders working. " * 8
# These handle every session or message, so their job grows tenfold. The others' stays the same.
WHOLE_JOBS = ("list", "inbox, all", "acknowledge, all", "prune")
timings = {}


async def timed(way, job, work, check, rounds=ROUNDS):
    """Note the median time of `work`, and check what it gave each time."""
    samples = []
    for _ in range(rounds):
        began = time.perf_counter()
        result = await result if isawaitable(result := work()) else result
        samples.append(time.perf_counter() - began)
        assert check(result), f"{way}, {job}: {result!r:.300}"
    timings.setdefault((way, job), []).append(statistics.median(samples))


def fill(broker, sessions, messages):
    """Half of the mail is unread, all in one inbox. The rest is acknowledged, and spread evenly."""
    subprocess.run(["git", "init", "-qb", "trunk", repo := broker.home / "shop"], check=True)
    broker.register(AgentCard.for_session("agent", "reader"))
    broker.mailbox("writer")
    for number in range(sessions - 2):
        event = {"session_id": f"s{number}", "cwd": str(repo), "hook_event_name": "SessionStart"}
        hook = [SCRIPTS / "olane-hook", "claude-code"]
        subprocess.run(hook, input=json.dumps(event).encode(), check=True)
    with broker._reading() as db:
        db.execute("PRAGMA synchronous = OFF")  # for the filling only: the copies open anew
    for number in range(messages // 2):
        peer = f"s{number % (sessions - 2)}"
        broker.acknowledge(peer, [broker.send("writer", peer, TEXT).mail.id])
        broker.send("writer", "reader", TEXT)


def unread_ids(broker):
    return iter([mail.id for mail in broker.inbox("reader", limit=ROUNDS)])


def unread(broker):
    return broker.session("reader").unread


async def library(broker, sessions, messages):
    def time_it(*job, **options):
        return timed("Library", *job, **options)

    half, ids = messages // 2, unread_ids(broker)
    await time_it("send", lambda: broker.send("writer", "reader", TEXT), lambda r: r.mail.text)
    await time_it("acknowledge", lambda: broker.acknowledge("reader", [next(ids)]), lambda r: not r)
    assert unread(broker) == half
    await time_it("inbox", lambda: broker.inbox("reader", limit=20), lambda r: len(r) == 20)
    await time_it("inbox, all", lambda: broker.inbox("reader"), lambda r: len(r) == half, rounds=5)
    await time_it(
        "list",
        lambda: [session.as_json() for session in broker.sessions()],
        lambda r: sum(each["branch"] == "trunk" for each in r) == sessions - 2,
        rounds=5,
    )
    await time_it("log", lambda: broker.log(last=50), lambda r: len(r) == 50)
    await time_it("log, a session", lambda: broker.log(who="s0", last=50), lambda r: len(r) == 50)
    await time_it(
        "prune", lambda: broker.prune(timedelta(0)), lambda r: r["messages"] >= half, rounds=1
    )


async def command_line(broker, sessions, messages):
    def run(*words):
        command = [SCRIPTS / "olane", "agents", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def time_it(job, work, part, times, rounds=SLOW_ROUNDS):
        return timed("Command", job, work, lambda out: out.count(part) == times, rounds)

    ids, reader = unread_ids(broker), ("--as", "reader")
    await time_it("send", lambda: run("send", "reader", TEXT, "--as", "writer"), "is queued", 1)
    await time_it("acknowledge", lambda: run("ack", next(ids), *reader), "Acknowledged 1", 1)
    assert unread(broker) == messages // 2
    await time_it("inbox", lambda: run("inbox", *reader), TEXT, 20)
    await time_it("list", lambda: run("list"), "trunk", sessions - 2)
    await time_it("log", lambda: run("log"), TEXT.strip(), 50)
    await time_it("prune", lambda: run("prune", "--days", "0"), "Deleted", 1, rounds=1)
    assert len(broker.log()) == messages // 2


@asynccontextmanager
async def served(session_id):
    """The address of a session's node, which runs in a process of its own."""
    words = "agents", "daemon", "agent", session_id, "--json"
    daemon = await asyncio.create_subprocess_exec(SCRIPTS / "olane", *words, stdout=subprocess.PIPE)
    try:
        yield json.loads(await daemon.stdout.readline())["address"]
    finally:
        daemon.terminate()
        await daemon.wait()


async def node(broker, sessions, messages):
    def time_it(job, method, params, check, rounds=ROUNDS):
        return timed("Node", job, lambda: host.use(address, method, params), check, rounds)

    def has_all(result):
        return result["count"] == messages // 2 + ROUNDS

    note = {"to": "reader", "parts": [{"kind": "text", "text": TEXT}]}
    async with (
        Leader(),
        Host(transport="ipc", store="memory:") as host,
        served("reader") as address,
    ):
        await time_it("send", "send", note, lambda result: result["delivered"])
        await time_it("inbox, all", "list_inbox", {}, has_all, rounds=5)
        await time_it("log", "list_outbox", {"last": 20}, lambda result: result["count"] == 20)
        await time_it("acknowledge, all", "drain_inbox", {}, has_all, rounds=1)
    assert not unread(broker)


async def mcp_server(broker, sessions, messages):
    def time_it(tool, arguments, part, times, rounds=ROUNDS):
        def check(result):
            return not result.is_error and result.content[0].text.count(part) == times

        return timed("MCP", tool, lambda: client.call_tool(tool, arguments()), check, rounds)

    ids, words = unread_ids(broker), ["agents", "mcp", "--home", str(broker.home), "--as", "reader"]
    async with Client(StdioServerParameters(command=str(SCRIPTS / "olane"), args=words)) as client:
        await time_it("send", lambda: {"to": "reader", "text": TEXT}, "is queued", 1)
        await time_it("acknowledge", lambda: {"ids": [next(ids)]}, "Acknowledged 1", 1)
        assert unread(broker) == messages // 2
        await time_it("inbox", dict, TEXT, 20)
        await time_it("list", dict, "branch trunk", sessions - 2, rounds=5)


def measure(folder, sessions, messages):
    """Each way in gets its own copy of one file."""
    os.environ["OLANE_HOME"] = str(filled := folder / "filled")
    filled.mkdir(0o700)
    with Broker() as broker:
        fill(broker, sessions, messages)
    with closing(sqlite3.connect(filled / "agents.db")) as db:
        assert db.execute("SELECT count(*) FROM messages").fetchone() == (messages,)
    for number, way in enumerate((library, command_line, node, mcp_server)):
        os.environ["OLANE_HOME"] = str(home := folder / str(number))
        home.mkdir(0o700)
        shutil.copy(filled / "agents.db", home)
        with Broker() as broker:
            asyncio.run(way(broker, sessions, messages))


def main():
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as bytecode:
        # As in an installed package, modules are compiled once and not for every command.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ |= {"PYTHONPYCACHEPREFIX": bytecode, "CLAUDE_PID": str(os.getpid())}
        for size in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                measure(Path(folder), *size)
    print(f"{'Sessions, messages':<28}" + "".join(f"{f'{s}, {m:,}':>14}" for s, m in SIZES))
    for (way, job), times in timings.items():
        print(f"  {way:<9}{job:<17}" + "".join(f"{each * 1e3:>11,.2f} ms" for each in times))
    targets = Targets()
    # Times below the floor are mostly noise, so they count as the floor.
    for whole, floor, most in ((False, 0.001, 3), (True, 0.01, 15)):
        growth = {
            f"{way}, {job}": large / max(small, floor)
            for (way, job), (small, large) in timings.items()
            if (job in WHOLE_JOBS) == whole
        }
        worst, job = max(growth, key=growth.get), "ten times the job" if whole else "the same job"
        targets.at_most(f"The worst growth for {job} ({worst})", growth[worst], most)
    targets.finish()


if __name__ == "__main__":
    main()
