"""Every call meets the policies, and they and the approver see the values that the tool gets."""

import json
from dataclasses import dataclass, field
from typing import Annotated

import pytest
from calls_support import calling
from calls_support import site as site
from pydantic import BaseModel, StringConstraints, field_validator

from olane import Call, Capability, CapabilityResult, Host, OlaneError, Policy, tool
from olane.plugins.policy import PatternPolicy

Lowered = Annotated[str, StringConstraints(to_lower=True, strip_whitespace=True)]


class AskForProduction(Policy):
    name = "ask-for-production"

    async def check(self, call):
        arguments = call.arguments.get("plan", call.arguments)
        return "ask" if arguments.get("target") == "production" else None


def deploying(log, **flags):
    @tool(**flags)
    async def deploy(target: Lowered = "production") -> None:
        log.append(target)

    return deploy


@dataclass
class WithDefault:
    target: str = "production"


@dataclass
class WithFactory:
    target: str = field(default_factory=lambda: "production")


class WithValidator(BaseModel):
    target: str

    @field_validator("target")
    @classmethod
    def spell_out(cls, target):
        return {"prod": "production"}.get(target, target)


@pytest.mark.parametrize("sent", [{}, {"target": "Production"}, {"target": " production "}])
async def test_a_policy_sees_defaults_and_converted_values(site, sent):
    deployed = []
    turns = [calling("deploy", target="Staging"), [("deploy", sent)], "Done."]
    async with site.host(turns, [deploying(deployed)], plugins=[AskForProduction()]) as host:
        lane = await host.lanes.run("Deploy.", "o://shop")
        assert deployed == ["staging"]
        await lane.approve()
        await lane.wait()
    assert deployed == ["staging", "production"]


@pytest.mark.parametrize(
    ("kind", "sent"), [(WithDefault, {}), (WithFactory, {}), (WithValidator, {"target": "prod"})]
)
async def test_a_policy_sees_the_final_values_inside_an_object(site, kind, sent):
    deployed = []

    async def deploy(plan: kind, reason: str) -> None:
        deployed.append(plan.target)

    turns = [calling("deploy", plan=sent, reason="A fix."), "Done."]
    async with site.host(turns, [deploy], plugins=[AskForProduction()]) as host:
        lane = await host.lanes.run("Deploy.", "o://shop")
        assert deployed == []
        assert json.loads(lane.waiting_on[0].arguments)["plan"] == {"target": "production"}


async def test_a_policy_sees_the_defaults_of_an_inner_call(site):
    deployed = []

    @tool(idempotent=True)
    async def release(call: Call) -> None:
        await call.use("o://shop", "deploy")

    tools = [release, deploying(deployed)]
    async with site.host(
        [calling("release"), "Done."], tools, plugins=[AskForProduction()]
    ) as host:
        lane = await host.lanes.run("Release.", "o://shop")
        assert deployed == []
        assert [wait.method for wait in lane.waiting_on] == ["deploy"]


async def test_a_policy_sees_the_defaults_of_an_outside_clients_call(site):
    deployed = []
    async with site.host(tools=[deploying(deployed)], plugins=[AskForProduction()]) as host:
        client = Call(host.router, "o://client", approved=False)
        with pytest.raises(OlaneError, match="needs an approval"):
            await client.use("o://shop", "deploy", {})
    assert deployed == []


@pytest.mark.parametrize("sent", [{}, {"target": "PRODUCTION"}])
async def test_an_approver_is_shown_the_values_that_the_tool_then_gets(site, sent):
    deployed = []
    tools = [deploying(deployed, requires_approval=True)]
    async with site.host([[("deploy", sent)], "Done."], tools) as host:
        lane = await host.lanes.run("Deploy.", "o://shop")
        shown = await lane.approve()
        await lane.wait()
    assert json.loads(shown.arguments) == {"target": deployed[0]}


async def test_a_default_that_changes_after_an_approval_does_not_change_the_call(site):
    deployed = []

    def with_default(default):
        @tool(requires_approval=True)
        async def deploy(target: str = default) -> None:
            deployed.append(target)

        return site.host([calling("deploy"), "Done."], [deploy])

    async with with_default("staging") as host:
        lane = await host.lanes.run("Deploy.", "o://shop")
        await lane.approve()
    async with with_default("production") as host:
        await host.lanes.resume(lane.id)
    assert deployed == ["staging"]


@dataclass
class Age:
    days: int


class Purge(Capability):
    """It has no description, so only another capability can choose it."""

    type = "purge"
    orchestrates = True

    def __init__(self, parameters=None):
        self.parameters = parameters
        self.configs = []

    async def run(self, call):
        self.configs.append(call.config)
        return CapabilityResult()


class Tidy(Capability):
    type = "tidy"
    description = "Tidy up."
    parameters = {"type": "object"}
    read_only = True

    async def run(self, call):
        return CapabilityResult("purge", config=call.config)


def tidying(site, purge, days, *policies):
    turns = [calling("tidy", days=days), "Done."]
    return site.host(turns, [], plugins=[Tidy(), purge, *policies])


async def test_a_policy_can_deny_an_orchestrating_capability_that_is_not_offered(site):
    purge = Purge()
    async with tidying(site, purge, 30, PatternPolicy(deny="o://capabilities/purge")) as host:
        lane = await host.lanes.run("Tidy up.", "o://shop")
    assert purge.configs == []
    assert "denies purge()" in lane.get_execution_trace()


async def test_a_policy_can_ask_before_an_orchestrating_capability_that_is_not_offered(site):
    purge = Purge()
    async with tidying(site, purge, 30, PatternPolicy(ask="*/purge")) as host:
        lane = await host.lanes.run("Tidy up.", "o://shop")
        assert purge.configs == []
        await lane.approve()
        assert (await lane.wait()).result == "Done."
    assert purge.configs == [{"days": 30}]


@pytest.mark.parametrize(("days", "configs"), [(30, [Age(30)]), ("all", [])])
async def test_an_orchestrating_capability_gets_only_input_that_was_parsed(site, days, configs):
    purge = Purge(Age)
    async with tidying(site, purge, days) as host:
        await host.lanes.run("Tidy up.", "o://shop")
    assert purge.configs == configs


@pytest.mark.parametrize("decision", ["deny", "ask", "allow"])
@pytest.mark.parametrize(
    "pattern",
    ["o://a/x,o://a/y", "o://a/x;o://a/y", "o://a/{x,y}", "o://a/x|y", "o://a/x()", "o://a//x"],
)
def test_a_pattern_that_can_match_nothing_is_refused(decision, pattern):
    with pytest.raises(OlaneError, match="can match nothing"):
        PatternPolicy(**{decision: [pattern]})


async def test_no_host_opens_with_a_policy_file_whose_pattern_can_match_nothing(olane_home):
    olane_home.mkdir()
    (olane_home / "policy.toml").write_text('deny = ["o://a/x,o://a/y"]')
    with pytest.raises(OlaneError, match=r"policy\.toml.*an entry of its own"):
        async with Host(store="memory:"):
            pass
