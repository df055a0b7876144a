"""No sub-lane, follow-up or wrapper is a way around a policy, an approval or a lane's reach."""

import functools

import pytest

from helpers import add, answers, by_intent
from olane import Call, Host, LaneNode, Node, OlaneError, tool
from olane.plugins.policy import PatternPolicy
from olane.testing import FunctionModel, ScriptedModel

TELLS_ITS_TOOLS = FunctionModel(lambda talk: " ".join(each.name for each in talk.tools))


async def test_a_sub_lane_on_another_node_meets_the_policy():
    steps = [("multiple_step", {"steps": [{"id": "a", "intent": "child", "node": "o://shop"}]})]
    model, rules = by_intent(parent=[steps], child=[]), [PatternPolicy(deny=["o://shop"])]
    async with Host(store="memory:", model=model, plugins=rules) as host:
        await host.start(LaneNode("o://shop", description="The shop."))
        lane = await (await host.start(LaneNode("o://agent"))).run("parent", reach=["o://shop"])
        assert "denies" in answers(lane)[0]
        assert [info.intent for info in await host.lanes.list()] == ["parent"]


async def test_a_follow_up_keeps_the_model_and_has_the_policies_of_today():
    private, rules = FunctionModel(lambda _: "Kept.", name="private"), PatternPolicy(deny=["o://b"])
    async with Host(model=private, plugins=[rules]) as host:
        lane = await (await host.start(LaneNode("o://a"))).run("A secret.")
    async with Host(model=TELLS_ITS_TOOLS, plugins=[rules]) as host:
        await host.start(LaneNode("o://a"))
        with pytest.raises(OlaneError, match="private"):
            await (await host.lanes.load(lane.id)).follow_up("More.")
    async with Host(model=private) as host:
        await host.start(LaneNode("o://a"))
        later = await (await host.lanes.load(lane.id)).follow_up("More.")
        assert (later.result, later.state.start.policies) == ("Kept.", ())


async def test_a_specialist_has_its_own_tools(host):
    def turn(talk):
        if "child" in talk.messages[0].text:
            return " ".join(each.name for each in talk.tools)
        return "Done." if len(talk.messages) > 1 else [("intent", {"intent": "child"})]

    await host.start(LaneNode("o://maths", tools=[add], description="Sums."))
    agent = await host.start(LaneNode("o://agent"))
    lane = await agent.run("Go.", reach=["o://maths/intent"], model=FunctionModel(turn))
    (child,) = lane.state.children
    assert "add" in (await host.lanes.load(child)).result.split()


async def test_a_node_under_an_address_is_not_a_tool_of_that_address(host):
    async def delegate(call: Call):
        return (await call.spawn("Go.", reach=["o://shop/admin"], model=TELLS_ITS_TOOLS)).result

    await host.start(Node("o://shop", tools=[tool(lambda: 1, name="admin")]))
    await host.start(Node("o://shop/admin", tools=[tool(lambda: 1, name="wipe")]))
    agent = await host.start(LaneNode("o://agent", tools=[delegate]))
    offered = (await agent.run("Go.", reach=["o://shop/admin"], model=TELLS_ITS_TOOLS)).result
    assert {"admin", "wipe"} & set(offered.split()) == {"wipe"}
    lane = await agent.run(
        "Go.", reach=["o://shop"], model=ScriptedModel([[("delegate", {})], "."])
    )
    assert "delegate" in answers(lane)[0]
    assert "wipe" not in answers(lane)[0]


async def test_a_model_cannot_read_another_lane(host):
    hr = await host.start(LaneNode("o://hr"))
    await hr.run("Salaries?", id="payroll", model=ScriptedModel(["A million."]))
    many = [tool(lambda: 1, name=f"other{number}") for number in range(50)]
    read = ("use", {"address": "o://a", "method": "replay", "params": {"cid": "payroll"}})
    agent = await host.start(LaneNode("o://a", tools=many))
    lane = await agent.run("Go.", reach=[], model=ScriptedModel([[read], "Done."]))
    assert lane.sequence[1].calls[0].result.error
    assert "million" not in answers(lane)[0]


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **options):
        return function(*args, **options)

    return wrapper


async def test_wrappers_and_overrides_keep_a_tool_gated(host):
    @logged
    @logged
    @tool(requires_approval=True)
    def twice(): ...

    @functools.cache
    @tool(requires_approval=True)
    def cached(): ...

    class Base(Node):
        @logged
        @logged
        @tool(requires_approval=True)
        def method(self): ...

        @tool(requires_approval=True)
        def overridden(self): ...

    class Derived(Base):
        @tool(timeout=5)
        def overridden(self): ...

    await host.start(Derived("o://a", tools=[twice, cached]))
    methods = (await host.use("o://a", "handshake"))["methods"]
    gated = {name for name, method in methods.items() if method["requiresApproval"]}
    assert gated == {"twice", "cached", "method", "overridden"}
