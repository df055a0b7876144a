"""A provider's outage, met through the real SDK, does not end a lane half way."""

import json
from collections import Counter

from calls_support import delegate
from calls_support import site as site

from fake_anthropic import failure, text, turn, use
from helpers import until
from olane import Call

FAILURES = {
    "overloaded": failure(529, "overloaded_error"),
    "limited": failure(429, "rate_limit_error"),
    "broken": failure(500, "api_error"),
}


class Provider:
    """It goes down between each lane's debit and its credit, in the way that the intent names."""

    def __init__(self):
        self.is_down = True

    def __call__(self, request):
        first = json.dumps(request["messages"][0])
        played = len(request["messages"]) // 2
        if "Delegate" in first:
            return turn(text("Done.") if played else use("delegate", {"intents": ["overloaded"]}))
        if played == 1 and self.is_down:
            return next(each for name, each in FAILURES.items() if name in first)
        return turn([use("debit"), use("credit"), text("Done.")][played])


async def until_it_stops(lane):
    await until(lambda: lane.status == "waiting" or lane.status.ended)


async def test_lanes_and_sub_lanes_wait_out_an_outage_and_finish_their_transfers(site, api):
    api.script = provider = Provider()
    debits = Counter()
    credits = Counter()

    async def debit(call: Call) -> None:
        debits[call.lane.id] += 1

    async def credit(call: Call) -> None:
        credits[call.lane.id] += 1

    intents = [*FAILURES, *FAILURES, "Delegate."]
    options = {"model": "anthropic", "adopt": True, "max_lanes": 3}
    async with site.host(tools=[debit, credit, delegate], **options) as host:
        lanes = [await host.lanes.submit(intent, "o://shop") for intent in intents]
        await until(lambda: len(debits) == 7)
        transfers = [await host.lanes.load(lane_id) for lane_id in debits]
        for lane in transfers:
            await until_it_stops(lane)
        assert [lane.error for lane in transfers] == [None] * 7
        assert credits == {}

        provider.is_down = False
        assert [(await lane.wait()).result for lane in lanes] == ["Done."] * 7
    assert list(debits.values()) == [1] * 7
    assert credits == debits


async def test_a_lane_outlasts_both_an_outage_and_the_host_that_met_it(site, api):
    api.script = provider = Provider()
    effects = []

    async def debit() -> None:
        effects.append("debit")

    async def credit() -> None:
        effects.append("credit")

    async with site.host(tools=[debit, credit], model="anthropic") as host:
        lane = await host.lanes.submit("overloaded", "o://shop")
        await until_it_stops(lane)
    provider.is_down = False
    async with site.host(tools=[debit, credit], model="anthropic") as host:
        assert (await host.lanes.resume(lane.id)).result == "Done."
    assert effects == ["debit", "credit"]
