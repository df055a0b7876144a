"""Two versions of an application share lanes. Of a tool's two flags, the stricter holds."""

import asyncio

import pytest
from rules_support import ASK, WIPE, Watched, ask, delegate, delegating, running, say_yes

from helpers import answers
from olane import Call, Capability, CapabilityResult, Host, LaneNode, Node, OlaneError, tool
from olane.testing import ScriptedModel

GATED = {"requires_approval": True}


class Application:
    def __init__(self):
        self.wipes = 0
        self.model = Watched(
            wipe=[WIPE],
            direct=[ASK, WIPE],
            inner=[ASK, [("tidy", {})]],
            child=[ASK, delegating("wipe")],
            twice=[ASK, ASK, WIPE],
            capability=[ASK, [("purge", {})]],
        )

    def version(self, *, hangs=False, plugins=(), **flags):
        """A host whose tool `wipe` has these flags."""

        @tool(**flags)
        async def wipe() -> str:
            self.wipes += 1
            if hangs:
                await asyncio.Event().wait()
            return "wiped"

        @tool(idempotent=True)
        async def tidy(call: Call) -> str:
            return await call.use("o://disk", "wipe")

        agent = LaneNode("o://agent", tools=[ask, delegate, tidy])
        return running(agent, Node("o://disk", tools=[wipe]), model=self.model, plugins=plugins)


@pytest.fixture
def app():
    return Application()


async def open_waits(lane):
    return [(wait.kind, wait.method) for _, wait in await lane.open_waits()]


@pytest.mark.parametrize("intent", ["direct", "inner", "child"])
async def test_the_old_version_asks_before_a_tool_that_the_new_one_gates(app, intent):
    async with app.version(**GATED) as new:
        await new.lanes.run(intent, "o://agent", id="job")
    await say_yes("job")

    async with app.version() as old:
        lane = await old.lanes.resume("job")
        assert app.wipes == 0
        assert await open_waits(lane) == [("approval", "wipe")]
        await say_yes("job")
        lane = await old.lanes.resume("job")
    assert (lane.status, app.wipes) == ("completed", 1)


async def test_the_gate_holds_for_a_lane_that_the_new_version_only_queued(app):
    async with app.version(**GATED) as new, app.version() as old:
        await new.lanes.enqueue("wipe", "o://agent", id="job")
        lane = await old.lanes.resume("job")
        assert app.wipes == 0
        assert await open_waits(lane) == [("approval", "wipe")]


async def test_the_gate_holds_once_the_new_version_has_run_an_old_lane(app):
    async with app.version() as old:
        await old.lanes.run("twice", "o://agent", id="job")
    await say_yes("job")
    async with app.version(**GATED) as new:
        await new.lanes.resume("job")
    await say_yes("job")

    async with app.version() as old:
        lane = await old.lanes.resume("job")
        assert app.wipes == 0
        assert await open_waits(lane) == [("approval", "wipe")]


async def test_the_new_versions_gate_holds_for_an_old_lane(app):
    async with app.version() as old:
        await old.lanes.run("direct", "o://agent", id="job")
    await say_yes("job")

    async with app.version(**GATED) as new:
        lane = await new.lanes.resume("job")
        assert (app.wipes, await open_waits(lane)) == (0, [("approval", "wipe")])


async def test_the_old_version_asks_before_a_capability_that_the_new_one_gates(app):
    class Purge(Capability):
        type = "purge"
        description = "Purge the disk."

        async def run(self, call):
            app.wipes += 1
            return CapabilityResult(result="purged")

    Purge.requires_approval = True
    async with app.version(plugins=[Purge()]) as new:
        await new.lanes.run("capability", "o://agent", id="job")
    await say_yes("job")

    Purge.requires_approval = False
    async with app.version(plugins=[Purge()]) as old:
        lane = await old.lanes.resume("job")
        assert app.wipes == 0
        assert await open_waits(lane) == [("approval", "purge")]


async def test_a_tool_that_the_new_version_hides_is_not_the_old_ones_to_give_the_model(app):
    async with app.version(hidden=True) as new:
        await new.lanes.enqueue("wipe", "o://agent", id="job")

    async with app.version() as old:
        lane = await old.lanes.resume("job")
    assert app.wipes == 0
    assert "wiped" not in answers(lane)


@pytest.mark.parametrize("flag", ["idempotent", "read_only"])
async def test_the_old_version_does_not_repeat_what_the_new_one_runs_only_once(app, flag):
    async with app.version() as new:
        await new.lanes.enqueue("wipe", "o://agent", id="job")

    async with app.version(hangs=True, timeout=0.02, **{flag: True}) as old:
        lane = await old.lanes.resume("job")
        assert (app.wipes, await open_waits(lane)) == (1, [("outcome", "wipe")])


async def test_an_old_version_leaves_a_call_of_a_tool_that_only_the_new_one_has():
    shipped = []

    @tool
    async def ship() -> str:
        shipped.append("A17")
        return "Shipped."

    model = ScriptedModel([ASK, [("ship", {})], "Done."])
    async with Host(model=model, adopt=False) as new, Host(model=model, adopt=False) as old:
        await old.start(LaneNode("o://depot", tools=[ask]))
        depot = await new.start(LaneNode("o://depot", tools=[ask, ship]))
        await (await depot.run("Ship it.", id="order")).answer("A17")
        with pytest.raises(OlaneError, match="has no tool 'ship'"):
            await old.lanes.resume("order")
        assert ((await new.lanes.resume("order")).result, shipped) == ("Done.", ["A17"])
