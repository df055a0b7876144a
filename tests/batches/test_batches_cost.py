"""A lane that leaves a request in a batch never shows a cost that looks complete."""

from decimal import Decimal

import pytest
from batches_support import (
    answer_at_once,
    ended,
    finished,
    intent_of,
    office,
    quick_model,
)

from billing_server import errored, text, turns_taken, use
from helpers import until
from olane import BudgetError, Call, Capability, CapabilityResult, Conversation, tool
from olane.records import Notice


async def total(host):
    return (await host.lanes.costs()).total


async def test_a_lane_that_reads_all_its_replies_has_a_cost(server, store):
    async with office(store) as (host, node):
        lane = await ended(await node.run("A1"))
        assert (await total(host)).cost == lane.cost > 0


@pytest.mark.parametrize("message", ["max_tokens: too many", "prompt is too long"])
async def test_a_request_that_failed_costs_nothing(server, store, message):
    server.script = lambda _: errored("invalid_request_error", message)
    async with office(store) as (_, node):
        lane = await ended(await node.run("A1"))
    assert (lane.status, lane.cost) == ("failed", Decimal(0))


async def test_a_cancel_makes_the_cost_unknown(server, store):
    server.is_holding = True
    async with office(store) as (host, node):
        lane = await node.run("A1")
        await until(lambda: server.batches)
        await lane.cancel()
    async with office(store) as (host, _):
        assert (await host.lanes.load(lane.id)).cost is None
        assert (await total(host)).unpriced == 1


async def test_a_change_of_model_makes_the_cost_unknown_and_keeps_to_the_budget(server, store):
    server.is_holding = True
    async with office(store) as (host, node):
        within = await node.run("A1", cost_budget=1)
        beyond = await node.run("A2", cost_budget=0.000001)
        await until(lambda: server.batches)
        within = await host.lanes.resume(within.id, model="anthropic")
        with pytest.raises(BudgetError, match="its cost_budget is"):
            await host.lanes.resume(beyond.id, model="anthropic")
        assert (within.result, within.cost) == ("Refunded A1.", None)
        figures = await total(host)
    assert (figures.cost, figures.unpriced) == (None, 2)
    assert figures.known_cost > 0


async def test_results_that_are_gone_make_the_cost_unknown(server, store):
    server.script = answer_at_once
    async with office(store, model=quick_model(gather_seconds=60)) as (_, node):
        lane = await node.run("A1", cost_budget=1)
    server.batches.clear()
    async with office(store) as (host, _):
        lane = await finished(host, lane)
        assert (lane.result, lane.cost, (await total(host)).unpriced) == ("Done: A1", None, 1)


async def test_a_sub_lane_that_left_its_batch_makes_its_parents_cost_unknown(server, store):
    @tool(read_only=True)
    async def delegate(call: Call) -> str:
        """Hand it on."""
        return (await call.spawn("child")).result

    def script(request):
        if intent_of(request) == "child" or turns_taken(request):
            return [text("Done.")]
        server.is_holding = True  # the child's batch
        return [use("delegate")]

    server.script = script
    async with office(store, tools=[delegate]) as (host, node):
        parent = await node.run("parent", cost_budget=1)
        await until(lambda: len(server.batches) == 2)
        (child,) = [info for info in await host.lanes.list() if info.parent]
        await host.lanes.resume(child.id, model="anthropic")
        server.release()
        await ended(parent)
        assert (parent.result, parent.cost, (await total(host)).unpriced) == ("Done.", None, 1)


async def test_a_cancel_of_a_call_that_stays_for_its_reply_makes_the_cost_unknown(server, store):
    class Consult(Capability):
        type = "consult"
        description = "Ask aside."
        parameters = {"type": "object"}

        async def run(self, call):
            aside = Conversation("", (), [Notice("aside")], aside=True)
            return CapabilityResult(result=(await call.runner.ask_model(call, aside)).text)

    def script(_):
        server.is_holding = True  # the next batch
        return [use("consult")]

    server.script = script
    async with office(store, host_options={"plugins": [Consult()]}) as (host, node):
        lane = await node.run("A1")
        await until(lambda: len(server.batches) == 2)
        await lane.cancel()
        assert (lane.cost, (await total(host)).unpriced) == (None, 1)
