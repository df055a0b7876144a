"""A lane that cannot go on here keeps its state, costs nothing, and says how to go on."""

import asyncio

import pytest
from calls_blocked import (
    LACKS,
    Audit,
    Redact,
    Verdict,
    WatchedStore,
    answered_lane,
    application,
    house_model,
    plugins,
    tools,
)
from calls_support import calling
from calls_support import site as site
from calls_time import clock as clock

from olane import Call, LaneNode, OlaneError, tool
from olane.testing import FunctionModel, ScriptedModel

NOTHING_RUNS = [lacking for lacking in LACKS if lacking != "calls"]


async def idle(clock, *stores, polls=20):
    """Let hosts poll, with ten seconds between polls."""
    for _ in range(polls):
        clock.skip(10)
        for store in stores:
            await store.next_poll()


async def idle_until(clock, store, condition):
    while not condition():
        await idle(clock, store, polls=1)


async def until_at_rest(clock, host, *others):
    stores = [each.store for each in (host, *others)]
    await idle(clock, *stores, polls=5)
    while any(each.lanes.active_lanes for each in (host, *others)):
        await idle(clock, *stores, polls=5)


def watched(site, lacking):
    return application(site, lacking, store=WatchedStore(site), adopt=True)


async def blocked_lane(site, lacking):
    await answered_lane(site)
    async with application(site, lacking) as host:
        with pytest.raises(OlaneError):
            await host.lanes.resume("job")


@pytest.mark.parametrize("lacking", LACKS)
async def test_an_idle_host_logs_one_line_and_then_leaves_the_lane_alone(
    site, clock, caplog, lacking
):
    await answered_lane(site)
    async with watched(site, lacking) as host:
        await until_at_rest(clock, host)
        assert host.store.calls["claim"] == 1
        host.store.calls.clear()
        await idle(clock, host.store)
        assert host.store.calls == {}
    (line,) = caplog.messages
    assert "Lane job" in line
    assert all(words in line for words in LACKS[lacking])


@pytest.mark.parametrize("lacking", ["policy", "calls"])
async def test_two_hosts_that_both_lack_a_part_do_not_pass_the_lane_back_and_forth(
    site, clock, lacking
):
    await answered_lane(site)
    async with watched(site, lacking) as one, watched(site, lacking) as two:
        await until_at_rest(clock, one, two)
        await until_at_rest(clock, one, two)
        one.store.calls.clear()
        two.store.calls.clear()
        await idle(clock, one.store, two.store)
        assert one.store.calls == two.store.calls == {}


@pytest.mark.parametrize("lacking", NOTHING_RUNS)
async def test_neither_a_host_nor_a_resume_changes_the_journal(site, clock, lacking):
    before = await answered_lane(site)
    async with watched(site, lacking) as host:
        await until_at_rest(clock, host)
        with pytest.raises(OlaneError, match="is unchanged") as refused:
            await host.lanes.resume("job")
        after = await host.lanes.replay("job")
    assert (after.cid, after.status) == (before.cid, "waiting")
    assert after.blocked in refused.value.message
    assert all(words in after.blocked for words in LACKS[lacking])


async def test_a_tool_that_makes_other_calls_leaves_the_steps_and_results_as_they_were(site):
    before = await answered_lane(site)
    async with application(site, "calls") as host:
        after = await (await host.lanes.load("job")).wait()
        with pytest.raises(OlaneError, match=r"Call 1\.1\.1 was pay\(\).*other arguments"):
            await host.lanes.resume("job")
    assert (after.status, after.cycles) == ("waiting", before.cycles)
    assert after.state.calls["1.1.1"].result == before.state.calls["1.1.1"].result
    assert after.state.calls["1.1"].result is None
    assert site.noted("paid") == ["5"]


async def test_whoever_waits_for_the_lane_is_told_what_is_missing(site, clock):
    await answered_lane(site)
    async with watched(site, "policy") as host:
        waiting = asyncio.create_task((await host.lanes.load("job")).wait())
        await idle_until(clock, host.store, waiting.done)
        with pytest.raises(OlaneError, match="The policy 'limit' is missing"):
            await waiting


@pytest.mark.parametrize("lacking", LACKS)
async def test_a_host_that_has_the_part_finishes_the_lane_unasked(site, clock, lacking):
    await blocked_lane(site, lacking)
    async with watched(site, None) as host:
        await until_at_rest(clock, host)
        lane = await host.lanes.load("job")
        assert lane.result == Verdict(cents=5)
        assert (await host.lanes.info("job")).blocked is None
    assert site.noted("paid") == ["5"]


@pytest.mark.parametrize(
    ("lacking", "given"),
    [
        ("model", {"model": house_model()}),
        ("model", {"model": ScriptedModel([None, calling("final_answer", cents=5)])}),
        ("class", {"output": Verdict}),
        ("capability", {"capabilities": [Audit()]}),
        ("middleware", {"middleware": [Redact()]}),
    ],
    ids=["its model", "another model", "class", "capability", "middleware"],
)
async def test_giving_the_part_to_resume_finishes_the_lane(site, lacking, given):
    await blocked_lane(site, lacking)
    async with application(site, lacking) as host:
        assert (await host.lanes.resume("job", **given)).result == Verdict(cents=5)
    assert site.noted("paid") == ["5"]


@pytest.mark.parametrize("lacking", ["model", "middleware"])
async def test_giving_the_host_what_the_node_had_finishes_the_lane(site, lacking):
    await blocked_lane(site, lacking)
    given = {"model": house_model()} if lacking == "model" else {"plugins": [*plugins(), Redact()]}
    async with application(site, lacking, **given) as host:
        assert (await host.lanes.resume("job")).result == Verdict(cents=5)


async def test_restarting_the_node_with_the_capability_finishes_the_lane_in_the_same_host(
    site, clock
):
    await answered_lane(site)
    async with watched(site, "capability") as host:
        await until_at_rest(clock, host)
        await host.stop(host.nodes["o://shop"])
        whole = {"model": house_model(), "output": Verdict, "middleware": [Redact()]}
        await host.start(
            LaneNode("o://shop", tools=tools(site.note), capabilities=[Audit()], **whole)
        )
        await until_at_rest(clock, host)
        assert (await host.lanes.load("job")).result == Verdict(cents=5)


@pytest.mark.parametrize("lacking", ["policy", "parameters", "calls"])
async def test_a_host_that_cannot_go_on_with_a_lane_can_cancel_it(site, lacking):
    await blocked_lane(site, lacking)
    async with application(site, lacking) as host:
        await (await host.lanes.load("job")).cancel()
        info = await host.lanes.info("job")
    assert (info.status, info.blocked) == ("cancelled", None)


async def start_the_front(host):
    @tool(idempotent=True)
    async def hand_over(call: Call) -> int:
        return (await call.spawn("Settle A17.", "o://shop")).result.cents

    def turn(conversation):
        return calling("hand_over") if len(conversation.messages) == 1 else "Done."

    model = FunctionModel(turn, name="front")
    await host.start(LaneNode("o://front", tools=[hand_over], model=model, reach=["o://shop"]))


@pytest.mark.parametrize("lacking", ["class", "calls"])
async def test_the_parent_of_a_blocked_sub_lane_rests_too_and_goes_on_with_it(
    site, clock, caplog, lacking
):
    async with application(site) as host:
        await start_the_front(host)
        await (await host.lanes.run("Go.", "o://front", id="parent")).answer("yes")
    async with watched(site, lacking) as host:
        await start_the_front(host)
        await until_at_rest(clock, host)
        host.store.calls.clear()
        await idle(clock, host.store)
        assert host.store.calls == {}
        assert LACKS[lacking][0] in (await host.lanes.load("parent")).blocked
    (line,) = caplog.messages
    assert LACKS[lacking][0] in line
    async with watched(site, None) as host:
        await start_the_front(host)
        await until_at_rest(clock, host)
        await until_at_rest(clock, host)
        assert (await host.lanes.load("parent")).result == "Done."
    assert site.noted("paid") == ["5"]
