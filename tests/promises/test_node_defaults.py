"""A lane's options as defaults of its node, with which any host can resume its lanes."""

from dataclasses import dataclass

import pytest
from rules_support import ASK, LOOK, Shop, Watched, ask, delegating, refusal, running, say_yes

from helpers import add
from olane import (
    Capability,
    CapabilityResult,
    LaneFailedError,
    LaneNode,
    MaxCyclesError,
    Node,
    OlaneError,
    tool,
)
from olane.plugins.capabilities.evaluate import Evaluate
from olane.plugins.capabilities.execute import Execute


@dataclass
class Verdict:
    cents: int

    def __post_init__(self):
        if self.cents < 0:
            raise ValueError("cents must not be negative")


def verdict(cents):
    return [("final_answer", {"cents": cents})]


def by_keyword(**defaults):
    return LaneNode("o://support", tools=[ask], **defaults)


def by_class_attribute(**defaults):
    return type("Support", (LaneNode,), defaults)("o://support", tools=[ask])


def by_inheritance(**defaults):
    base = type("Base", (LaneNode,), defaults)
    return type("Support", (base,), {})("o://support", tools=[ask])


@pytest.mark.parametrize("make", [by_keyword, by_class_attribute, by_inheritance])
async def test_a_lane_has_the_defaults_of_its_node(make):
    model = Watched(job=[verdict(5)])
    chunks = []
    node = make(
        instructions="Be fair.",
        extra_instructions="Be brief.",
        model=model,
        output=Verdict,
        reach=["o://billing"],
        offer=["wait"],
        max_cycles=60,
        token_budget=5000,
        time_budget=30,
        on_chunk=chunks.append,
    )
    others = Node("o://billing", tools=[add]), Shop().node("o://shop")
    async with running(node, *others, model=Watched("of the host"), store="memory:"):
        lane = await node.run("job")
        assert lane.result == Verdict(5)
    start = lane.state.start
    assert (start.max_cycles, start.token_budget, start.time_budget_ms) == (60, 5000, 30_000)
    assert set(model.last.tools) == {"ask", "add", "wait", "read_result", "final_answer"}
    assert "Be fair.\n\nBe brief." in model.last.system
    assert "step" in [event.type for event in chunks]


async def test_a_request_overrides_a_keyword_which_overrides_a_class_attribute():
    class Support(LaneNode):
        max_cycles = 30
        instructions = "Of the class."

    model = Watched()
    node = Support("o://support", max_cycles=40)
    async with running(node, model=model, store="memory:"):
        plain = await node.run("plain")
        unset = await node.run("unset", max_cycles=None, instructions=None)
        own = await node.run("own", max_cycles=50, instructions="Of the request.")
    assert [lane.max_cycles for lane in (plain, unset, own)] == [40, 40, 50]
    assert ["Of the class." in each.system for each in model.requests] == [True, True, False]
    assert "Of the request." in model.last.system


async def test_a_keyword_of_none_leaves_the_class_attribute():
    class Support(LaneNode):
        instructions = "Never give refunds."

    model = Watched()
    node = Support("o://support", instructions=None)
    async with running(node, model=model, store="memory:"):
        await node.run("Hello.")
    assert "Never give refunds." in model.last.system


async def test_a_result_has_its_nodes_output_class_after_the_host_has_closed():
    node = by_keyword(output=Verdict, model=Watched(job=[verdict(5)]))
    async with running(node, store="memory:"):
        lane = await node.run("job")
    assert lane.result == Verdict(5)


async def test_an_output_of_none_asks_for_prose():
    node = by_keyword(output=Verdict, model=Watched("In words."))
    async with running(node, store="memory:"):
        assert (await node.run("Hello.", output=None)).result == "In words."


async def test_a_tool_with_the_name_of_an_option_is_no_default():
    class Market(LaneNode):
        @tool(read_only=True)
        def offer(self) -> int:
            return 5

        @tool(read_only=True)
        def instructions(self) -> str:
            return "Turn left."

    model = Watched(job=[[("offer", {}), ("instructions", {})]])
    async with running(Market("o://market"), model=model, store="memory:") as host:
        lane = await host.lanes.run("job", "o://market")
    assert lane.sequence[1].result == [5, "Turn left."]
    assert "Turn left." not in model.last.system


@pytest.mark.parametrize("make", [by_keyword, by_class_attribute])
@pytest.mark.parametrize(
    ("defaults", "message"),
    [
        ({"max_cycles": 0}, "max_cycles must be a number above 0"),
        ({"reach": "o://billing"}, "reach must be of type list"),
        ({"offer": "wait"}, "offer must be of type list"),
        ({"instructions": 5}, "instructions must be text, or a function"),
        ({"model": "antropic:claude"}, "Did you mean anthropic"),
        ({"output": Node}, "output cannot be"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
async def test_a_bad_default_is_refused_before_any_lane_runs(host, make, defaults, message):
    with pytest.raises(OlaneError, match=message):
        await host.start(make(**defaults))
    assert "o://support" not in host.nodes


def greeting(call):
    return f"You serve {call.scope}, with {call.deps}."


async def async_greeting(call):
    return greeting(call)


class ByMethod(LaneNode):
    def instructions(self, call):
        return greeting(call)


class ByAsyncMethod(LaneNode):
    async def instructions(self, call):
        return greeting(call)


class ByStaticMethod(LaneNode):
    instructions = staticmethod(greeting)


class ByPlainFunction(LaneNode):
    instructions = greeting


NODES_WITH_A_FUNCTION = {
    "sync": lambda: LaneNode("o://support", instructions=greeting),
    "async": lambda: LaneNode("o://support", instructions=async_greeting),
    "method": lambda: ByMethod("o://support"),
    "async method": lambda: ByAsyncMethod("o://support"),
    "static method": lambda: ByStaticMethod("o://support"),
    "function as a class attribute": lambda: ByPlainFunction("o://support"),
}


@pytest.mark.parametrize("form", NODES_WITH_A_FUNCTION)
async def test_instructions_can_be_a_function_of_the_call(form):
    model = Watched()
    node = NODES_WITH_A_FUNCTION[form]()
    async with running(node, model=model, store="memory:", deps="{}'s books".format):
        await node.run("first", scope="north")
        await node.run("second", scope="south")
    assert "You serve north, with north's books." in model.asked("first").system
    assert "You serve south, with south's books." in model.asked("second").system


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda call: None, "returned a NoneType, not text"), (lambda call: 1 / 0, "ZeroDivision")],
)
async def test_a_lane_does_not_run_without_the_instructions_that_failed(function, message):
    model = Watched()
    node = by_keyword(instructions=function)
    async with running(node, model=model, store="memory:"):
        with pytest.raises(LaneFailedError, match=message):
            await node.run("Hello.")
    assert model.requests == []


async def test_instructions_can_use_a_tool():
    async def instructions(call):
        return f"The limit is {await call.use('o://billing', 'add', {'a': 40, 'b': 2})}."

    model = Watched()
    nodes = by_keyword(instructions=instructions), Node("o://billing", tools=[add])
    async with running(*nodes, model=model, store="memory:") as host:
        await host.lanes.run("Hello.", "o://support")
    assert "The limit is 42." in model.last.system


@pytest.mark.parametrize("form", [str, lambda text: lambda call: text], ids=["text", "function"])
async def test_a_waiting_lane_keeps_the_instructions_that_it_started_with(form):
    model = Watched(job=[ASK])
    async with running(by_keyword(instructions=form("Of Monday.")), model=model) as host:
        await host.lanes.run("job", "o://support", id="job")
    await say_yes("job")

    async with running(by_keyword(instructions=form("Of Tuesday.")), model=model) as host:
        await host.lanes.resume("job")
    assert ["Of Monday." in request.system for request in model.requests] == [True, True]


async def test_a_queued_lane_does_not_start_without_its_function_for_instructions():
    model = Watched()
    async with running(by_keyword(instructions=greeting), model=model) as host:
        await host.lanes.enqueue("Hello.", "o://support", id="job", scope="north")

    async with running(by_keyword(), model=model) as host:
        assert "greeting() for its instructions" in await refusal(host.lanes.resume("job"))
    async with running(by_keyword(instructions=greeting), model=model) as host:
        await host.lanes.resume("job")
    assert ["You serve north" in request.system for request in model.requests] == [True]


async def test_any_host_with_the_node_resumes_with_its_model_and_its_output_class():
    def node():
        model = Watched("private", job=[ASK, verdict(-5), verdict(5)])
        return by_keyword(model=model, output=Verdict)

    async with running(node()) as host:
        await host.lanes.run("job", "o://support", id="job")
    await say_yes("job")

    async with running(node()) as host:
        lane = await (await host.lanes.load("job")).wait()
        assert lane.result == Verdict(5)


async def test_any_host_with_the_node_resumes_with_its_capabilities():
    class RefundFlow(Capability):
        type = "evaluate"
        orchestrates = True

        async def run(self, call):
            return CapabilityResult("stop", await call.use("o://shop", "refund", {"cents": 5}))

    shop = Shop()
    async with running(shop.node(capabilities=[RefundFlow(), Execute()]), model=Watched()) as host:
        await host.lanes.run("job", "o://shop", id="job")
    await say_yes("job")

    async with running(shop.node(capabilities=[RefundFlow(), Execute()]), model=Watched()) as host:
        lane = await host.lanes.resume("job")
    assert (lane.result, shop.done) == ("refunded", ["refund 5"])


async def test_a_nodes_capability_does_not_stand_in_for_a_lanes_own_of_the_same_class():
    class Pay(Capability):
        type = "pay"
        description = "Pay the bill."
        requires_approval = True

        def __init__(self, account):
            self.account = account

        async def run(self, call):
            paid.append(self.account)
            return CapabilityResult(result="paid")

    def paying_from(account):
        return [Evaluate(), Execute(), Pay(account)]

    paid = []
    model = Watched(job=[[("pay", {})]])
    async with running(by_keyword(capabilities=paying_from("petty cash")), model=model) as host:
        await host.lanes.run("job", "o://support", id="job", capabilities=paying_from("savings"))
    await say_yes("job")

    async with running(by_keyword(capabilities=paying_from("petty cash")), model=model) as host:
        message = await refusal(host.lanes.resume("job"))
    assert paid == []
    assert "'pay'" in message


async def test_an_intent_sent_to_the_nodes_address_has_its_defaults():
    model = Watched(job=[verdict(5)])
    node = by_keyword(instructions="Be fair.", model=model, output=Verdict)
    async with running(node, store="memory:") as host:
        outcome = await host.use("o://support", "intent", {"intent": "job"})
    assert outcome["result"] == {"cents": 5}
    assert "Be fair." in model.last.system


async def test_a_sub_lane_on_the_node_has_its_instructions_and_not_its_output():
    model = Watched(job=[delegating("part"), verdict(5)])
    node = Shop().node(instructions="Be fair.", model=model, output=Verdict)
    async with running(node, store="memory:"):
        lane = await node.run("job")
        assert (lane.sequence[1].result, lane.result) == (["watched"], Verdict(5))
    assert "Be fair." in model.asked("part").system


async def test_a_specialist_works_as_its_own_node_says_within_its_parents_reach():
    lead = Watched(job=[delegating("part", "o://support")])
    specialist = Watched("specialist")
    nodes = (
        Shop().node(instructions="Lead.", model=lead, reach=["o://support/intent"]),
        by_keyword(instructions="Specialise.", model=specialist, reach=["o://billing"]),
        Node("o://billing", tools=[add]),
    )
    async with running(*nodes, store="memory:") as host:
        await host.lanes.run("job", "o://shop")
    assert "Specialise." in specialist.last.system
    assert "Lead." not in specialist.last.system
    assert specialist.last.tools == ["ask", "read_result"]


async def test_the_advice_of_the_cycle_limits_error_works():
    model = Watched(job=[LOOK] * 12)
    async with running(Shop().node(), Shop().node("o://roomy", max_cycles=60), model=model) as host:
        with pytest.raises(MaxCyclesError, match=r"\(20 cycles\).* max_cycles=60") as caught:
            await host.lanes.run("job", "o://shop")
        assert "await lane.fork(max_cycles=60)" in str(caught.value)

        later = await caught.value.lane.fork(max_cycles=60)
        assert (later.status, model.last.text.count("card 4242")) == ("completed", 12)
        assert (await host.lanes.run("job", "o://shop", max_cycles=60)).cycles == 25
        assert (await host.lanes.run("job", "o://roomy")).cycles == 25


async def test_an_attribute_of_the_instance_alone_is_no_default_and_the_log_says_so(caplog):
    class Support(LaneNode):
        def __init__(self):
            super().__init__("o://support")
            self.instructions = "Be brief."

    async with running(Support(), model=Watched(job=[]), store="memory:") as host:
        lane = await host.lanes.run("job", "o://support")
    assert "Be brief." not in lane.state.setup.system
    assert "pass instructions= to LaneNode.__init__" in caplog.text


async def test_a_specialist_streams_to_its_own_receiver_outside_its_parents_reach():
    steps = []

    async def receive_stream(data: dict) -> None:
        steps.append(data["type"])

    audit = Node("o://audit", tools=[receive_stream])
    billing = LaneNode("o://billing", stream_to="o://audit")
    desk = LaneNode("o://desk", reach=["o://billing/intent"])
    model = Watched(job=[[("intent", {"intent": "part"})]])
    async with running(audit, billing, desk, model=model, store="memory:"):
        await desk.run("job")
    assert steps == ["stop"]
