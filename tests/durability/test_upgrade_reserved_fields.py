"""Journals that use the fields which format 2 reserves, as a later Olane will write them."""

import pytest
from msgspec.structs import replace

from olane import Host, OlaneError, tool
from olane._journal import codec
from olane.kit import Batch, Journal
from olane.plugins.archive import export_lane, import_lanes, verify, verify_file
from olane.plugins.stores.memory import MemoryStore
from olane.records import Reply, Start

TURNS = [[("look", {})], [("pay", {})], "Paid."]
USES = {
    "cost budget": (Start, {"cost_budget": "0"}),
}
PRICED = (Reply, {"cost": "0.0123"})


def tools(paid):
    look = tool(lambda: "seen", name="look", read_only=True)
    return [look, tool(lambda: paid.append(1), name="pay", requires_approval=True)]


async def store_lane_that_uses(site, kind, fields):
    """A lane that waits to pay, with these fields set in each record of this kind."""
    async with site.host(TURNS, tools([]), store="memory:") as host:
        lane = await host.lanes.run("Pay.", "o://shop", id="later")
        written = await Journal.read(host.store, lane.info)
    draft = Journal(lane.id, MemoryStore())
    for entry in written.entries:
        record = getattr(entry, "record", entry)
        draft.append(replace(record, **fields) if type(record) is kind else record)
    await draft.commit()
    blocks = await draft.store.read(lane.id)
    links = [link for _, data in blocks for link in codec.decode(data)[1]]
    shared = {link: await draft.store.read_shared(link) for link in links}
    async with site.host() as host:
        await host.store.restore([Batch(lane.id, 0, blocks, shared, draft.info())])
    return draft.info()


@pytest.mark.parametrize("use", [*USES, "price"])
async def test_such_a_journal_reads_verifies_and_moves_whole(site, use):
    kind, fields = USES.get(use, PRICED)
    info = await store_lane_that_uses(site, kind, fields)
    path = site.folder / "lane.car"
    async with site.host() as host:
        verified = await verify(host, info.id)
        assert await export_lane(host, info.id, path) == await verify_file(path) == verified
    async with Host(store="memory:", adopt=False) as other:
        assert (await import_lanes(other, path)).cid == info.cid
        events = [event async for event in (await other.lanes.load(info.id)).events()]
    event = next(event for event in events if type(event.data) is kind)
    assert {name: getattr(event.data, name) for name in fields} == fields
    assert set(fields) <= set(event.as_json()["data"])


@pytest.mark.parametrize("use", USES)
async def test_such_a_lane_is_left_as_it_is_and_says_why(site, use):
    info = await store_lane_that_uses(site, *USES[use])
    paid = []
    async with site.host(TURNS, tools(paid)) as host:
        await (await host.lanes.load(info.id)).approve()
        with pytest.raises(OlaneError, match="Upgrade Olane"):
            await host.lanes.resume(info.id)
        assert (await host.lanes.replay(info.id)).cid == info.cid
        assert "Upgrade Olane" in (await host.lanes.info(info.id)).blocked
    assert paid == []


async def test_a_price_alone_does_not_stop_a_lane(site):
    """It changes nothing that the lane does, and a model's plugin can give one today."""
    info = await store_lane_that_uses(site, *PRICED)
    paid = []
    async with site.host(TURNS, tools(paid)) as host:
        await (await host.lanes.load(info.id)).approve()
        assert ((await host.lanes.resume(info.id)).result, paid) == ("Paid.", [1])
