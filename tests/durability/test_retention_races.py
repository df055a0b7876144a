"""Deletes that meet a new follow-up, sub-lane or import, in either order."""

from datetime import timedelta

import pytest

from olane import Call, ErrorCode, Host, LaneNode, OlaneError, tool
from olane.plugins.archive import export_lane, import_lanes, verify
from olane.plugins.retention import delete, prune
from olane.plugins.stores.memory import MemoryStore
from olane.testing import FunctionModel

ALL = timedelta(0)


@pytest.fixture(params=["memory", "sqlite"])
async def hosts(request, site):
    """One that chats, and one that deletes."""
    memory = MemoryStore()

    def connect():
        return memory.connect() if request.param == "memory" else site.url

    model = FunctionModel(lambda _: "Done.")
    async with Host(store=connect(), model=model) as chat, Host(store=connect()) as cleaner:
        await chat.start(LaneNode("o://chat"))
        yield chat, cleaner


def just_before(store, method, action):
    """Have something happen once, between a caller's decision and its write."""
    real = getattr(store, method)

    async def late(argument):
        setattr(store, method, real)
        await action()
        if (pending := real(argument)) is not None:
            await pending

    setattr(store, method, late)


async def stored(host):
    return {info.id for info in await host.lanes.list()}


async def test_prune_keeps_a_conversation_that_is_continued_meanwhile_and_takes_the_rest(hosts):
    chat, cleaner = hosts
    first = await chat.lanes.run("Hello.", "o://chat", id="first")
    second = await first.follow_up("And?", id="second")
    await chat.lanes.run("Hello.", "o://chat", id="forgotten")
    just_before(cleaner.store, "delete", lambda: second.follow_up("I am back.", id="third"))
    assert await prune(cleaner, ALL) == ["forgotten"]
    assert set((await verify(cleaner, "third")).lanes) == {"first", "second", "third"}


@pytest.mark.parametrize("cascade", [False, True])
async def test_delete_refuses_a_lane_that_is_continued_meanwhile(hosts, cascade):
    chat, cleaner = hosts
    first = await chat.lanes.run("Hello.", "o://chat", id="first")
    just_before(cleaner.store, "delete", lambda: first.follow_up("I am back.", id="second"))
    with pytest.raises(OlaneError, match="second continues first"):
        await delete(cleaner, "first", cascade=cascade)
    assert await stored(cleaner) == {"first", "second"}


async def test_prune_keeps_a_new_lane_that_has_taken_an_old_one_s_id(hosts):
    chat, cleaner = hosts
    await chat.lanes.run("Old.", "o://chat", id="job")

    async def replace():
        await delete(chat, "job")
        await chat.lanes.run("New.", "o://chat", id="job")

    just_before(cleaner.store, "delete", replace)
    assert await prune(cleaner, ALL) == []
    assert (await cleaner.lanes.info("job")).intent == "New."


@pytest.mark.parametrize("start", ["run", "submit", "enqueue", "create_lane"])
@pytest.mark.parametrize("tie", ["previous", "parent_lane_id"])
async def test_no_lane_starts_on_one_that_is_deleted_meanwhile(hosts, start, tie):
    chat, cleaner = hosts
    first = await chat.lanes.create_lane("Hello.", "o://chat", id="first")
    if tie == "previous":
        await first.execute()

    async def remove():
        await first.cancel()
        await delete(cleaner, "first")

    just_before(chat.store, "append", remove)
    with pytest.raises(OlaneError, match="was deleted") as refused:
        await getattr(chat.lanes, start)("Go on.", "o://chat", **{tie: "first"})
    assert refused.value.code is ErrorCode.NOT_FOUND
    assert await stored(cleaner) == set()


@pytest.fixture
async def half_stored(hosts, tmp_path):
    """An export of two lanes, of which the store still has the first."""
    chat, _ = hosts
    first = await chat.lanes.run("Hello.", "o://chat", id="first")
    await first.follow_up("And?", id="second")
    await export_lane(chat, "second", tmp_path / "chat.car")
    await delete(chat, "second")
    return tmp_path / "chat.car"


async def test_an_import_brings_back_a_lane_that_is_pruned_meanwhile(hosts, half_stored):
    chat, cleaner = hosts
    just_before(chat.store, "restore", lambda: prune(cleaner, ALL))
    await import_lanes(chat, half_stored)
    assert (await verify(cleaner, "second")).lanes == ("second", "first")


async def test_an_import_is_refused_if_another_lane_takes_an_id_meanwhile(hosts, half_stored):
    chat, cleaner = hosts

    async def replace():
        await delete(chat, "first")
        await chat.lanes.run("New.", "o://chat", id="first")

    just_before(chat.store, "restore", replace)
    with pytest.raises(OlaneError, match="another lane first"):
        await import_lanes(chat, half_stored)
    assert await stored(cleaner) == {"first"}


async def test_a_sub_lane_can_name_a_parent_that_has_not_been_written_yet(host, play):
    @tool(read_only=True)
    async def look(call: Call) -> str:
        options = {"parent_lane_id": call.lane.id, "model": FunctionModel(lambda _: "Seen.")}
        return (await host.lanes.run("Look.", call.lane.state.start.node, **options)).result

    lane = await play([[("look", {})], "Done."], [look])
    assert lane.sequence[1].result == ["Seen."]
