"""A lane that is made first and run later, and what its holder can do meanwhile."""

import pytest

from helpers import add, adding, answers, types
from olane import (
    Capability,
    CapabilityResult,
    CapabilityType,
    Host,
    LaneContext,
    LaneNode,
    OlaneError,
    StoreError,
)
from olane.plugins.capabilities import Execute
from olane.plugins.stores.memory import MemoryStore
from olane.testing import ScriptedModel


@pytest.fixture
async def agent(host):
    return await host.start(LaneNode("o://agent", tools=[add]))


async def test_a_stored_lane_is_found_by_the_cid_that_it_has_then(host, agent):
    lane = await host.lanes.create_lane("Go.", agent)
    lane.add_sequence(CapabilityResult("execute", 1))
    await lane.store()
    assert (await host.lanes.replay(lane.cid)).cycles == 1
    assert (await host.use(f"o://lane/{lane.cid}"))["id"] == lane.id


async def test_store_raises_while_the_lane_is_not_stored():
    class Full(MemoryStore):
        def append(self, batch):
            if batch.position:
                raise StoreError("The disk is full.")
            super().append(batch)

    async with Host(store=Full(), model=ScriptedModel(["Done."])) as host:
        lane = await host.lanes.create_lane("Go.", await host.start(LaneNode("o://agent")))
        for step in (lane.execute, lane.store):
            with pytest.raises(StoreError, match="disk is full"):
                await step()


async def test_an_added_stop_is_the_last_step(host, agent):
    lane = await host.lanes.create_lane("Go.", agent)
    lane.add_sequence(CapabilityResult("stop", "Known already."))
    with pytest.raises(OlaneError, match="none after a stop"):
        lane.add_sequence(CapabilityResult("execute"))
    assert ((await lane.execute()).result, types(lane)) == ("Known already.", ["stop"])


async def test_a_lane_that_was_cancelled_before_it_ran_says_stop(host, agent):
    lane = await host.lanes.create_lane("Go.", agent)
    await lane.cancel()
    assert (await lane.execute()).type == "stop"


async def test_on_chunk_can_be_set_after_the_start_and_each_event_has_the_request_id(agent):
    lane, replaced, events = await agent.submit("Go.", request_id=7), [], []
    lane.on_chunk = replaced.append
    lane.on_chunk = events.append
    await lane.wait()
    assert [event.position for event in events if event.position] == [*range(1, lane.position + 1)]
    assert ({event.as_json()["request_id"] for event in events}, replaced) == ({7}, [])


async def test_the_lane_limit_cannot_be_changed_in_vain(host):
    with pytest.raises(AttributeError):
        host.lanes.max_lanes = 4


async def test_all_capabilities_and_all_types_can_be_named(host, play):
    for options in (
        {"capabilities": host.capabilities.values()},
        {"enabled_capability_types": list(CapabilityType)},
    ):
        assert answers(await play([*adding(1), "Done."], [add], **options)) == ["1"]


@pytest.mark.parametrize(
    ("config", "result"),
    [
        ({"task": {"address": "o://agent", "method": "add", "params": {"a": 1, "b": 2}}}, 3),
        ({"task": {"address": "o://agent", "payload": {"method": "ping"}}}, {"message": "pong"}),
        ({"intent": "Passed along."}, None),
    ],
)
async def test_a_capability_can_hand_execute_a_task(agent, config, result):
    class Planner(Capability):
        type = "evaluate"
        orchestrates = True

        async def run(self, call):
            first = not call.lane.cycles
            return CapabilityResult("execute", config=config) if first else CapabilityResult("stop")

    lane = await agent.run("Go.", capabilities=[Planner(), Execute()])
    assert lane.sequence[1].result == result


async def test_a_node_without_tools_is_described_to_its_own_model(host):
    poet = await host.start(LaneNode("o://poet", description="Answers in verse."))
    told = await host.use(poet.address, "intent", {"intent": "Go.", "context": LaneContext("Rain")})
    lane = await host.lanes.load(told["id"])
    assert "Answers in verse." in lane.state.setup.system
    assert lane.state.start.context == "Rain"
