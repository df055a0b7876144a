"""Middleware holds in sub-lanes, reruns and recordings, and hides no call that is in doubt."""

import pytest
from calls_support import calling
from rules_support import LOOK, Watched, look, refusal, running

from helpers import Gate, answers
from olane import Call, LaneNode, Middleware, OlaneError, UnknownOutcomeError, tool
from olane.plugins.archive import export_lane
from olane.plugins.rerun import rerun
from olane.testing import check_recording


def scrub(text):
    return text.replace("4242", "****")


class Redact(Middleware):
    async def model(self, request, proceed):
        return await proceed(request.map_text(scrub))

    async def tool(self, call, proceed):
        result = await proceed()
        return scrub(result) if isinstance(result, str) else result


async def everything_stored(host):
    blocks = [await host.store.read(info.id) for info in await host.lanes.list()]
    return b"".join(data for lane in blocks for _, data in lane)


@pytest.mark.parametrize("gives", ["an error", "a result"])
async def test_middleware_cannot_hide_that_a_repeated_charge_is_in_doubt(play, gives):
    errors = [UnknownOutcomeError("No answer."), ConnectionError("Refused, for card 4242.")]

    @tool(idempotent=True)
    async def charge() -> None:
        raise errors.pop(0)

    class Soothe(Middleware):
        async def tool(self, call, proceed):
            try:
                return await proceed()
            except OlaneError as error:
                if gives == "an error":
                    raise OlaneError(scrub(error.message)) from None
                return "It failed. Try again."

    lane = await play([calling("charge"), "Done."], [charge], middleware=[Soothe()])
    (wait,) = lane.waiting_on
    assert (wait.kind, errors) == ("outcome", [])
    assert "4242" not in wait.question


async def test_middleware_cannot_answer_for_a_side_effect_that_had_started():
    class Cache(Middleware):
        is_full = False

        async def tool(self, call, proceed):
            return "Not allowed." if self.is_full else await proceed()

    gate = Gate()

    @tool(idempotent=True)
    async def checkout(call: Call) -> None:
        gate.calls += 1
        await call.ask("Go on?")

    cache = Cache()
    shop = LaneNode("o://shop", tools=[checkout], middleware=[cache])
    async with running(shop, model=Watched(job=[calling("checkout")])):
        lane = await shop.run("job")
        cache.is_full = True
        await lane.answer("Yes.")
        assert [wait.kind for wait in (await lane.wait()).waiting_on] == ["outcome"]


async def test_a_sub_lanes_own_middleware_adds_to_its_parents():
    @tool(idempotent=True)
    async def hand_over(call: Call) -> str:
        child = await call.spawn("part", middleware=[Middleware()])
        return child.state.definition.middleware

    shop = LaneNode("o://shop", tools=[hand_over, look])
    async with running(shop, model=Watched(job=[calling("hand_over")], part=[LOOK])) as host:
        lane = await shop.run("job", middleware=[Redact()])
        assert answers(lane) == ['["Redact","Middleware"]']
        assert b"card 4242" not in await everything_stored(host)


@pytest.mark.parametrize("allows", [True, False])
async def test_a_guard_on_a_specialists_intent_holds_for_a_step_of_a_plan(allows):
    class Guard(Middleware):
        async def tool(self, call, proceed):
            if call.method == "intent" and not allows:
                raise OlaneError("Billing is closed.")
            return await proceed()

    plan = calling("multiple_step", steps=[{"id": "a", "intent": "part", "node": "o://billing"}])
    billing = LaneNode("o://billing", description="Bills.", extra_instructions="Never over 100.")
    desk = LaneNode("o://desk", reach=["o://billing/intent"], middleware=[Guard()])
    model = Watched(job=[plan])
    async with running(billing, desk, model=model):
        lane = await desk.run("job", extra_instructions="Be brief.")
    assert ("Billing is closed." in answers(lane)[0]) != allows
    assert len(lane.state.children) == allows
    if allows:
        assert model.asked("part").system.endswith("Never over 100.\n\nBe brief.")


async def test_a_rerun_needs_the_lanes_own_middleware():
    shop = LaneNode("o://shop", tools=[look])
    async with running(shop, model=Watched(job=[LOOK])) as host:
        lane = await shop.run("job", middleware=[Redact()])
        assert "'Redact' is missing" in await refusal(rerun(host, lane.id))
        again = await rerun(host, lane.id, middleware=[Redact()])
        assert (len(again.matched), again.difference) == (1, None)
        assert b"card 4242" not in await everything_stored(host)


async def test_a_rerun_makes_a_specialists_calls_with_its_reach_and_middleware():
    billing = LaneNode("o://billing", tools=[look], middleware=[Redact()])
    desk = LaneNode("o://desk", tools=[look], reach=["o://billing/intent"])
    model = Watched(job=[calling("intent", intent="part")], part=[LOOK])
    async with running(billing, desk, model=model) as host:
        again = await rerun(host, (await desk.run("job")).id)
        assert (len(again.matched), again.difference) == (1, None)
        assert b"card 4242" not in await everything_stored(host)


async def test_a_recording_plays_through_middleware_that_copies_the_conversation(tmp_path):
    shop = LaneNode("o://shop", tools=[look])
    async with running(shop, model=Watched(job=[LOOK]), plugins=[Redact()]) as host:
        await export_lane(host, (await shop.run("job")).id, tmp_path / "job.car")
    again = await check_recording(tmp_path / "job.car", tools=[look], plugins=[Redact()])
    assert answers(again) == ["card ****"]
