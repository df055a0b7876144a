"""Threads, forks and files go with a delete, and nothing that stays is broken by it."""

import os
from datetime import timedelta

import pytest
from applications_support import PNG, Bank, Parrot, running, said

from helpers import Gate
from olane import File, LaneNode, OlaneError
from olane._values import world
from olane.plugins.archive import verify
from olane.plugins.retention import delete, delete_thread, erase_scope, prune

SCRIPTS = {
    "refund": [[("refund", {"cents": 5})]],
    "slow": [[("block", {})]],
    "money": [[("handoff", {"to": "o://billing"})]],
}


def team(*tools):
    model = Parrot(**SCRIPTS)
    rules = {"reach": ["o://billing/intent"], "offer": ["handoff"]}
    return LaneNode("o://chat", model=model, tools=tools, **rules), LaneNode(
        "o://billing", model=Parrot("billing")
    )


async def ids(host, **query):
    return {info.id for info in await host.lanes.list(**query)}


async def test_a_lane_that_was_forked_goes_only_with_its_forks(store_url):
    async with running(store_url, *team()) as host:
        source = await host.lanes.run("one", "o://chat")
        fork = await source.fork()
        second = await fork.fork()
        with pytest.raises(OlaneError, match=f"{fork.id} continues {source.id}.*cascade"):
            await delete(host, source.id)
        assert await delete(host, source.id, cascade=True) == [source.id, fork.id, second.id]


async def test_deleting_a_regenerated_turn_brings_the_first_answer_back(store_url):
    async with running(store_url, *team()) as host:
        turn = await host.lanes.run("one", "o://chat", thread="t")
        again = await turn.fork(thread="t", model=Parrot("other"))
        await delete(host, again.id)
        await host.lanes.run("two", "o://chat", thread="t")
        assert await said(host, "t") == ["one", "parrot: one", "two", "parrot: two"]


async def test_a_turn_stays_for_one_that_came_to_it_past_a_cancelled_turn(store_url):
    gate = Gate()
    async with running(store_url, *team(gate.tool)) as host:
        aside = await host.lanes.run("aside", "o://chat")
        first = await host.lanes.submit("slow", "o://chat", thread="t")
        await gate.entered.wait()
        dropped = await host.lanes.submit("dropped", "o://chat", thread="t", previous=aside)
        last = await host.lanes.submit("last", "o://chat", thread="t")
        await dropped.cancel()
        gate.opened.set()
        await last.wait()
        assert len((await verify(host, last.id)).lanes) == 4
        with pytest.raises(OlaneError, match=f"{last.id} continues {first.id}"):
            await delete(host, first.id)
        assert await delete(host, first.id, cascade=True) == [first.id, last.id]


async def test_a_whole_thread_goes_in_one_call_with_its_open_and_queued_turns(store_url):
    gate = Gate()
    async with running(store_url, *team(gate.tool)) as host:
        kept = await host.lanes.run("hers", "o://chat", thread="t", scope="bob")
        turn = {"thread": "t", "scope": "ann"}
        first = await host.lanes.run("one", "o://chat", **turn)
        await (await host.lanes.run("money", "o://chat", **turn)).fork(thread="t")
        await first.follow_up("edited", thread="t")
        await host.lanes.submit("slow", "o://chat", **turn)
        await gate.entered.wait()
        queued = await host.lanes.submit("queued", "o://chat", **turn)
        await host.lanes.create_lane("never started", "o://chat", **turn)
        everything = await ids(host, scope="ann")

        assert set(await delete_thread(host, "t", scope="ann")) == everything
        assert (await ids(host), queued.state.reply) == ({kept.id}, None)
        assert await delete_thread(host, "t", scope="ann") == []
        await host.lanes.run("anew", "o://chat", **turn)
        assert await said(host, "t", scope="ann") == ["anew", "parrot: anew"]


async def test_a_thread_that_another_lane_continues_needs_cascade_and_is_left_running(store_url):
    async with running(store_url, *team(Bank().refund)) as host:
        first = await host.lanes.run("one", "o://chat", thread="t")
        waiting = await host.lanes.run("refund", "o://chat", thread="t")
        await first.fork()
        with pytest.raises(OlaneError, match="cascade"):
            await delete_thread(host, "t")
        assert (await host.lanes.info(waiting.id)).status == "waiting"
        for thread in (None, "", 7):
            with pytest.raises(OlaneError, match="thread"):
                await delete_thread(host, thread)
        assert len(await delete_thread(host, "t", cascade=True)) == 3


async def test_a_prune_takes_a_thread_whole_or_leaves_it_whole(store_url, monkeypatch):
    async def edited(thread):
        """Its second turn is no longer a part of its conversation."""
        first = await host.lanes.run("one", "o://chat", thread=thread)
        queued = [await host.lanes.create_lane(w, "o://chat", thread=thread) for w in ("a", "b")]
        for lane in queued:
            await lane.wait()
        await first.follow_up("edited", thread=thread)
        return first

    async with running(store_url, *team()) as host:
        now = world.current.now_ms
        with monkeypatch.context() as patch:
            patch.setattr(world.current, "now_ms", lambda: now() - 10 * 86_400_000)
            firsts = {thread: await edited(thread) for thread in ("idle", "in use", "forked")}
            source = await host.lanes.run("source", "o://chat")
        await host.lanes.run("today", "o://chat", thread="in use")
        await firsts["forked"].fork()
        fork = await source.fork()
        idle = await ids(host, thread="idle")

        assert set(await prune(host, timedelta(days=1), dry_run=True)) == idle
        assert set(await prune(host, timedelta(days=1))) == idle
        assert (await said(host, "forked"))[-1] == "parrot: edited"
        assert (await verify(host, fork.id)).lanes == (fork.id, source.id)


async def test_erasing_a_scope_leaves_another_scopes_copy_of_the_same_file(store_url):
    gate = Gate()
    file = File(PNG, "a.png")
    async with running(store_url, *team(gate.tool)) as host:
        his = await host.lanes.run("look", "o://chat", files=[file], scope="bob")
        turn = {"thread": "t", "scope": "ann"}
        await (await host.lanes.run("look", "o://chat", files=[file], **turn)).fork()
        await host.lanes.submit("slow", "o://chat", **turn)
        await gate.entered.wait()
        await host.lanes.submit("queued", "o://chat", **turn)
        assert len((await erase_scope(host, "ann")).lanes) == 4
        assert await (await host.lanes.replay(his.id)).files() == [file]
        await erase_scope(host, "bob")
        assert await host.store.read_shared(file.attachment.data) is None


async def test_no_bytes_of_a_file_stay_in_sqlites_files(tmp_path):
    def left():
        return [path.read_bytes() for path in tmp_path.glob("a.db*") if path.is_file()]

    marks = [os.urandom(16) for _ in range(3)]
    files = [File(PNG + mark * count) for mark, count in zip(marks, (1, 500, 2**18), strict=True)]
    async with running(f"sqlite:///{tmp_path}/a.db", *team()) as other:  # noqa: SIM117
        async with running(f"sqlite:///{tmp_path}/a.db", *team()) as host:
            await host.lanes.run("money", "o://chat", files=files, thread="t")
            await other.lanes.run("unrelated", "o://chat")
            await host.lanes.run("more", "o://chat", files=files[:1], thread="t")
    assert all(any(mark in data for data in left()) for mark in marks)
    async with running(f"sqlite:///{tmp_path}/a.db") as host:
        await delete_thread(host, "t")
        assert not any(mark in data for mark in marks for data in left())
        assert sum(map(len, left())) < 2**20
