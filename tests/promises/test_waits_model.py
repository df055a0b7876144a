"""A lane waits for a model that is down. The time of day here moves only when a test moves it."""

import asyncio
from functools import partial
from itertools import pairwise

import pytest
from calls_support import calling, delegate, only_wait, paying
from calls_support import site as site
from calls_time import clock as clock

from fake_anthropic import failure, text, turn
from helpers import until
from olane import LaneFailedError, ModelError, OlaneError
from olane.records import Reply
from olane.testing import FunctionModel

SECOND = 1000
MINUTE = 60 * SECOND
DAY = 24 * 60 * MINUTE


def skip_a_pause_of_the_first_minute(clock, event):
    for wait in event.data.waits if event.type == "status" else ():
        if wait.until < clock.start + MINUTE:
            clock.skip(max(0, wait.until - clock.now) / SECOND)


class Provider:
    """Its lanes pay, and then find it down. A parent only delegates."""

    def __init__(self, clock, retry_after=0.001):
        self.is_down = True
        self.refused_at = []
        self.payments = []
        self._clock = clock
        self._retry_after = retry_after

    def turn(self, conversation):
        has_played = any(isinstance(message, Reply) for message in conversation.messages)
        if conversation.messages[0].text.endswith("parent"):
            return "Done." if has_played else calling("delegate", intents=["child"])
        if not has_played:
            return calling("pay", cents=5)
        if self.is_down:
            self.refused_at.append(self._clock.now)
            raise ModelError("Overloaded.", retry_after=self._retry_after)
        return "Done."

    def host(self, site, **options):
        tools = [paying(self.payments), delegate]
        return site.host(tools=tools, model=FunctionModel(self.turn), **options)


async def run_through_the_first_minute(host, clock):
    return await host.lanes.run(
        "Pay.", "o://shop", on_chunk=partial(skip_a_pause_of_the_first_minute, clock)
    )


async def try_again_when_due(host, lane, clock):
    clock.now = lane.waiting_on[0].until
    return await host.lanes.resume(lane.id)


async def test_run_sits_through_the_first_minute_and_then_returns_the_waiting_lane(site, clock):
    provider = Provider(clock)
    async with provider.host(site) as host:
        lane = await run_through_the_first_minute(host, clock)
        assert host.lanes.active_lanes == []
    (wait,) = lane.waiting_on
    assert (wait.kind, wait.question) == ("model", "Overloaded.")
    assert provider.refused_at[-1] < clock.start + MINUTE <= wait.until
    with pytest.raises(OlaneError, match="waits for its model"):
        _ = lane.result


async def test_run_returns_the_result_if_the_model_is_back_within_the_minute(site, clock):
    provider = Provider(clock)

    def recover_after_half_a_minute(event):
        skip_a_pause_of_the_first_minute(clock, event)
        provider.is_down = clock.now < clock.start + 30 * SECOND

    async with provider.host(site) as host:
        lane = await host.lanes.run("Pay.", "o://shop", on_chunk=recover_after_half_a_minute)
    assert lane.result == "Done."
    assert clock.now >= clock.start + 30 * SECOND
    assert provider.payments == [5]


async def test_the_pauses_grow_to_five_minutes_and_after_a_day_the_lane_fails(site, clock):
    provider = Provider(clock)
    async with provider.host(site, store="memory:") as host:
        lane = await run_through_the_first_minute(host, clock)
        while lane.waiting_on[0].until < clock.start + DAY:
            await try_again_when_due(host, lane, clock)
        with pytest.raises(LaneFailedError, match=r"Overloaded\. It was tried for a day"):
            await try_again_when_due(host, lane, clock)
    pauses = [after - before for before, after in pairwise(sorted(set(provider.refused_at)))]
    assert pauses == sorted(pauses)
    assert (pauses[0], pauses[-1]) == (SECOND, 5 * MINUTE)
    assert lane.state.last_status.reason == "model"
    assert provider.payments == [5]


async def test_a_restart_neither_resets_the_pauses_nor_the_day(site, clock):
    provider = Provider(clock)
    async with provider.host(site) as host:
        lane = await run_through_the_first_minute(host, clock)
    clock.now = clock.start + DAY - 10 * MINUTE
    async with provider.host(site) as host:
        lane = await host.lanes.resume(lane.id)
    assert lane.waiting_on[0].until == clock.now + 5 * MINUTE
    clock.now = clock.start + DAY
    async with provider.host(site) as host:
        with pytest.raises(LaneFailedError, match="tried for a day"):
            await host.lanes.resume(lane.id)


async def test_a_lane_that_no_host_tried_for_days_finishes_if_the_model_is_back(site, clock):
    provider = Provider(clock, retry_after=120)
    async with provider.host(site) as host:
        lane = await host.lanes.run("Pay.", "o://shop", time_budget=60)
    clock.now += 3 * DAY
    provider.is_down = False
    async with provider.host(site) as host:
        assert (await host.lanes.resume(lane.id)).result == "Done."


async def test_a_new_host_tries_the_model_by_itself_when_that_is_due(site, clock):
    provider = Provider(clock, retry_after=120)
    async with provider.host(site) as host:
        lane = await host.lanes.run("Pay.", "o://shop")
    provider.is_down = False
    async with provider.host(site, adopt=True) as host:
        lane = await host.lanes.load(lane.id)
        clock.now = lane.waiting_on[0].until - 1
        assert await host.store.claimable(["o://shop"], 10) == []
        clock.now += 1
        await until(lambda: lane.status.ended)
    assert lane.result == "Done."
    assert provider.payments == [5]


async def test_a_second_outage_has_a_day_of_its_own(site, clock):
    down = ModelError("Overloaded.", retry_after=120)
    turns = iter([down, calling("pay", cents=5), down, down, "Done."])
    async with site.host(tools=[paying([])], model=FunctionModel(lambda _: next(turns))) as host:
        lane = await host.lanes.run("Pay.", "o://shop")
        for _ in range(3):
            assert lane.status == "waiting"
            clock.now += DAY - MINUTE
            await host.lanes.resume(lane.id)
    assert lane.result == "Done."


async def test_a_providers_retry_after_sets_the_next_try(site, clock, api):
    api.script = [failure(429, "rate_limit_error", retry_after="600"), turn(text("Done."))]
    async with site.host(tools=[], model="anthropic") as host:
        lane = await host.lanes.run("Go.", "o://shop")
        (wait,) = lane.waiting_on
        assert (wait.until, len(api.requests)) == (clock.start + 10 * MINUTE, 1)
        assert "rate_limit_error" in wait.question
        assert (await try_again_when_due(host, lane, clock)).result == "Done."


async def test_an_error_that_will_not_pass_is_not_waited_out(site, api):
    api.script = [failure(404, "not_found_error", retry_after=None)]
    async with site.host(tools=[], model="anthropic") as host:
        with pytest.raises(LaneFailedError, match="not_found_error"):
            await host.lanes.run("Go.", "o://shop")
    assert len(api.requests) == 1


async def test_a_parent_shows_its_sub_lanes_wait_and_goes_on_when_that_is_due(site, clock):
    provider = Provider(clock, retry_after=120)
    async with provider.host(site) as host:
        lane = await host.lanes.run("parent", "o://shop")
        wait = await only_wait(lane)
    assert wait.kind == "model"
    assert lane.info.due == wait.until
    provider.is_down = False
    clock.now = wait.until
    async with provider.host(site) as host:
        assert (await (await host.lanes.load(lane.id)).wait()).result == "Done."
    assert provider.payments == [5]


async def statuses_when_all_is_due(site, provider, clock):
    clock.now += DAY
    async with provider.host(site) as host:
        assert await host.store.claimable(["o://shop"], 10) == []
        return {info.status for info in await host.lanes.list()}


@pytest.mark.parametrize("intent", ["Pay.", "parent"])
async def test_a_lane_that_waits_for_its_model_can_be_cancelled_from_anywhere(site, clock, intent):
    provider = Provider(clock, retry_after=120)
    async with provider.host(site) as host, site.host() as other:
        lane = await host.lanes.run(intent, "o://shop")
        await (await other.lanes.load(lane.id)).cancel()
    assert await statuses_when_all_is_due(site, provider, clock) == {"cancelled"}


@pytest.mark.parametrize("intent", ["Pay.", "parent"])
async def test_cancelling_run_in_the_first_minute_cancels_the_lane(site, clock, intent):
    provider = Provider(clock, retry_after=30)
    async with provider.host(site) as host:
        running = asyncio.create_task(host.lanes.run(intent, "o://shop"))
        await until(lambda: any(lane.status == "waiting" for lane in host.lanes.stale_lanes))
        running.cancel()
        await asyncio.wait([running])
    assert await statuses_when_all_is_due(site, provider, clock) == {"cancelled"}


async def test_a_lane_that_sits_through_an_outage_does_not_hold_up_the_next(site, clock):
    provider = Provider(clock, retry_after=30)
    async with provider.host(site, max_lanes=1) as host:
        running = [asyncio.create_task(host.lanes.run("Pay.", "o://shop")) for _ in range(2)]
        await until(lambda: len(provider.refused_at) == 2)
        provider.is_down = False
        clock.now += 30 * SECOND
        assert [lane.result for lane in await asyncio.gather(*running)] == ["Done."] * 2


async def test_the_first_approval_of_a_lane_needs_no_name_after_an_outage(site, clock):
    turns = iter([ModelError("Down.", retry_after=120), calling("pay", cents=5), "Done."])
    tools = [paying([], requires_approval=True)]
    async with site.host(tools=tools, model=FunctionModel(lambda _: next(turns))) as host:
        lane = await host.lanes.run("Pay.", "o://shop")
        with pytest.raises(OlaneError, match="none of its calls waits for an approval"):
            await lane.approve()
        await try_again_when_due(host, lane, clock)
        await (await host.lanes.load(lane.id)).approve()
        assert (await lane.wait()).result == "Done."
