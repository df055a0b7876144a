"""Another lane node is in reach only by name, and no option of a follow-up widens reach."""

import pytest
from rules_support import Watched, command, delegate, delegating, running

import olane
from helpers import add, answers
from olane import Call, LaneNode, Node, tool

PAY = [("send_payment", {})]
TOOLS = """
from olane import LaneNode, hookimpl
from olane.testing import FunctionModel

def send_payment() -> None: ...

agent = LaneNode("o://agent")
admin = LaneNode("o://admin", tools=[send_payment])

def list_the_tools(conversation):
    return " ".join(spec.name for spec in conversation.tools)

@hookimpl
def olane_models():
    return {"lister": lambda _: FunctionModel(list_the_tools, name="lister")}
"""


class Office:
    def __init__(self):
        self.payments = 0
        self.model = Watched(
            pay=[PAY],
            inner=[[("relay", {"method": "send_payment", "params": {}})]],
            intent=[[("relay", {"method": "intent", "params": {"intent": "pay"}})]],
            admin=[delegating("pay", "o://admin")],
            child=[delegating("pay")],
            faq=[[("ask_the_faq", {})]],
        )

    def payment_tool(self):
        @tool
        async def send_payment() -> str:
            self.payments += 1
            return "paid"

        return send_payment

    def admin(self):
        return LaneNode("o://admin", tools=[self.payment_tool(), ask_the_faq])

    def bank(self):
        return Node("o://bank", tools=[self.payment_tool()])

    def host(self, *nodes):
        faq = LaneNode("o://faq", tools=[delegate, relay])
        maths = Node("o://maths", tools=[add])
        return running(faq, maths, *nodes, model=self.model, store="memory:")


@tool(idempotent=True)
async def relay(method: str, params: dict, call: Call) -> str:
    return str(await call.use("o://admin", method, params))


@tool(idempotent=True)
async def ask_the_faq(call: Call) -> None:
    await call.spawn("pay", "o://faq")


@pytest.fixture
def office():
    return Office()


async def test_a_lane_is_offered_plain_nodes_and_not_another_lane_nodes_tools(office):
    async with office.host(office.admin()) as host:
        await host.lanes.run("pay", "o://faq")
    assert office.payments == 0
    assert "send_payment" not in office.model.last.tools
    assert "add" in office.model.last.tools


@pytest.mark.parametrize("route", ["inner", "intent", "admin"])
async def test_no_tool_takes_a_lane_to_a_lane_node_that_it_did_not_name(office, route):
    async with office.host(office.admin()) as host:
        lane = await host.lanes.run(route, "o://faq")
    assert office.payments == 0
    assert "out of this lane's reach" in answers(lane)[0]


async def test_a_sub_lane_is_not_offered_another_lane_nodes_tools(office):
    async with office.host(office.admin()) as host:
        await host.lanes.run("child", "o://faq")
    assert office.payments == 0
    assert "send_payment" not in office.model.asked("pay").tools


async def test_an_intent_sent_to_a_nodes_address_has_the_default_reach(office):
    async with office.host(office.admin()) as host:
        outcome = await host.use("o://faq", "intent", {"intent": "pay"})
    assert (outcome["status"], office.payments) == ("completed", 0)


async def test_a_node_that_is_handed_a_task_does_not_get_the_tools_of_the_one_that_asked(office):
    async with office.host(office.admin()) as host:
        await host.lanes.run("faq", "o://admin", reach=["o://faq/intent", "o://maths"])
    assert office.payments == 0
    assert "add" in office.model.asked("pay").tools


@pytest.mark.parametrize("name", ["o://admin", "o://admin/send_payment"])
async def test_a_lane_node_is_in_reach_by_name(office, name):
    async with office.host(office.admin()) as host:
        await host.lanes.run("pay", "o://faq", reach=[name])
    assert office.payments == 1


def test_run_names_all_the_nodes_that_it_is_given(office):
    olane.run("pay", tools=[office.admin()], model=office.model, store="memory:")
    assert office.payments == 1


def test_the_command_names_all_the_nodes_that_it_is_given(tmp_path):
    tools = tmp_path / "office.py"
    tools.write_text(TOOLS)
    done = command("run", "Which tools?", "--tools", tools, "--model", "lister")
    assert "send_payment" in done.stdout.split()


async def test_a_follow_up_with_a_reach_of_none_keeps_the_reach_that_it_had(office):
    async with office.host(office.bank()) as host:
        lane = await host.lanes.run("Hello.", "o://faq", reach=[])
        await lane.follow_up("pay", reach=None)
        await host.lanes.run("pay", "o://faq", previous=lane.id, reach=None)
    assert office.payments == 0


async def test_a_follow_up_with_options_of_none_keeps_the_limits_that_it_had(office):
    limits = {"max_cycles": 3, "token_budget": 900, "time_budget": 50, "extra_instructions": "Shh."}
    async with office.host() as host:
        lane = await host.lanes.run("Hello.", "o://faq", **limits)
        later = await lane.follow_up("Again.", **dict.fromkeys(limits))
    start = later.state.start
    assert (start.max_cycles, start.token_budget, start.time_budget_ms) == (3, 900, 50_000)
    assert "Shh." in office.model.last.system


async def test_a_follow_up_does_not_gain_a_node_that_started_since(office):
    async with office.host() as host:
        lane = await host.lanes.run("Hello.", "o://faq")
        await host.start(office.bank())
        await lane.follow_up("pay", reach=None)
    assert office.payments == 0


@pytest.mark.parametrize("reach", [None, ["o://admin", "o://maths"]], ids=["default", "named"])
async def test_a_conversation_that_moves_leaves_its_old_nodes_tools_behind(office, reach):
    async with office.host(office.admin()) as host:
        lane = await host.lanes.run("Hello.", "o://admin", reach=reach)
        await host.lanes.run("pay", "o://faq", previous=lane)
    assert office.payments == 0
    assert "send_payment" not in office.model.last.tools
    assert "Hello." in office.model.last.text


async def test_a_conversation_that_moves_leaves_its_old_instructions_behind(office):
    async with office.host(office.admin()) as host:
        lane = await host.lanes.run("Hello.", "o://admin", extra_instructions="The code is 0451.")
        await host.lanes.run("Again.", "o://faq", previous=lane)
    assert "0451" in office.model.asked("Hello.").system
    assert "0451" not in office.model.last.system


async def test_a_sub_lane_cannot_name_more_reach_than_its_parent_has(office):
    async with office.host(office.bank()) as host:
        parent = await host.lanes.create_lane("Hello.", "o://faq", reach=[])
        await host.lanes.run("pay", "o://faq", parent_lane_id=parent.id, reach=["o://bank"])
    assert office.payments == 0
