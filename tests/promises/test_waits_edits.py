"""An approver may edit a call's arguments."""

import json
from dataclasses import dataclass
from typing import Annotated

import pytest
from calls_support import calling, delegate, only_wait, refunding
from calls_support import site as site
from pydantic import AfterValidator, StringConstraints

from durability.victims import KILLED, die
from helpers import answers, by_intent
from olane import Call, Capability, CapabilityResult, Host, LaneNode, Node, OlaneError, Policy, tool
from olane.plugins.policy import PatternPolicy
from olane.testing import FunctionModel, ScriptedModel

TURNS = [calling("refund", cents=500), "Done."]


class Limit(Policy):
    name = "limit"

    def __init__(self):
        self.seen = []

    async def check(self, call):
        self.seen.append(call.arguments["cents"])
        return "deny" if call.arguments["cents"] > 1000 else "ask"


def both_forms(lane, key):
    attempt = lane.state.calls[key].attempt
    return json.loads(attempt.requested), json.loads(attempt.arguments)


async def test_edited_arguments_are_run_told_and_recorded_across_a_restart(site):
    refunds = []
    async with site.host(TURNS, [refunding(refunds)]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
    async with site.host() as without_the_tool:
        await (await without_the_tool.lanes.load(lane.id)).approve(arguments={"cents": 50})
    async with site.host(TURNS, [refunding(refunds)]) as host:
        await host.lanes.resume(lane.id)
        lane = await host.lanes.replay(lane.id)
    assert refunds == [50]
    assert both_forms(lane, "1.1") == ({"cents": 500}, {"cents": 50})
    (told,) = answers(lane)
    assert 'changed its arguments to {"cents":50}' in told
    assert told.endswith("refunded")


async def test_arguments_that_were_left_as_they_were_are_not_told_as_an_edit(site):
    async with site.host(TURNS, [refunding([])]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await lane.approve(arguments={"cents": 500})
        await lane.wait()
    assert answers(lane) == ["refunded"]


@pytest.mark.parametrize("has_the_tool", [True, False])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"cents": "a few"}, "cents"),
        ({}, "cents"),
        ({"cents": 5, "to": "x"}, "to"),
        ([5], "object"),
    ],
)
async def test_arguments_that_do_not_fit_are_refused_and_leave_the_wait_open(
    site, arguments, cause, has_the_tool
):
    refunds = []
    async with site.host(TURNS, [refunding(refunds)]) as host, site.host() as web:
        lane = await host.lanes.run("Go.", "o://shop")
        handle = lane if has_the_tool else await web.lanes.load(lane.id)
        with pytest.raises(OlaneError, match=cause):
            await handle.approve(arguments=arguments)
        await handle.approve(arguments={"cents": 50})
        await lane.wait()
    assert refunds == [50]


def whole_dollars(cents):
    if cents % 100:
        raise ValueError("it must be whole dollars")
    return cents


async def test_an_edit_that_only_the_tools_own_validator_refuses_is_asked_about_again(site):
    refunds = []

    @tool(requires_approval=True)
    async def refund(cents: Annotated[int, AfterValidator(whole_dollars)]) -> None:
        refunds.append(cents)

    async with site.host(TURNS, [refund]) as host, site.host() as web:
        lane = await host.lanes.run("Go.", "o://shop")
        with pytest.raises(OlaneError, match="whole dollars"):
            await lane.approve(arguments={"cents": 50})
        await (await web.lanes.load(lane.id)).approve(arguments={"cents": 50})
        again = await only_wait(await lane.wait())
        assert (again.call, refunds) == ("1.1~2", [])
        assert "whole dollars" in again.question
        await lane.approve(again.call, arguments={"cents": 100})
        await lane.wait()
    assert refunds == [100]


async def test_an_edit_that_the_tool_would_get_in_another_form_is_shown_before_it_runs(site):
    deployed = []

    @tool(requires_approval=True)
    async def deploy(target: Annotated[str, StringConstraints(to_lower=True)]) -> None:
        deployed.append(target)

    async with site.host([calling("deploy", target="staging"), "Done."], [deploy]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await lane.approve(arguments={"target": "Production"})
        again = await only_wait(await lane.wait())
        assert (again.arguments, deployed) == ('{"target":"production"}', [])
        await lane.approve(again.call)
        await lane.wait()
    assert deployed == ["production"]
    assert both_forms(lane, "1.1") == ({"target": "staging"}, {"target": "production"})


async def test_an_edit_that_drops_an_argument_shows_its_default_before_it_runs(site):
    deployed = []

    @tool(requires_approval=True)
    async def deploy(build: int, target: str = "production") -> None:
        deployed.append((build, target))

    async with site.host([calling("deploy", build=1, target="staging"), "Done."], [deploy]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await lane.approve(arguments={"build": 2})
        again = await only_wait(await lane.wait())
    assert json.loads(again.arguments) == {"build": 2, "target": "production"}
    assert deployed == []


async def test_a_policy_that_would_ask_about_the_edit_does_not_ask_its_author_again(site):
    refunds = []
    policy = Limit()
    async with site.host(TURNS, [refunding(refunds)], plugins=[policy]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await lane.approve(arguments={"cents": 900})
        assert (await lane.wait()).result == "Done."
    assert policy.seen[-1] == 900
    assert refunds == [900]


async def run_an_edit_that_is_denied(site, refunds):
    async with site.host(TURNS, [refunding(refunds)], plugins=[Limit()]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await lane.approve(arguments={"cents": 5000})
        return await lane.wait()


async def test_an_edit_cannot_pass_a_policy_that_denies_it(site):
    refunds = []
    lane = await run_an_edit_that_is_denied(site, refunds)
    assert refunds == []
    assert "The policy 'limit' denies refund()" in answers(lane)[0]


async def test_the_model_is_told_that_it_was_an_edit_that_a_policy_denied(site):
    """Or it would conclude that its own arguments are not allowed."""
    lane = await run_an_edit_that_is_denied(site, [])
    assert '{"cents":5000}' in answers(lane)[0]


async def test_the_same_edit_again_does_nothing_and_any_other_approval_raises(site):
    refunds = []
    async with site.host(TURNS, [refunding(refunds)]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        for _ in range(2):
            await lane.approve("1.1", arguments={"cents": 50})
        for other in ({"cents": 60}, None):
            with pytest.raises(OlaneError, match="already has another answer"):
                await lane.approve("1.1", arguments=other)
        await lane.wait()
    assert refunds == [50]


def bank(site, is_idempotent, *, dies=False):
    @tool(requires_approval=True, idempotent=is_idempotent)
    async def refund(cents: int, call: Call) -> None:
        site.note("refunded", cents, call.idempotency_key)
        if dies:
            die()

    return site.host(TURNS, [refund])


async def die_in_an_edited_call(site, is_idempotent):
    async with bank(site, is_idempotent, dies=True) as host:
        lane = await host.lanes.run("Go.", "o://shop", id="job")
        await lane.approve(arguments={"cents": 50})
        await lane.wait()


@pytest.mark.parametrize("is_idempotent", [True, False])
async def test_a_call_that_is_repeated_after_a_crash_keeps_its_edit(site, is_idempotent):
    assert await site.run(die_in_an_edited_call, is_idempotent) == KILLED
    async with bank(site, is_idempotent) as host:
        lane = await host.lanes.resume("job")
        if not is_idempotent:
            wait = await only_wait(lane)
            assert (wait.kind, wait.arguments) == ("outcome", '{"cents":50}')
            await lane.resolve(wait.call, retry=True)
        assert (await lane.wait()).result == "Done."
    first, second = site.noted("refunded")
    assert first == second
    assert first.startswith("50 ")
    assert '{"cents":50}' in answers(lane)[0]


async def test_an_edited_inner_call_runs_once_though_its_tool_asks_for_the_old_values_again(site):
    refunds = []

    @tool(idempotent=True)
    async def settle(call: Call) -> str:
        done = await call.use("o://shop", "refund", {"cents": 500})
        await call.ask("Send a receipt?")
        return done

    turns = [calling("settle"), "Done."]
    async with site.host(turns, [settle, refunding(refunds)]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await lane.approve(arguments={"cents": 50})
        await (await lane.wait()).answer("no")
    async with site.host(turns, [settle, refunding(refunds)]) as host:
        lane = await host.lanes.resume(lane.id)
    assert refunds == [50]
    assert both_forms(lane, "1.1.1") == ({"cents": 500}, {"cents": 50})
    assert 'refund() changed its arguments to {"cents":50}' in answers(lane)[0]


async def test_a_sub_lanes_call_can_be_edited_through_its_parent(site):
    refunds = []
    model = by_intent(parent=[calling("delegate", intents=["child"])], child=TURNS[:1])
    async with site.host(tools=[delegate, refunding(refunds)], model=model) as host:
        lane = await host.lanes.run("parent", "o://shop")
        await lane.approve("1.1.1/1.1", arguments={"cents": 50})
        (child_id,) = (await lane.wait()).state.children
        child = await host.lanes.load(child_id)
    assert refunds == [50]
    assert both_forms(child, "1.1") == ({"cents": 500}, {"cents": 50})
    assert '{"cents":50}' in answers(child)[0]


async def hand_over_with_an_edit(site):
    """A lane spawns one on another node, and the approver changes the intent. Returns both."""

    @tool(idempotent=True)
    async def hand_over(call: Call) -> str:
        return (await call.spawn("Ship everything.", "o://depot")).result

    policy = PatternPolicy(ask="o://depot")
    async with site.host([calling("hand_over"), "Done."], [hand_over], plugins=[policy]) as host:
        await host.start(LaneNode("o://depot", model=FunctionModel(lambda _: "Shipped.")))
        lane = await host.lanes.run("Go.", "o://shop", reach=["o://depot"])
        await lane.approve(arguments={"intent": "Ship only A17."})
        (child_id,) = (await lane.wait()).state.children
        return lane, await host.lanes.load(child_id)


async def test_the_intent_of_a_sub_lane_on_another_node_can_be_edited(site):
    lane, child = await hand_over_with_an_edit(site)
    assert child.intent == "Ship only A17."
    assert lane.result == "Done."


async def test_the_model_is_told_that_the_intent_of_its_sub_lane_was_edited(site):
    """Or it would take "Shipped." to be about all that it asked for."""
    lane, _ = await hand_over_with_an_edit(site)
    assert "Ship only A17." in answers(lane)[0]


async def test_the_input_of_a_gated_capability_can_be_edited(site):
    purged = []

    @dataclass
    class Age:
        days: int

    class Purge(Capability):
        type = "purge"
        description = "Delete what is older than this."
        parameters = Age
        requires_approval = True

        async def run(self, call):
            purged.append(call.config)
            return CapabilityResult(result="purged")

    async with site.host([calling("purge", days=1), "Done."], [], plugins=[Purge()]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await lane.approve(arguments={"days": 30})
        assert (await lane.wait()).result == "Done."
    assert purged == [Age(30)]
    assert '{"days":30}' in answers(lane)[0]


async def test_a_value_that_a_sub_path_stands_for_can_be_edited(host):
    refunded = []

    class Orders(Node):
        def resolve_path(self, path):
            return "refund", {"cents": int(path)}

    @tool(idempotent=True)
    async def settle(call: Call) -> str:
        return await call.use("o://orders/500")

    await host.start(Orders("o://orders", tools=[refunding(refunded)]))
    model = ScriptedModel([calling("settle"), "Done."])
    lane = await (await host.start(LaneNode("o://shop", tools=[settle], model=model))).run("Go.")
    await lane.approve(arguments={"cents": 5})
    assert ((await lane.wait()).status, refunded) == ("completed", [5])


async def test_a_call_that_started_before_it_was_gated_keeps_its_arguments():
    """Or one idempotency key would stand for two amounts."""
    charged = []

    async def charge(cents: int, call: Call) -> str:
        charged.append(cents)
        return await call.ask("Is that all?")

    def shop(**flags):
        model = ScriptedModel([calling("charge", cents=500), "Done."])
        return LaneNode("o://shop", tools=[tool(charge, idempotent=True, **flags)], model=model)

    async with Host(adopt=False) as host:
        await (await (await host.start(shop())).run("Go.", id="bill")).answer("Yes.")
    async with Host(adopt=False) as host:
        await host.start(shop(requires_approval=True))
        lane = await host.lanes.resume("bill")
        (wait,) = lane.waiting_on
        with pytest.raises(OlaneError, match="Approve it as it is"):
            await lane.approve(wait.id, arguments={"cents": 5})
        await lane.approve(wait.id)
        assert ((await lane.wait()).status, set(charged)) == ("completed", {500})
