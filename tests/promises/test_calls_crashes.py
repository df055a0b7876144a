"""After a crash, a call that started is never said not to have run, and an outcome is kept."""

import asyncio

import pytest
from calls_support import calling, only_wait
from calls_support import site as site

from durability.victims import KILLED, die
from helpers import answers
from olane import Call, OlaneError, Policy, tool
from olane.testing import FunctionModel


class Limit(Policy):
    """It gives its decisions in turn, and then keeps to the last."""

    name = "limit"

    def __init__(self, *decisions):
        self._decisions = list(decisions)

    async def check(self, call):
        if call.method != "charge":
            return None
        decision = self._decisions.pop(0) if len(self._decisions) > 1 else self._decisions[0]
        if isinstance(decision, Exception):
            raise decision
        return decision


def insisting(name):
    """A model that, like a real one, tries again when it is told that its call failed."""

    def turn(conversation):
        last = conversation.messages[-1]
        has_worked = isinstance(last, tuple) and not last[0].is_error
        return "Done." if has_worked else calling(name)

    return FunctionModel(turn)


def shop(site, policy, first="charge", *, dies=False):
    @tool(idempotent=True)
    async def charge(call: Call) -> str:
        site.note("charged", call.idempotency_key)
        if dies:
            die()
        return "charged"

    @tool(idempotent=True)
    async def checkout(call: Call) -> str:
        return await call.use("o://shop", "charge")

    return site.host(tools=[charge, checkout], model=insisting(first), plugins=[policy])


async def die_in_a_charge(site, first):
    async with shop(site, Limit(None), first, dies=True) as host:
        await host.lanes.run("Charge.", "o://shop", id="job")


@pytest.mark.parametrize("first", ["charge", "checkout"])
@pytest.mark.parametrize("decision", [KeyError("tenant"), "deny"], ids=str)
async def test_a_started_charge_that_a_policy_now_refuses_is_put_to_a_person(site, decision, first):
    assert await site.run(die_in_a_charge, first) == KILLED
    async with shop(site, Limit(decision, None), first) as host:
        lane = await host.lanes.resume("job")
        assert len(set(site.noted("charged"))) == 1
        wait = await only_wait(lane)
        assert (wait.kind, wait.method) == ("outcome", "charge")

        await lane.resolve(wait.call, retry=True)
        assert (await lane.wait()).result == "Done."
    assert len(set(site.noted("charged"))) == 1
    assert answers(lane) == ["charged"]


async def test_a_started_charge_is_repeated_once_its_policy_can_decide_again(site):
    assert await site.run(die_in_a_charge, "charge") == KILLED
    async with shop(site, Limit(ConnectionError("No database."), None)) as host:
        with pytest.raises(OlaneError, match="cannot decide on charge"):
            await host.lanes.resume("job")
        assert answers(await host.lanes.resume("job")) == ["charged"]
    assert len(set(site.noted("charged"))) == 1


async def test_a_started_charge_whose_repeat_a_person_denies_is_not_said_not_to_have_run(site):
    assert await site.run(die_in_a_charge, "charge") == KILLED
    async with shop(site, Limit("ask")) as host:
        lane = await host.lanes.resume("job")
        await lane.deny((await only_wait(lane)).call)
        await lane.wait()
        assert answers(lane) == []
        assert (await only_wait(lane)).kind == "outcome"


async def test_a_charge_that_timed_out_and_may_not_be_repeated_is_put_to_a_person(site):
    keys = []

    @tool(idempotent=True, timeout=0.01)
    async def charge(call: Call) -> str:
        keys.append(call.idempotency_key)
        if len(keys) == 1:
            await asyncio.Event().wait()
        return "charged"

    policy = Limit(None, "deny", None)
    async with site.host(tools=[charge], model=insisting("charge"), plugins=[policy]) as host:
        lane = await host.lanes.run("Charge.", "o://shop")
        assert len(set(keys)) == 1
        assert (await only_wait(lane)).kind == "outcome"


def till(site, is_declined, *, dies=False):
    @tool
    async def pay() -> str:
        site.note("paid", "once")
        if is_declined:
            raise OlaneError("The card was declined.")
        return "Receipt 81"

    @tool(idempotent=True)
    async def checkout(call: Call) -> str:
        try:
            told = await call.use("o://shop", "pay")
        except OlaneError as error:
            told = error.message
        if dies:
            die()
        return told

    return site.host([calling("checkout"), "Done."], [pay, checkout])


async def die_after_an_inner_call(site, is_declined):
    async with till(site, is_declined, dies=True) as host:
        await host.lanes.run("Pay.", "o://shop", id="job")


@pytest.mark.parametrize(
    ("is_declined", "told"), [(False, "Receipt 81"), (True, "The card was declined.")]
)
async def test_a_crash_just_after_an_inner_call_keeps_its_outcome(site, is_declined, told):
    assert await site.run(die_after_an_inner_call, is_declined) == KILLED
    async with till(site, is_declined) as host:
        lane = await host.lanes.resume("job")
    assert lane.waiting_on == []
    assert answers(lane) == [told]
    assert site.noted("paid") == ["once"]


def counter(site, *, dies=False):
    @tool
    async def pay() -> None:
        site.note("paid", "once")

    @tool(read_only=True)
    async def look() -> None:
        if dies:
            die()

    return site.host([[("pay", {}), ("look", {})], "Done."], [pay, look])


async def die_in_the_next_read(site):
    async with counter(site, dies=True) as host:
        await host.lanes.run("Pay.", "o://shop", id="job")


async def test_a_crash_in_a_read_does_not_put_the_side_effect_before_it_in_doubt(site):
    assert await site.run(die_in_the_next_read) == KILLED
    async with counter(site) as host:
        lane = await host.lanes.resume("job")
    assert lane.waiting_on == []
    assert lane.result == "Done."
    assert site.noted("paid") == ["once"]
