"""Trouble around a sub-lane is not reported to its parent as that sub-lane's failure."""

import asyncio

from calls_support import calling, paying, refunding
from calls_time import clock as clock
from rules_support import refusal, running, until_ended

from helpers import Gate, answers, by_intent, until
from olane import Call, LaneNode, ModelError, Policy, StoreError, tool
from olane.plugins.stores.memory import MemoryStore
from olane.plugins.transports.zeromq.leader import Leader
from olane.records import Reply, Usage
from olane.testing import FunctionModel, ScriptedModel

DOWN = ModelError("Overloaded.", retry_after=40)


def planning(intent, **more):
    return calling("multiple_step", steps=[{"id": "a", "intent": intent, **more}])


def desk(model, *tools, **defaults):
    return LaneNode("o://desk", tools=tools, model=model, offer=["multiple_step"], **defaults)


class Unreadable(MemoryStore):
    is_down = False

    async def info(self, ref):
        if self.is_down:
            raise StoreError("The database is restarting.")
        return await super().info(ref)


async def test_a_store_that_fails_under_a_plan_does_not_fail_the_step(clock):
    store = Unreadable()
    refunds = []

    async def break_the_store() -> None:
        store.is_down = True

    model = by_intent(
        job=[planning("part")], part=[calling("break_the_store"), calling("refund", cents=5)]
    )
    node = desk(model, break_the_store, refunding(refunds))
    async with running(node, store=store) as host:
        assert "restarting" in await refusal(node.run("job", id="job"))
        store.is_down = False
        clock.skip(3)
        lane = await host.lanes.resume("job")
        await lane.approve()
        await lane.wait()
    assert (refunds, answers(lane)) == ([5], ['{"a":{"result":"Done."}}'])


async def test_a_sub_lane_that_is_asked_for_as_the_host_closes_starts_in_the_next_one():
    gate = Gate()

    @tool(idempotent=True)
    async def hand_over(call: Call) -> str:
        await gate.tool()
        return (await call.spawn("part")).result

    model = by_intent(job=[calling("hand_over")], part=[])
    async with running(desk(model, hand_over)) as host:
        await host.lanes.submit("job", "o://desk", id="job")
        await gate.entered.wait()
        asyncio.get_running_loop().call_later(0.05, gate.opened.set)
    async with running(desk(model, hand_over)) as host:
        assert answers(await host.lanes.resume("job")) == ["Done."]


async def skip_until(clock, task):
    while not task.done():
        clock.skip(1)
        await asyncio.sleep(0.01)
    return await task


async def test_an_outage_in_a_sub_lane_is_sat_through_and_spends_none_of_its_parents_time(clock):
    def think(conversation):
        if conversation.messages[0].text.endswith("part"):
            return DOWN if clock.now < clock.start + 30_000 else "Done."
        return planning("part") if len(conversation.messages) == 1 else "All done."

    node = desk(FunctionModel(think), time_budget=20)
    async with running(node, store="memory:"):
        lane = await skip_until(clock, asyncio.create_task(node.run("job")))
    assert lane.result == "All done."


async def test_a_tool_that_cannot_wait_stays_with_its_sub_lanes_through_a_long_outage(clock):
    async def handle(call: Call) -> str:
        return (await call.spawn("middle")).result

    def think(conversation):
        intent = conversation.messages[0].text.split()[-1]
        if intent == "leaf":
            return DOWN if clock.now < clock.start + 100_000 else "Done."
        if len(conversation.messages) > 1:
            return conversation.messages[-1][0].text
        return calling("handle") if intent == "job" else planning("leaf")

    node = desk(FunctionModel(think), handle)
    async with running(node, store="memory:"):
        lane = await skip_until(clock, asyncio.create_task(node.run("job")))
    assert lane.result == '{"a":{"result":"Done."}}'


async def test_a_rate_limit_between_the_parts_of_a_summary_pays_for_none_twice(clock):
    parts = []
    free_at = 0

    @tool(read_only=True)
    async def page() -> str:
        return "word " * 180

    def think(conversation):
        nonlocal free_at
        if not conversation.aside:
            return "Done." if parts else calling("page")
        if clock.now < free_at:
            return ModelError("Rate limited.", retry_after=5)
        free_at = clock.now + 5000
        parts.append(conversation.messages[0].text)
        return Reply("A summary.", usage=Usage(10, 0))

    model = FunctionModel(think)
    model.context_tokens = 4000
    node = desk(model, page, max_cycles=500)
    async with running(node, store="memory:"):
        lane = await skip_until(clock, asyncio.create_task(node.run("job")))
    assert lane.result == "Done."
    assert len(set(parts)) == len(parts) == lane.usage.total_tokens // 10 > 1


async def test_a_lane_that_lacks_its_function_for_a_sub_lanes_instructions_waits_for_it():
    def words(call):
        return "Be brief."

    def node():
        model = by_intent(job=[calling("refund", cents=5), planning("part")], part=[])
        return desk(model, refunding([]))

    async with running(node()) as host:
        await (await host.lanes.run("job", "o://desk", id="job", instructions=words)).approve()
    async with running(node()) as host:
        assert "words()" in await refusal(host.lanes.resume("job"))
        lane = await host.lanes.resume("job", instructions=words)
    assert answers(lane)[1] == '{"a":{"result":"Done."}}'


async def test_an_approved_sub_lane_that_runs_on_another_store_is_never_said_to_be_refused():
    class AskFirst(Policy):
        name = "ask-first"

        def __init__(self, version):
            self.version = version

        async def check(self, call):
            return "ask" if call.method == "intent" else None

    def front(version):
        model = ScriptedModel([planning("part", node="o://billing"), "Done."])
        node = desk(model, reach=["o://billing/intent"])
        return running(node, transport="ipc", plugins=[AskFirst(version)])

    gate = Gate()
    billing = LaneNode(
        "o://billing", tools=[gate.tool], model=ScriptedModel([calling("block"), "Ok."])
    )
    async with (
        Leader(),
        running(billing, transport="ipc", store="memory:", plugins=[AskFirst("1")]),
    ):
        async with front("1") as host:
            await (await host.lanes.run("job", "o://desk", id="job")).approve()
            await host.lanes.take_over("job")
            await gate.entered.wait()
        async with front("2") as host:
            lane = await host.lanes.resume("job")
        gate.opened.set()
    assert [wait.kind for wait in lane.waiting_on] == ["outcome"]


async def test_a_lane_goes_on_by_itself_when_a_remote_node_is_rolled_back():
    paid = []

    @tool(name="pay", requires_approval=True)
    async def renamed(amount: int) -> None:
        paid.append("by the new version")

    def payments(pay):
        return running(LaneNode("o://pay", tools=[pay]), transport="ipc", store="memory:")

    pay = paying(paid, requires_approval=True)
    node = desk(ScriptedModel([calling("pay", cents=5), "Done."]), reach=["o://pay"])
    async with Leader(), running(node, transport="ipc", adopt=True) as host:
        async with payments(pay):
            lane = await node.run("Pay.", id="job")
        async with payments(renamed):
            await lane.approve()
            await until(lambda: "parameters of pay()" in (lane.blocked or ""))
        async with payments(pay):
            await until_ended(host, "job")
    assert paid == [5]
