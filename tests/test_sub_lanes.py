"""Lanes within lanes."""

import asyncio

import pytest

from helpers import Gate, add, answers, by_intent
from olane import Call, Host, LaneNode, Limits, Node, OlaneError, tool
from olane._lanes.slots import Slot
from olane.records import Reply, ToolCall, Usage


@tool(idempotent=True)
async def delegate(intent: str, call: Call, options: dict | None = None):
    child = await call.spawn(intent, **options or {})
    return {"id": child.id, "result": child.result, "error": child.error}


def delegating(intent, **options):
    return [("delegate", {"intent": intent, "options": options})]


async def child_of(host, lane):
    (child_id,) = lane.state.children
    return await host.lanes.load(child_id)


async def test_a_parent_records_its_child_s_cid_and_tokens(host, play):
    model = by_intent(parent=[delegating("child")], child=[Reply("Hi.", usage=Usage(7, 3))])
    agent = await host.start(LaneNode("o://agent", tools=[delegate]))
    parent = await agent.run("parent", model=model, scope="acme")
    child = await child_of(host, parent)

    assert parent.sequence[1].result[0]["result"] == "Hi."
    assert parent.state.children[child.id] == bytes(child.to_cid())
    assert (child.info.parent, child.scope, parent.usage) == (parent.id, "acme", Usage(7, 3))


async def test_a_child_has_no_more_reach_or_budget_than_its_parent(host):
    await host.start(Node("o://maths", tools=[add]))
    await host.start(LaneNode("o://secret", tools=[Gate().tool]))
    greedy = {
        "reach": ["o://secret", "o://maths"],
        "max_cycles": 99,
        "token_budget": 10**6,
    }
    arguments = f'{{"intent": "child", "options": {greedy}}}'.replace("'", '"')
    asks = Reply(calls=(ToolCall("1", "delegate", arguments),), usage=Usage(30, 10))
    model = by_intent(parent=[asks, delegating("child", node="o://secret")], child=[])
    agent = await host.start(LaneNode("o://agent", tools=[delegate]))
    parent = await agent.run(
        "parent",
        model=model,
        reach=["o://maths/add"],
        max_cycles=9,
        token_budget=100,
        time_budget=60,
    )

    start = (await child_of(host, parent)).state.start
    assert (set(start.reach), start.scope) == ({"o://agent", "o://maths/add"}, "null")
    assert (start.max_cycles, start.token_budget) == (9, 60)
    assert 0 < start.time_budget_ms <= 60_000
    assert "o://secret is out of this lane's reach" in answers(parent)[1]


async def test_a_specialist_s_intent_is_a_sub_lane(host):
    await host.start(LaneNode("o://maths", tools=[add]))
    model = by_intent(
        parent=[[("intent", {"intent": "child"})]], child=[[("add", {"a": 1, "b": 1})], "Two."]
    )
    agent = await host.start(LaneNode("o://agent"))
    parent = await agent.run("parent", model=model, reach=["o://maths", "o://maths/intent"])

    child = await child_of(host, parent)
    assert (child.info.node, child.state.start.caller, answers(child)) == (
        "o://maths",
        "o://agent",
        ["2"],
    )
    assert parent.sequence[1].result[0]["result"] == "Two."


async def test_a_waiting_child_makes_its_parent_wait_and_a_restart_reattaches(tmp_path):
    gate = Gate(requires_approval=True)
    gate.opened.set()
    model = by_intent(
        top=[delegating("middle")], middle=[delegating("leaf")], leaf=[[("block", {})]]
    )
    given = {"store": f"sqlite:///{tmp_path}/lanes.db", "model": model}
    async with Host(**given) as host:
        top = await (await host.start(LaneNode("o://agent", tools=[delegate, gate.tool]))).run(
            "top"
        )
        assert [wait.kind for wait in top.waiting_on] == ["lane"]
        assert [(lane.intent, wait.method) for lane, wait in await top.open_waits()] == [
            ("leaf", "block")
        ]

    async with Host(**given, max_lanes=1) as host:
        await host.start(LaneNode("o://agent", tools=[delegate, gate.tool]))
        top = await host.lanes.load(top.id)
        await top.approve()
        assert ((await top.wait()).result, gate.calls) == ("Done.", 1)
        assert [info.status for info in await host.lanes.list()] == ["completed"] * 3


@pytest.mark.parametrize("waits", [False, True])
async def test_cancellation_descends(host, waits):
    gate = Gate(requires_approval=waits)
    model = by_intent(
        top=[delegating("middle")], middle=[delegating("leaf")], leaf=[[("block", {})]]
    )
    top = await (await host.start(LaneNode("o://agent", tools=[delegate, gate.tool]))).submit(
        "top", model=model
    )
    await (top.wait() if waits else gate.entered.wait())
    await top.cancel()

    assert [info.status for info in await host.lanes.list()] == ["cancelled"] * 3


async def test_a_cancelled_child_lets_its_waiting_parent_go_on(host):
    model = by_intent(parent=[delegating("child")], child=[[("block", {})]])
    agent = await host.start(
        LaneNode("o://agent", tools=[delegate, Gate(requires_approval=True).tool])
    )
    parent = await agent.run("parent", model=model)
    await (await host.lanes.load(parent.waiting_on[0].lane)).cancel()

    assert (await parent.wait()).sequence[1].result[0]["error"] == "The lane was cancelled."


async def test_parents_that_fill_every_slot_do_not_shut_their_children_out():
    async def by_hand():
        return (await agent.run("child")).result

    model = by_intent(parent=[delegating("child"), [("by_hand", {})]], child=[])
    async with Host(store="memory:", model=model, max_lanes=3) as host:
        agent = await host.start(LaneNode("o://agent", tools=[delegate, by_hand]))
        async with asyncio.timeout(60):
            lanes = await asyncio.gather(*(agent.run("parent") for _ in range(20)))
        assert {answers(lane)[1] for lane in lanes} == {"Done."}
        assert host.lanes._supervisor.slots._value == 3


async def test_sub_lanes_go_only_so_deep():
    async with Host(
        store="memory:", model=by_intent(down=[delegating("down")]), limits=Limits(lane_depth=2)
    ) as host:
        await (await host.start(LaneNode("o://agent", tools=[delegate]))).run("down")
        deepest, *others = await host.lanes.list()
        assert (len(others), answers(await host.lanes.load(deepest.id))) == (
            2,
            ["Sub-lanes go at most 2 deep (Limits.lane_depth)."],
        )


async def test_a_lane_can_be_made_under_a_parent_by_its_id(host):
    agent = await host.start(LaneNode("o://agent"))
    parent = await host.lanes.create_lane("Parent.", agent, max_cycles=3)
    child = await host.lanes.create_lane("Child.", agent, parent_lane_id=parent.id)
    await parent.cancel()

    assert (child.max_cycles, child.status) == (3, "cancelled")
    with pytest.raises(OlaneError, match="is cancelled"):
        await agent.run("Late.", parent_lane_id=parent.id)


async def test_two_branches_that_come_back_for_their_lanes_slot_do_not_shut_each_other_out():
    slots = asyncio.Semaphore(1)
    slot = Slot(slots)
    await slot.acquire()
    first = asyncio.create_task(slot.released_during(slots.acquire()))  # another lane takes it
    await asyncio.sleep(0)
    second = asyncio.create_task(slot.released_during(asyncio.sleep(0)))
    for _ in range(3):
        await asyncio.sleep(0)
    slots.release()
    await asyncio.wait_for(asyncio.gather(first, second), 10)
    slot.close()
    assert not slots.locked()
