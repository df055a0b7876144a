"""A blip in a service behind the application's own callbacks, or an empty account, ends no lane."""

import sqlite3

import pytest
from calls_support import calling, paying, refunding
from calls_time import clock as clock
from rules_support import refusal, running

from fake_anthropic import failure, text, turn, use
from helpers import answers, until
from olane import LaneFailedError, LaneNode, Middleware, Policy
from olane.testing import ScriptedModel


class Service:
    """It fails once after each `break_down`, with its error wrapped as a client library would."""

    def __init__(self):
        self._is_down = False

    def break_down(self):
        self._is_down = True

    def ask(self):
        if self._is_down:
            self._is_down = False
            raise RuntimeError("The service failed.") from ConnectionResetError()


@pytest.fixture
def service():
    return Service()


@pytest.mark.parametrize("guard", ["policy", "middleware"])
async def test_an_approval_is_not_used_up_by_a_guard_that_cannot_decide(service, guard):
    class Limit(Policy):
        name = "limit"

        async def check(self, call):
            service.ask()

    class Audit(Middleware):
        async def tool(self, call, proceed):
            service.ask()
            return await proceed()

    refunds = []
    model = ScriptedModel([calling("refund", cents=5), "Done."])
    shop = LaneNode("o://shop", tools=[refunding(refunds)], model=model)
    async with running(shop, plugins=[Limit() if guard == "policy" else Audit()]) as host:
        lane = await shop.run("Refund it.")
        service.break_down()
        await lane.approve()
        assert "refund()" in await refusal(lane.wait())
        assert (lane.status, refunds) == ("pending", [])
        await host.lanes.resume(lane.id)
    assert (refunds, answers(lane)) == ([5], ["refunded"])


async def test_a_blip_in_model_middleware_is_sat_through(service):
    class Redact(Middleware):
        async def model(self, request, proceed):
            service.ask()
            return await proceed(request)

    model = ScriptedModel([calling("break_down"), "Done."])
    shop = LaneNode("o://shop", tools=[service.break_down], model=model, middleware=[Redact()])
    async with running(shop):
        assert (await shop.run("Go.")).result == "Done."


@pytest.mark.parametrize("callback", ["deps", "instructions"])
async def test_a_repeated_start_goes_on_after_a_database_was_down(callback, clock):
    errors = {callback: sqlite3.OperationalError("database is locked")}

    def look_up(name):
        if name in errors:
            raise errors.pop(name)
        return "Be brief."

    paid = []
    model = ScriptedModel([calling("pay", cents=5), "Done."])
    shop = LaneNode(
        "o://shop", tools=[paying(paid)], instructions=lambda _: look_up("instructions")
    )
    async with running(shop, model=model, deps=lambda _: look_up("deps")):
        assert "database is locked" in await refusal(shop.run("Pay.", id="job"))
        clock.skip(3)
        assert (await shop.run("Pay.", id="job")).result == "Done."
    assert paid == [5]


async def test_a_mistake_in_a_callback_fails_the_lane_at_once(play):
    with pytest.raises(LaneFailedError, match="KeyError"):
        await play(["Done."], instructions=lambda _: {}["tenant"])


@pytest.mark.parametrize("lack", [failure(402, "billing_error"), failure(404, "not_found_error")])
async def test_credit_or_a_model_that_is_lost_half_way_is_waited_for(api, lack):
    paid = []
    shop = LaneNode("o://shop", tools=[paying(paid)], model="anthropic")
    async with running(shop):
        api.script = [lack]
        with pytest.raises(LaneFailedError):
            await shop.run("Pay.")  # with no work behind it, its caller is told at once

        api.script = lambda sent: lack if paid else turn(use("pay", {"cents": 5}))
        lane = await shop.submit("Pay.")
        await until(lambda: lane.status == "waiting" or lane.status.ended)
        assert [wait.kind for wait in lane.waiting_on] == ["model"]
        api.script = [turn(text("Done."))]
        assert (await lane.wait()).result == "Done."
    assert paid == [5]
