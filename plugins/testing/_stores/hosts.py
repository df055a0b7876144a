"""Real lanes, over several hosts."""

import asyncio
from collections.abc import Callable

import pytest

from olane import (
    Host,
    LaneNode,
    LaneStatus,
    OlaneError,
    OwnershipError,
    tool,
)
from olane.testing._models import ScriptedModel
from olane.testing._stores.support import (
    NODE,
    PATIENCE_SECONDS,
    Connect,
)


def _shop(effects: list[str]) -> LaneNode:
    @tool
    async def mail() -> str:
        """Send a mail."""
        effects.append("mail")
        return "sent"

    @tool(requires_approval=True)
    async def refund() -> str:
        """Refund the order."""
        effects.append("refund")
        return "refunded"

    @tool(read_only=True)
    async def hang() -> None:
        """Never return, the first time."""
        effects.append("hang")
        if effects.count("hang") == 1:
            await asyncio.Event().wait()

    return LaneNode(NODE, tools=[mail, refund, hang])


def _host(connect: Connect, *calls: str, adopt: bool = False) -> Host:
    model = ScriptedModel([*([(name, {})] for name in calls), "Done."])
    return Host(store=connect(), model=model, adopt=adopt)


async def _until(holds: Callable[[], object]) -> None:
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not holds():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class HostTests:
    async def test_a_lane_replays_and_verifies_in_another_host(self, connect: Connect) -> None:
        from olane.plugins.archive import verify

        async with _host(connect, "mail") as host:
            lane = await (await host.start(_shop([]))).run("Mail \0 it.", scope={"tenant": 1})
        async with _host(connect) as host:
            replayed = await host.lanes.replay(lane.cid, scope={"tenant": 1})
            assert replayed.result == "Done."
            assert replayed.as_json() == lane.as_json()
            assert await host.lanes.list() == [lane.info]
            assert (await verify(host, lane.id)).cid == lane.cid

    async def test_a_host_takes_up_a_lane_that_another_approves(self, connect: Connect) -> None:
        effects: list[str] = []
        async with _host(connect, "mail", "refund") as host:
            lane = await (await host.start(_shop(effects))).run("Refund it.")
        assert lane.status is LaneStatus.WAITING
        async with _host(connect, "mail", "refund", adopt=True) as worker, _host(connect) as desk:
            await worker.start(_shop(effects))
            lane = await desk.lanes.load(lane.id)
            await lane.approve()
            async with asyncio.timeout(PATIENCE_SECONDS):
                await lane.wait()
        assert (lane.result, effects) == ("Done.", ["mail", "refund"])

    async def test_a_lane_that_one_host_cannot_resume_is_taken_up_by_one_that_can(
        self, connect: Connect
    ) -> None:
        """With `blocked_since` or without."""
        effects: list[str] = []
        async with _host(connect, "refund") as host:
            lane = await (await host.start(_shop(effects))).run("Refund it.")
            await lane.approve()
        async with _host(connect, "refund") as lacking:
            await lacking.start(LaneNode(NODE))
            with pytest.raises(OlaneError, match="cannot resume here"):
                await lacking.lanes.resume(lane.id)
            assert (await lacking.lanes.load(lane.id)).cid == lane.cid
        async with _host(connect, "refund", adopt=True) as worker:
            await worker.start(_shop(effects))
            await _until(lambda: effects)
            lane = await (await worker.lanes.load(lane.id)).wait()
            assert (await worker.lanes.info(lane.id)).blocked is None
        assert (lane.result, effects) == ("Done.", ["refund"])

    async def test_hosts_that_start_one_id_get_one_lane(self, connect: Connect) -> None:
        effects: list[str] = []
        async with _host(connect, "mail") as one, _host(connect, "mail") as two:
            shops = [await host.start(_shop(effects)) for host in (one, two)]
            async with asyncio.timeout(PATIENCE_SECONDS):
                lanes = await asyncio.gather(*(shop.run("Mail it.", id="once") for shop in shops))
        assert lanes[0].cid == lanes[1].cid
        assert effects == ["mail"]

    async def test_a_running_lane_is_cancelled_but_not_taken_from_another_host(
        self, connect: Connect
    ) -> None:
        effects: list[str] = []
        async with _host(connect, "hang") as one, _host(connect, "hang") as two:
            await two.start(_shop(effects))
            lane = await one.lanes.submit("Hang.", await one.start(_shop(effects)))
            await _until(lambda: effects)
            with pytest.raises(OwnershipError):
                await two.lanes.resume(lane.id)
            async with asyncio.timeout(PATIENCE_SECONDS):
                await (await two.lanes.load(lane.id)).cancel()
        assert (lane.status, effects) == (LaneStatus.CANCELLED, ["hang"])

    async def test_a_closed_host_leaves_its_lane_to_the_next(self, connect: Connect) -> None:
        effects: list[str] = []
        async with _host(connect, "mail", "hang") as host:
            lane = await host.lanes.submit("Hang.", await host.start(_shop(effects)))
            await _until(lambda: "hang" in effects)
        async with _host(connect, "mail", "hang") as host:
            await host.start(_shop(effects))
            lane = await host.lanes.resume(lane.id)
        assert (lane.result, effects) == ("Done.", ["mail", "hang", "hang"])
