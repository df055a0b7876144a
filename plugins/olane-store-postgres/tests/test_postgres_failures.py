"""Lost connections, crashes of the server, dead hosts and bad settings."""

import asyncio
import sys
import traceback
from contextlib import suppress

import psycopg
import pytest
from olane_store_postgres import _changes

from olane import ErrorCode, Host, LaneNode, LaneStatus, OwnershipError, StoreError, tool
from olane.kit import Batch, LaneInfo, cid_text
from olane.plugins.archive import verify
from olane.records import Signal
from olane.testing import FunctionModel, ScriptedModel


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as db:
        found = db.execute(statement)
        return found.fetchall() if found.description else None


def cut_connections(url):
    sql(
        url,
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity"
        " WHERE application_name = 'olane' AND datname = current_database()",
    )


def new_lane(lane, cycles=0, **options):
    times = {"created": 1, "updated": 1, "cycles": cycles}
    info = LaneInfo(id=lane, node="o://n", intent="i", status=LaneStatus.RUNNING, cid=lane, **times)
    return Batch(lane, 0, [(b"cid", b"data")], {}, info, **options)


def next_block(lane, position, **options):
    return Batch(lane, position, [(b"cid", b"data")], {}, **options)


@pytest.fixture
async def store(url):
    async with Host(store=url, adopt=False) as host:
        yield host.store


async def test_a_host_that_lost_its_connection_cannot_append_until_it_claims_again(url, store):
    await store.append(new_lane("a"))
    cut_connections(url)
    with pytest.raises(OwnershipError, match="with its connection"):
        await store.append(next_block("a", 1))
    assert await store.claimable(["o://n"], 9) == ["a"]
    assert await store.claim("a")
    await store.append(next_block("a", 1))


async def test_a_host_that_lost_its_connection_starts_no_call_and_another_makes_it_once(url):
    paid, asked, answer = [], asyncio.Event(), asyncio.Event()

    async def slow(_):
        asked.set()
        await answer.wait()
        return [("pay", {})]

    def shop(name):
        return LaneNode("o://shop", tools=[tool(lambda: paid.append(name), name="pay")])

    model = ScriptedModel([[("pay", {})], "Paid."])
    async with Host(store=url, model=FunctionModel(slow, name=model.name), adopt=False) as cut_off:
        stale = await cut_off.lanes.submit("Pay.", await cut_off.start(shop("cut off")))
        await asked.wait()
        cut_connections(url)
        async with Host(store=url, model=model, adopt=False) as other:
            await other.start(shop("other"))
            lane = await other.lanes.resume(stale.id)
            answer.set()
            assert (await stale.wait()).cid == lane.cid
            assert (await verify(other, lane.id)).cid == lane.cid
    assert (lane.result, paid) == ("Paid.", ["other"])


async def test_all_that_was_acknowledged_survives_a_crash_of_the_server(server, store):
    async def append():
        await store.append(next_block("a", 1))
        await store.append(Batch("a", 2, [], {}, sync=True))

    async def in_a_group():
        await asyncio.gather(store.append(new_lane("b", sync=True)), store.append(new_lane("c")))

    await store.append(new_lane("a"))
    for write, read, expected in (
        (append, lambda: store.read("a", 1), [(b"cid", b"data")]),
        (in_a_group, lambda: store.read("b"), [(b"cid", b"data")]),
        (lambda: store.signal("a", Signal("s", "1")), lambda: store.signals("a"), None),
        (lambda: store.put("null", "k", "1"), lambda: store.get("null", "k"), "1"),
        (lambda: store.restore([new_lane("d")]), lambda: store.read("d"), [(b"cid", b"data")]),
        (lambda: store.delete(["d"]), lambda: store.read("d"), []),
    ):
        await write()
        server.stop(crash=True)
        server.start()
        assert await read() == ([Signal("s", "1")] if expected is None else expected)


@pytest.mark.parametrize("meanwhile", [False, True], ids=["alone", "after another host"])
async def test_a_host_that_outlives_a_crash_of_the_server_goes_on_from_what_was_kept(
    url, meanwhile
):
    """The server may lose records that were not synced, though the host has seen them stored."""
    asked, answer = asyncio.Event(), asyncio.Event()

    async def slow(_):
        asked.set()
        await answer.wait()
        return "Done."

    model = FunctionModel(slow)
    async with Host(store=url, model=model, adopt=False) as host:
        lane = await host.lanes.submit("Think.", await host.start(LaneNode("o://n")))
        await asked.wait()
        cut_connections(url)
        # A real crash loses them only most of the time.
        assert lane.position > 1
        sql(url, "DELETE FROM olane.blocks WHERE position > 0")
        first = cid_text(sql(url, "SELECT cid FROM olane.blocks")[0][0])
        sql(url, f"UPDATE olane.lanes SET status = 'pending', cid = '{first}'")
        answer.set()
        with suppress(StoreError):
            await lane.wait()
        if meanwhile:
            async with Host(store=url, model=model, adopt=False) as other:
                await other.start(LaneNode("o://n"))
                await other.lanes.resume(lane.id)
        lane = await host.lanes.resume(lane.id)
        assert (lane.result, (await verify(host, lane.id)).cid) == ("Done.", lane.cid)


async def test_while_the_server_is_down_errors_are_quick_and_then_the_host_goes_on(server, url):
    async with Host(store=url, model=ScriptedModel(["Done."])) as host:
        node = await host.start(LaneNode("o://n"))
        server.stop()
        with pytest.raises(StoreError, match=r"postgresql://127.0.0.1/test_.* refused"):
            await node.submit("Do it.")
        server.start()
        assert (await node.run("Do it.")).result == "Done."
        assert len(await host.lanes.list()) == 1


HANGING = """
import asyncio, sys
from olane import Host, LaneNode
from olane.testing import ScriptedModel

async def pay() -> None:
    print(flush=True)
    await asyncio.to_thread(sys.stdin.read)

async def main():
    async with Host(store=sys.argv[1], model=ScriptedModel([[("pay", {})]])) as host:
        await (await host.start(LaneNode("o://n", tools=[pay]))).run("Pay.", id="a")

asyncio.run(main())
"""


async def test_a_lane_is_free_when_its_host_is_killed_and_not_before(url, store):
    pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", HANGING, url, **pipes)
    try:
        assert await child.stdout.readline()
        assert (await store.claim("a"), await store.claimable(["o://n"], 9)) == (False, [])
    finally:
        child.kill()
        await child.communicate(b"")
    async with asyncio.timeout(60):
        while not await store.claimable(["o://n"], 9):
            await store.changed()
    assert await store.claim("a")


async def test_a_statement_that_fails_leaves_the_rest_of_its_group_written_once(store):
    batches = [new_lane("a"), new_lane("b", cycles=2**70), new_lane("c")]
    outcomes = await asyncio.gather(*map(store.append, batches), return_exceptions=True)
    assert [type(each) for each in outcomes] == [type(None), StoreError, type(None)]
    assert [len(await store.read(lane)) for lane in "abc"] == [1, 0, 1]


async def test_hosts_that_claim_in_opposite_orders_each_get_an_answer(url, store):
    lanes = [f"lane{number}" for number in range(150)]
    await store.restore([new_lane(lane) for lane in lanes])
    async with Host(store=url, adopt=False) as other:
        won = await asyncio.gather(*map(store.claim, lanes), *map(other.store.claim, lanes[::-1]))
    assert [mine + theirs for mine, theirs in zip(won[:150], won[:149:-1], strict=True)] == [
        1
    ] * 150


async def test_a_cancelled_caller_does_not_cost_the_host_its_lanes(url, store):
    await store.append(new_lane("a"))
    async with await psycopg.AsyncConnection.connect(url) as blocker:
        await blocker.execute("LOCK TABLE olane.blocks")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(store.append(next_block("a", 1)), 0.2)
    await store.append(next_block("a", 2))


async def test_a_write_wakes_other_hosts_without_polling(url, store, monkeypatch):
    monkeypatch.setattr(_changes, "_POLL_SECONDS", 600)
    async with Host(store=url, adopt=False) as other:
        other.store._open.changes._heard_at = -600
        woken = asyncio.create_task(other.store.changed())
        assert not (await asyncio.wait([woken], timeout=0.7))[0]
        async with asyncio.timeout(60):
            while not woken.done():
                await store.put("null", "k", "1")
                await asyncio.wait([woken], timeout=0.1)


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://olane:{}@127.0.0.1:{}/postgres",
        "postgres://olane@127.0.0.1:{1}/postgres?password={0}",
        "postgresql://olane:x@{}@127.0.0.1:{}/postgres",
        "postgresql://olane:x/{}@127.0.0.1:{}/postgres",
        "postgresql://olane:%zz{}@127.0.0.1:{}/postgres",
        "postgresql://olane:a {}@127.0.0.1:{}/postgres",
        "postgresql://olane@127.0.0.1:{1}/postgres?password=a&{0}",
        "postgresql://olane:{}@127.0.0.1:{}/postgres?unknown=1",
        "postgresql:/olane:{}@127.0.0.1:{}/postgres",
    ],
)
async def test_a_password_is_in_no_error_or_log(server, url, caplog, form):
    caplog.set_level("DEBUG")
    secret = "hunter" + "two"
    with pytest.raises(StoreError, match=r"password authentication failed|%40") as refused:
        await Host(store=form.format(secret, server.port)).__aenter__()
    assert secret not in "".join(traceback.format_exception(refused.value)) + caplog.text


async def test_a_newer_format_and_a_stranger_s_schema_are_refused(url, store):
    for change, words, code in (
        ("UPDATE olane.format SET version = 3", "format 3", ErrorCode.NOT_IMPLEMENTED),
        ("DROP TABLE olane.format", "another program's", ErrorCode.NOT_CONFIGURED),
    ):
        sql(url, change)
        with pytest.raises(StoreError, match=words) as refused:
            await Host(store=url).__aenter__()
        assert refused.value.code is code


async def test_a_role_needs_only_a_schema_of_its_own(server, url):
    sql(url, "CREATE ROLE modest LOGIN PASSWORD 'p@ss/'; CREATE SCHEMA olane AUTHORIZATION modest")
    modest = url.replace(f"postgresql://olane:{server.password}", "PostgreSQL://modest:p%40ss%2F")
    async with Host(store=modest, model=ScriptedModel(["Done."])) as host:
        lane = await (await host.start(LaneNode("o://n"))).run("Do it.")
        await host.lanes.erase([lane.id])
        assert (lane.result, await host.lanes.list()) == ("Done.", [])
