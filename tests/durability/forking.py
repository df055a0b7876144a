"""Programs that fork. `python forking.py NAME STORE` runs one, in the current folder."""

import asyncio
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path

from olane import Host, LaneNode, Node, OlaneError, tool
from olane.plugins.agents import Broker
from olane.plugins.stores.sqlite.forks import ForkLock
from olane.testing import ScriptedModel

FORK = multiprocessing.get_context("fork")
MODEL = ScriptedModel([[("pay", {})], "Paid."])


def note(file, line):
    with Path(file).open("a") as opened:
        print(line, file=opened)


def start_child(function, *arguments):
    child = FORK.Process(target=function, args=arguments, daemon=True)
    child.start()
    return child


def check_ends_well(child):
    child.join(30)
    assert child.exitcode == 0, f"the child's status is {child.exitcode}"


@tool
def pay() -> str:
    note("payments", os.getpid())
    return "Receipt."


async def pay_bills(store, bills, pause=lambda: None):
    async with Host(model=MODEL, store=store, adopt=False) as host:
        shop = await host.start(LaneNode("o://shop", tools=[pay]))
        pause()
        for bill in bills:
            assert (await shop.run("Pay.", id=bill)).result == "Paid."
        pause()


def pay_in_a_new_host(*arguments):
    asyncio.run(pay_bills(*arguments))


async def pay_as_a_stranger(store):
    await pay_bills(store, ["stranger-1", "stranger-2", "child-1"])


async def outlive_the_parents_host(store):
    """The child's host stays open while the parent's closes and a stranger's comes and goes."""
    turns = FORK.Barrier(2, timeout=30)

    def pause():
        turns.wait()
        turns.wait()

    async with Host(model=MODEL, store=store) as host:
        shop = await host.start(LaneNode("o://shop", tools=[pay]))
        await shop.run("Pay.", id="parent-1")
        child = start_child(pay_in_a_new_host, store, ["child-1", "child-2"], pause)
        turns.wait()
        await shop.run("Pay.", id="parent-2")
    pause()
    command = [sys.executable, __file__, "pay_as_a_stranger", store]
    await asyncio.to_thread(subprocess.run, command, check=True)
    turns.wait()
    check_ends_well(child)


async def fork_from_a_busy_host(store):
    async def keep_busy(shop):
        while True:
            await shop.run("Pay.")

    def work(bill):
        with closing(sqlite3.connect(f"{bill}.db")) as db:
            db.execute("CREATE TABLE of_its_own (value)")
        pay_in_a_new_host(store, [bill])

    async with Host(model=MODEL, store=store) as host:
        shop = await host.start(LaneNode("o://shop", tools=[pay]))
        await shop.run("Pay.")
        busy = [asyncio.create_task(keep_busy(shop)) for _ in range(8)]
        children = [await asyncio.to_thread(start_child, work, f"child-{n}") for n in range(10)]
        for task in busy:
            assert task.cancel()
        for child in children:
            await asyncio.to_thread(check_ends_well, child)


async def fork_during_a_long_job(store):
    """The fork waits for the job, and the host's writes go on meanwhile."""
    async with Host(model=MODEL, store=store) as host:
        shop = await host.start(LaneNode("o://shop", tools=[pay]))
        with ForkLock():
            forking = asyncio.create_task(asyncio.to_thread(start_child, abs, -1))
            await asyncio.sleep(0.2)
            await shop.run("Pay.")
            assert not forking.done()
        check_ends_well(await forking)


async def fork_after_closing(store):
    host = Host(model=MODEL, store=store)

    async def pay_with_that_host(bill):
        async with host:
            await (await host.start(LaneNode("o://shop", tools=[pay]))).run("Pay.", id=bill)

    await pay_with_that_host("parent")
    first = start_child(pay_in_a_new_host, store, ["child-1"])
    second = start_child(lambda: asyncio.run(pay_with_that_host("child-2")))
    check_ends_well(first)
    check_ends_well(second)


async def use_a_pool_in_a_tool(store):
    @tool(name="pay")
    def crunch() -> int:
        check_ends_well(start_child(abs, -1))
        with FORK.Pool(2) as pool:
            return sum(pool.map(abs, [-1, -2, -3]))

    async with Host(model=MODEL, store=store) as host:
        lane = await (await host.start(LaneNode("o://shop", tools=[crunch]))).run("Add.", id="sum")
        assert lane.sequence[1].result == [6], lane.sequence[1]


async def use_the_inherited_host(store):
    started = asyncio.Event()
    go_on = asyncio.Event()

    @tool(name="pay")
    async def pay_slowly() -> str:
        started.set()
        await go_on.wait()
        return pay()

    async def try_everything():
        ways = [
            lambda: shop.run("Pay."),
            lambda: shop.use("o://shop", "ping"),
            lambda: host.use("o://shop", "ping"),
            lambda: host.start(Node("o://other")),
            lambda: host.__aenter__(),
            lambda: lanes.list(),
            lambda: inherited_store.put("null", "key", "1"),
            lambda: anext(lane.events()),
            lane.wait,
            lane.approve,
            lane.cancel,
            lane.execute,
            lane.deny,
            lane.open_waits,
            lane.store,
            lane.relay,
            lambda: lane.answer("Yes."),
            lambda: lane.resolve(retry=True),
            lambda: lane.replay(ended.cid),
            lambda: lane.add_sequence(None),
            lambda: setattr(lane, "on_chunk", print),
            lambda: ended.follow_up("More."),
            lambda: ended.follow_up("More.", id="more"),
            lambda: shop.submit("Pay."),
            lambda: host.stop(shop),
            host.addresses,
            lambda: lanes.run("Pay.", shop, id="run"),
            lambda: lanes.submit("Pay.", shop),
            lambda: lanes.enqueue("Pay.", shop),
            lambda: lanes.create_lane("Pay.", shop),
            lambda: lanes.take_over("parent"),
            lambda: lanes.resume("parent"),
            lambda: lanes.load("parent"),
            lambda: lanes.replay("parent"),
            lambda: lanes.info("parent"),
            lambda: lanes.erase([ended.id]),
            lambda: lanes.cancel_lane(lane),
            lambda: lanes.for_store(inherited_store),
            lanes.teardown,
            viewed.wait,
            lambda: viewed.follow_up("More."),
        ]
        for way in ways:
            try:
                await way()
            except OlaneError as error:
                note("refusals", error.message)
            else:
                note("refusals", "It was not refused.")
        for caller in (host, shop):
            envelope = await caller.request("o://shop", "ping")
            note("refusals", envelope["result"]["error"]["message"])
        await host.__aexit__(None, None, None)

    async with Host(model=MODEL, store=store) as host:
        shop = await host.start(LaneNode("o://shop", tools=[pay_slowly]))
        lanes = host.lanes
        inherited_store = host.store
        ended = await shop.run("Greet me.", model=ScriptedModel(["Hello."]))
        viewed = await lanes.for_store(host.store).load(ended.id)  # as a remote lane is
        lane = await shop.submit("Pay.", id="parent")
        await started.wait()
        check_ends_well(start_child(lambda: asyncio.run(try_everything())))
        async with Host(store=store, adopt=False) as other:
            assert not await other.store.claim("parent")
        go_on.set()
        assert (await lane.wait()).result == "Paid."


def leave_an_orphan(work=lambda: time.sleep(60)):
    """Die, and leave a child. The test ends that one, with the rest of the process group."""
    has_started = FORK.Event()

    def run():
        has_started.set()
        work()

    start_child(run)
    has_started.wait(30)
    os.kill(os.getpid(), signal.SIGKILL)


async def die_in_a_lane(store, *orphan):
    @tool(name="pay", idempotent=True)
    def fork_and_die() -> None:
        leave_an_orphan(*orphan)

    async with Host(model=MODEL, store=store) as host:
        await (await host.start(LaneNode("o://shop", tools=[fork_and_die]))).run("Pay.", id="bill")


async def die_and_leave_the_lane_to_the_child(store):
    @tool(name="pay", idempotent=True)
    def pay_again() -> str:
        return pay()

    async def take_over():
        async with Host(model=MODEL, store=store) as host:
            await host.start(LaneNode("o://shop", tools=[pay_again]))
            note("results", (await (await host.lanes.load("bill")).wait()).result)

    await die_in_a_lane(store, lambda: asyncio.run(take_over()))


async def die_while_serving(url):
    """`url` is a transport's. With the file `lead`, this process is the leader too."""
    from olane.plugins.transports.zeromq.leader import Leader

    @tool
    def fork_and_die() -> None:
        leave_an_orphan()

    async with AsyncExitStack() as stack:
        if "lead" in os.listdir():  # noqa: PTH208
            await stack.enter_async_context(Leader(url))
        host = await stack.enter_async_context(Host(store="memory:", transport=url))
        await host.start(Node("o://till", tools=[fork_and_die]))
        note("serving", "o://till")
        await asyncio.Event().wait()


def send_mail(broker, *texts):
    for text in texts:
        broker.send("sender", "reader", text)


async def send_as_a_stranger(_):
    with Broker() as broker:
        send_mail(broker, "stranger-1", "stranger-2")


async def outlive_the_parents_broker(_):
    turns = FORK.Barrier(2, timeout=30)

    def work():
        with Broker() as own:
            own.sessions()
            turns.wait()
            turns.wait()
            send_mail(own, "child-1")
            send_mail(broker, "child-2")
            turns.wait()
            turns.wait()
            send_mail(own, "child-3")

    def keep_busy():
        while not has_forked.is_set():
            broker.sessions()

    has_forked = threading.Event()
    with Broker() as broker:
        broker.mailbox("sender")
        broker.mailbox("reader")
        busy = threading.Thread(target=keep_busy)
        busy.start()
        child = start_child(work)
        has_forked.set()
        busy.join()
        turns.wait()
        send_mail(broker, "parent")
    turns.wait()
    turns.wait()
    command = [sys.executable, __file__, "send_as_a_stranger", ""]
    await asyncio.to_thread(subprocess.run, command, check=True)
    turns.wait()
    check_ends_well(child)


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](sys.argv[2]))
