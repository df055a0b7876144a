"""`host.lanes.costs`: totals from the index, in every store."""

from datetime import date, datetime
from decimal import Decimal

import pytest
from attrs import evolve
from money_support import Vendor, overloaded, running

from olane import Call, LaneNode, OlaneError, Price, tool
from olane.plugins.archive import export_lane, import_lanes, verify
from olane.plugins.stores.memory import MemoryStore

FIRST, SECOND = date(2027, 3, 1), date(2027, 3, 2)


@tool(requires_approval=True)
async def delegate(call: Call) -> str:
    return (await call.spawn("Hi.", "o://worker")).result


@pytest.fixture(params=["memory:", "sqlite"])
async def host(request, tmp_path, clock):
    """$1 of `a` on the first day. On the second, $10 of `b`, and $0.10 of `c` in a sub-lane."""
    store = request.param.replace("sqlite", f"sqlite:///{tmp_path}/lanes.db")
    a = Vendor("a", boss=[[("delegate", {})]])
    shop = LaneNode("o://shop", tools=[delegate], reach=["o://worker"])
    worker = LaneNode("o://worker", model=Vendor("c", Price(input=100, output=0)))
    async with running(shop, worker, store=store, adopt=False) as host:
        models = [a, Vendor("b", Price(input=10_000, output=0))]
        lane = await shop.run("boss", id="boss", model=models, scope="acme")
        clock.skip(12 * 3600)
        a.trouble = overloaded()
        await lane.approve()
        assert (await lane.wait()).cost == Decimal("11.1")
        yield host


def dollars(totals):
    return [(key, total.cost and str(total.cost)) for key, total in totals.items()]


async def test_each_request_counts_once_under_its_own_day_model_and_node(host, monkeypatch):
    await host.lanes.run("Hi.", "o://worker", scope={"tenant": 7})
    monkeypatch.setattr(host.store, "read", lambda *_: pytest.fail("It read a journal."))
    costs = await host.lanes.costs()
    assert (costs.total.cost, costs.total.tokens) == (Decimal("11.2"), 4000)
    assert dollars(costs.by_day) == [(FIRST, "1"), (SECOND, "10.2")]
    assert dollars(costs.by_model) == [("b", "10"), ("a", "1"), ("c", "0.2")]
    assert dollars(costs.by_node) == [("o://shop", "11"), ("o://worker", "0.2")]
    assert dollars(costs.by_scope) == [('"acme"', "11.1"), ('{"tenant": 7}', "0.1")]
    assert (await host.lanes.info("boss")).cost == 11


@pytest.mark.parametrize(
    ("filters", "total"),
    [
        ({"until": FIRST}, "1"),
        ({"since": SECOND, "until": SECOND}, "10.1"),
        ({"since": date(2027, 3, 3)}, "0"),
        ({"node": "o://worker"}, "0.1"),
        ({"scope": "acme"}, "11.1"),
        ({"scope": None}, "0"),
    ],
)
async def test_totals_keep_to_their_days_node_and_scope(host, filters, total):
    assert str((await host.lanes.costs(**filters)).total.cost) == total


async def test_a_total_with_an_unknown_price_is_unknown_and_keeps_what_is_known(host):
    await host.lanes.run("Hi.", "o://shop", model=Vendor("odd \0 \ud800", None))
    costs = await host.lanes.costs()
    assert dollars(costs.by_day) == [(FIRST, "1"), (SECOND, None)]
    assert costs.total.as_json() == {
        "cost": None,
        "known_cost": "11.1",
        "unpriced": 1,
        "tokens": 4000,
    }


@pytest.mark.parametrize(
    "filters",
    [{"since": "2027-03-01"}, {"until": datetime.now()}, {"since": SECOND, "until": FIRST}],
)
async def test_a_range_that_is_none_is_refused(filters):
    async with running() as host:
        with pytest.raises(OlaneError, match=r"must be a date|is after"):
            await host.lanes.costs(**filters)


async def test_costs_move_with_an_export(host, tmp_path):
    await verify(host, "boss")
    await export_lane(host, "boss", tmp_path / "lane.car")
    async with running(adopt=False) as other:
        await import_lanes(other, tmp_path / "lane.car")
        assert await other.lanes.costs() == await host.lanes.costs()


class StoreThatKeepsNoSpending(MemoryStore):
    def append(self, batch):
        batch.info = batch.info and evolve(batch.info, spending=None)
        return super().append(batch)


async def test_a_store_that_keeps_no_spending_works_and_its_totals_are_unknown():
    node = LaneNode("o://shop", model=Vendor("a"))
    async with running(node, store=StoreThatKeepsNoSpending()) as host:
        lane = await node.run("Hi.", cost_budget=5)
        total = (await host.lanes.costs()).total
    assert (lane.cost, total.cost, total.tokens) == (1, None, 1000)
