"""No option takes a lane into another scope, or tells it anything of one."""

import pytest
from rules_support import ASK, Watched, ask, refusal, running

from helpers import answers
from olane import Call, LaneNode, tool


@pytest.fixture
def served():
    """The deps with which the tool `whose` ran."""
    return []


@pytest.fixture
async def host(served):
    @tool(read_only=True)
    async def whose(call: Call) -> str:
        served.append(call.deps)
        return call.deps

    @tool(idempotent=True)
    async def carry_on(call: Call) -> str:
        child = await call.spawn("whose", previous="north-lane")
        return child.result

    node = LaneNode("o://agent", tools=[ask, whose, carry_on])
    model = Watched(ask=[ASK], whose=[[("whose", {})]], spawn=[[("carry_on", {})]])
    async with running(node, model=model, store="memory:", deps="{}'s books".format) as host:
        yield host


def in_the_north(host, intent):
    return host.lanes.run(intent, "o://agent", id="north-lane", scope="north")


@pytest.mark.parametrize("scope", ["south", None])
@pytest.mark.parametrize("start", ["run", "enqueue", "create_lane"])
async def test_a_parent_of_another_scope_is_not_found(host, served, scope, start):
    await in_the_north(host, "ask")
    begin = getattr(host.lanes, start)
    message = await refusal(begin("whose", "o://agent", scope=scope, parent_lane_id="north-lane"))
    assert (served, [info.id for info in await host.lanes.list()]) == ([], ["north-lane"])
    assert "No lane" in message


@pytest.mark.parametrize("option", ["previous", "parent_lane_id"])
@pytest.mark.parametrize("intent", ["ask", "Hello."], ids=["waiting", "completed"])
async def test_a_lane_of_another_scope_looks_like_one_that_does_not_exist(host, option, intent):
    def from_the_south():
        return host.lanes.run("whose", "o://agent", scope="south", **{option: "north-lane"})

    of_no_lane = await refusal(from_the_south())
    await in_the_north(host, intent)
    assert await refusal(from_the_south()) == of_no_lane
    assert "No lane" in of_no_lane


async def test_a_sub_lane_learns_nothing_of_another_scopes_lane_by_following_it(host, served):
    of_no_lane = await host.lanes.run("spawn", "o://agent", scope="south")
    await in_the_north(host, "ask")
    lane = await host.lanes.run("spawn", "o://agent", scope="south")
    assert (answers(lane), served) == (answers(of_no_lane), [])


async def test_a_follow_up_cannot_take_a_conversation_into_another_scope(host, served):
    lane = await in_the_north(host, "Hello.")
    assert "No lane" in await refusal(lane.follow_up("whose", scope="south"))
    assert served == []


async def test_a_child_and_a_follow_up_have_the_scope_that_they_share_or_leave_out(host, served):
    lane = await in_the_north(host, "ask")
    await host.lanes.run("whose", "o://agent", parent_lane_id=lane.id)
    child = await host.lanes.run("whose", "o://agent", parent_lane_id=lane.id, scope="north")
    await lane.cancel()
    later = await lane.follow_up("whose")
    assert served == ["north's books"] * 3
    assert (child.scope, later.scope) == ("north", "north")


async def test_a_sub_lane_that_is_given_another_scope_is_refused(host):
    @tool(idempotent=True)
    async def cross(call: Call) -> str:
        return (await call.spawn("whose", "o://agent", scope="south")).result

    node = await host.start(LaneNode("o://front", tools=[cross], reach=["o://agent"]))
    lane = await node.run("cross", scope="north", model=Watched(cross=[[("cross", {})]], whose=[]))
    assert "has its parent's scope" in answers(lane)[0]
    assert lane.state.children == {}
