"""Replay, rerun, and rerun at start-up."""

import pytest
from family import Shop, run_family

from helpers import Gate, add, adding
from olane import Call, LaneNode, OlaneError, tool
from olane.plugins.archive import export_lane, import_lanes
from olane.plugins.policy import PatternPolicy
from olane.plugins.rerun import rerun
from olane.testing import ScriptedModel


def methods(calls):
    return [call.method for call in calls]


def saying(answer, asked):
    async def confirm(call):
        asked.append(call.method)
        return answer(call) if callable(answer) else answer

    return confirm


def logging_tool(log, name, **flags):
    return tool(lambda: log.append(name), name=name, **flags)


async def test_replay_needs_no_tool_and_no_model(site):
    async with site.host() as host:
        lane = await run_family(host)
    async with site.host(model=None) as host:
        for ref in (lane.id, lane.cid, lane.cid.upper(), lane.to_cid()):
            assert (await host.lanes.replay(ref)).as_json() == lane.as_json()


@pytest.mark.parametrize(("before", "after"), [("a", "b"), (1, True), ({"error": "x"}, None)])
async def test_a_rerun_stops_at_the_first_result_that_differs(host, play, before, after):
    values, log = [before, after], []

    @tool(read_only=True)
    async def read() -> object:
        if values[0] is None:
            raise OlaneError("x")
        return values.pop(0)

    turns = [*adding(1), [("read", {})], [("later", {})], "Done."]
    lane = await play(turns, [add, read, logging_tool(log, "later", read_only=True)])
    again = await rerun(host, lane.cid)
    assert (methods(again.matched), log) == (["add"], ["later"])
    assert again.difference.recorded == {"result": before}
    assert str(again.difference).startswith("Call 2.1, read() at o://node")
    assert again.lane.result == str(again.difference)


@pytest.mark.parametrize("answer", [None, False, "yes", True])
async def test_any_call_but_an_ungated_read_is_repeated_only_after_a_yes(host, play, answer):
    log, asked = [], []
    flags = {"mail": {}, "save": {"idempotent": True}, "pay": {"requires_approval": True}}
    flags["peek"] = {"read_only": True, "requires_approval": True}
    tools = [logging_tool(log, name, **each) for name, each in flags.items()]
    lane = await play([[(name, {}) for name in flags], "Done."], tools)
    for call in ("1.3", "1.4"):
        await lane.approve(call)
    await lane.wait()
    log.clear()
    again = await rerun(host, lane.id, confirm=None if answer is None else saying(answer, asked))
    assert log == methods(again.matched) == (list(flags) if answer is True else [])
    assert methods(again.skipped) == [name for name in flags if name not in log]
    assert asked == ([] if answer is None else list(flags))


async def test_a_yes_to_a_call_is_not_a_yes_to_a_gated_call_inside_it(host, play):
    log, asked = [], []

    @tool(idempotent=True, requires_approval=True)
    async def outer(call: Call) -> None:
        await call.use(call.caller, "pay")

    lane = await play(
        [[("outer", {})], "Done."], [outer, logging_tool(log, "pay", requires_approval=True)]
    )
    while lane.waiting_on:
        await lane.approve()
        await lane.wait()
    again = await rerun(host, lane.id, confirm=saying(lambda call: call.method == "outer", asked))
    assert (asked, log, methods(again.skipped)) == (["outer", "pay"], ["pay"], ["outer"])


async def test_inner_calls_run_once_and_a_sub_lanes_calls_stand_for_its_spawner(host, play):
    log = []

    @tool(read_only=True)
    async def outer(call: Call) -> None:
        await call.use(call.caller, "inner", key="a.b")

    @tool(idempotent=True)
    async def delegate(call: Call) -> None:
        await call.spawn("Help.", model=ScriptedModel([[("below", {})], "Helped."]))

    tools = [logging_tool(log, name, read_only=True) for name in ("inner", "below")]
    lane = await play([[("outer", {}), ("delegate", {})], "Done."], [outer, delegate, *tools])
    again = await rerun(host, lane.id)
    assert (methods(again.matched), again.difference) == (["outer", "below"], None)
    assert log == ["inner", "below"] * 2


async def test_a_rerun_is_under_todays_policy_and_the_lanes_scope(site):
    @tool(read_only=True)
    async def tenant(call: Call) -> str:
        return call.deps

    turns, tools = [[("tenant", {})], *adding(1), "Done."], [tenant, add]
    async with site.host(turns, tools, deps=str.upper) as host:
        lane = await host.lanes.run("Go.", "o://shop", scope="mine")
    policy = PatternPolicy(deny=["*/add"])
    async with site.host(tools=tools, deps=str.upper, plugins=[policy], model=None) as host:
        again = await rerun(host, lane.id, confirm=saying(True, []))
    assert methods(again.matched) == ["tenant"]
    assert "denies add()" in again.difference.now["error"]


async def test_a_rerun_that_cannot_finish_leaves_no_lane_waiting(host, play):
    async def fail(call):
        raise RuntimeError("no terminal")

    first = (await run_family(host, Shop())).info.previous
    with pytest.raises(OlaneError, match="waits for its answer"):
        await rerun(host, first)
    gate = Gate(requires_approval=True, idempotent=True)
    gate.opened.set()
    lane = await play([[("block", {})], "Done."], [gate.tool])
    with pytest.raises(OlaneError, match="Only a lane that ended"):
        await rerun(host, lane.id)
    await lane.approve()
    await lane.wait()
    with pytest.raises(RuntimeError, match="no terminal"):
        await rerun(host, lane.id, confirm=fail)
    assert all(info.status.ended for info in await host.lanes.list())


async def test_at_start_up_only_the_reads_of_marked_lanes_run_again(site):
    log = []
    tools = [logging_tool(log, "mail"), logging_tool(log, "connect", idempotent=True)]
    cache = [logging_tool(log, "warm", read_only=True)]
    async with site.host([[("mail", {}), ("connect", {}), ("warm", {})], "Done."], tools) as host:
        await host.start(LaneNode("o://cache", tools=cache))
        await host.lanes.run("Not marked.", "o://shop")
        lane = await host.lanes.run("Marked.", "o://shop", rerun_on_start=True, reach=["o://cache"])
        await export_lane(host, lane.id, site.folder / "lane.car")
    for _ in range(2):
        log.clear()
        async with site.host(tools=tools, model=None) as host:
            assert log == []
            await host.start(LaneNode("o://cache", tools=cache))
            await host.start(LaneNode("o://other"))
            assert log == ["warm"]
    async with site.host(store="memory:") as host:
        await import_lanes(host, site.folder / "lane.car")
        await host.start(LaneNode("o://cache", tools=cache))
        await host.start(LaneNode("o://shop", tools=tools))
    assert log == ["warm"]
