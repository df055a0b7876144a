"""Lanes whose model is down, and lanes that some workers cannot go on with."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from olane_temporal.pool import Pool
from temporalio.client import Client

from olane import Call, Host, LaneNode, ModelError, Node, OlaneError, tool
from olane.testing import FunctionModel, ScriptedModel


class Shop(LaneNode):
    def __init__(self, log, question="Which order?"):
        super().__init__("o://shop")
        self._log = log
        self._question = question

    @tool(idempotent=True)
    async def refund(self, call: Call) -> None:
        self._log.append(f"asking {self._question}")
        self._log.append(f"refunded {await call.ask(self._question)}")


@pytest.fixture
def log():
    return []


@pytest.fixture
def member(store, temporal, queue, log):
    @asynccontextmanager
    async def member(model=None, store=store, **options):
        model = model or ScriptedModel([[("refund", {})], "Done."])
        async with asyncio.timeout(60), Host(store=store, model=model, adopt=False) as host:
            await host.start(Shop(log, **options))
            yield host, Pool(host, await Client.connect(temporal), queue)

    return member


async def until(check):
    while not await check():  # noqa: ASYNC110
        await asyncio.sleep(0.05)


async def until_completed(host, lane_id):
    """Without `wait`, which would run the lane in this host."""
    while (await host.lanes.info(lane_id)).status != "completed":
        await host.store.changed()


async def answered_lane(member, **options):
    async with member(**options) as (host, _):
        lane = await host.lanes.run("Refund it.", "o://shop")
        await lane.answer("A17")
    return lane


async def test_a_short_outage_of_the_model_does_not_end_the_workflow(member, client):
    turns = [ModelError("Overloaded.", retry_after=2.1), "Done."]
    async with member(FunctionModel(lambda _: turns.pop(0))) as (_, pool), pool.worker():
        lane = await pool.submit("Do it.", "o://shop")
        stop = await client.get_workflow_handle(f"olane:{lane.id}").result()
        assert (stop["status"], (await lane.wait()).result) == ("completed", "Done.")
    assert [wait.kind for wait in lane.state.waits.values()] == ["model"]


async def test_a_long_outage_is_a_timer_of_temporal_s_and_its_error_stays_private(member, client):
    async def history():
        return [each async for each in workflow.fetch_history_events()]

    async def has_timer():
        return any(each.HasField("timer_started_event_attributes") for each in await history())

    model = FunctionModel(lambda _: ModelError("A private error.", retry_after=3600))
    async with member(model) as (_, pool), pool.worker():
        lane = await pool.submit("Do it.", "o://shop")
        workflow = client.get_workflow_handle(f"olane:{lane.id}")
        await until(has_timer)
        assert [wait.kind for wait in (await lane.wait()).waiting_on] == ["model"]
    assert b"private" not in b"".join(each.SerializeToString() for each in await history())


async def test_a_lane_that_changed_code_blocks_goes_on_when_a_worker_has_the_old_code(member, log):
    async def has_been_tried_twice():
        """Once for Temporal, and once as a blocked lane."""
        return log.count("asking Which one?") == 2 and not changed.lanes.active_lanes

    lane = await answered_lane(member)
    async with member(question="Which one?") as (changed, pool), pool.worker():
        await until(has_been_tried_twice)
        assert "no longer does what it recorded" in (await changed.lanes.info(lane.id)).blocked
        async with member() as (host, other_pool), other_pool.worker():
            await until_completed(host, lane.id)
    assert log[1:] == [*["asking Which one?"] * 2, "asking Which order?", "refunded A17"]


async def test_a_lane_that_a_host_outside_the_pool_could_not_resume_is_not_lost(member, log):
    lane = await answered_lane(member)
    async with member(FunctionModel(print, name="other")) as (outsider, _):
        with pytest.raises(OlaneError, match="cannot resume here"):
            await outsider.lanes.resume(lane.id)
    async with member() as (host, pool), pool.worker():
        await until_completed(host, lane.id)
    assert log.count("refunded A17") == 1


async def test_on_the_default_store_a_worker_leaves_another_program_s_lanes_alone(member, log):
    async with member(store=None) as (host, _):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("olane._engine.rules.programs_of", lambda *_: ["another.py"])
            theirs = [await host.lanes.enqueue("Refund it.", "o://shop") for _ in range(2)]
    async with member(store=None) as (host, _):
        with pytest.raises(OlaneError, match="belongs to the program"):
            await (await host.lanes.load(theirs[0].id)).wait()  # which leaves that one blocked
    async with member(store=None) as (host, pool), pool.worker():
        # The second is stored after a whole sweep has seen the others.
        for _ in range(2):
            ours = await host.lanes.enqueue("Refund it.", "o://shop")
            await (await ours.wait()).answer("A17")
            await until_completed(host, ours.id)
        assert [(await host.lanes.info(lane.id)).cid for lane in theirs] == [
            lane.cid for lane in theirs
        ]
    assert log.count("asking Which order?") == 4


async def test_a_submitted_lane_reaches_plain_nodes_and_lane_nodes_only_by_name(member):
    async with member(ScriptedModel(["Done."])) as (host, pool):
        await host.start(Node("o://stock"))
        await host.start(LaneNode("o://admin"))
        usual = await pool.submit("Do it.", "o://shop")
        named = await pool.submit("Do it.", "o://shop", reach=["o://admin"])
        async with pool.worker():
            assert [(await lane.wait()).result for lane in (usual, named)] == ["Done."] * 2
    assert usual.state.start.reach == ("o://shop", "o://stock")
    assert named.state.start.reach == ("o://shop", "o://admin")
