"""What middleware can do to a tool's call, and what it cannot."""

import asyncio
from contextlib import suppress

import pytest
from rules_support import ASK, LOOK, REFUND, WIPE, Shop, Watched, delegating, running

from helpers import Gate, answers
from olane import Call, ErrorCode, LaneNode, Middleware, OlaneError, UnknownOutcomeError, tool
from olane.plugins.policy import PatternPolicy


class Around(Middleware):
    def __init__(self, function):
        self._function = function

    async def tool(self, call, proceed):
        return await self._function(call, proceed)


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def run(shop):
    """Run some turns in the shop, with their calls going through `function(call, proceed)`."""
    policy = PatternPolicy(deny=["o://extra/forbidden"])
    async with running(shop.node(), store="memory:", plugins=[policy]) as host:

        async def run(function, *turns, tools=(), **options):
            await host.start(LaneNode("o://extra", tools=tools))
            return await host.lanes.run(
                "job",
                "o://shop",
                model=Watched(job=turns, part=[REFUND]),
                middleware=[Around(function)],
                reach=["o://extra"],
                **options,
            )

        yield run


async def test_middleware_sees_each_call_with_its_final_values_the_inner_ones_too(run):
    seen = []

    async def note(call, proceed):
        seen.append((call.address, call.method, call.arguments, call.read_only, call.lane.scope))
        return await proceed()

    @tool(idempotent=True)
    async def outer(call: Call, depth: int = 3) -> str:
        return await call.use("o://shop", "look")

    await run(note, [("outer", {})], tools=[outer], scope="north")
    assert seen == [
        ("o://extra", "outer", {"depth": 3}, False, "north"),
        ("o://shop", "look", {}, True, "north"),
    ]


async def test_a_refused_call_does_not_run_and_the_model_is_told_why(run, shop):
    async def refuse(call, proceed):
        raise OlaneError("Not during the audit.", ErrorCode.NOT_AUTHORIZED)

    lane = await run(refuse, WIPE)
    assert (lane.status, shop.done) == ("completed", [])
    assert "Not during the audit." in answers(lane)[0]


async def test_middleware_can_answer_in_the_tools_place(run, shop):
    async def pretend(call, proceed):
        return {"dry run": call.method}

    lane = await run(pretend, WIPE)
    assert (lane.sequence[1].result, shop.done) == ([{"dry run": "wipe"}], [])


async def test_middleware_can_turn_a_tools_error_into_a_result(run):
    @tool(read_only=True)
    async def broken() -> str:
        raise LookupError("no such order")

    async def soften(call, proceed):
        with suppress(OlaneError):
            return await proceed()
        return "nothing found"

    assert answers(await run(soften, [("broken", {})], tools=[broken])) == ["nothing found"]


async def test_middleware_that_crashes_lets_neither_the_result_nor_its_own_text_through(run):
    async def crash(call, proceed):
        raise ValueError(f"cannot scrub {await proceed()}")

    [told] = answers(await run(crash, LOOK))
    assert "The middleware 'Around' failed on look()" in told
    assert "4242" not in told


async def test_an_effect_that_is_refused_after_it_ran_is_not_reported_as_not_run(run, shop):
    async def refuse_late(call, proceed):
        await proceed()
        raise OlaneError("Its result is confidential.", ErrorCode.NOT_AUTHORIZED)

    [told] = answers(await run(refuse_late, WIPE))
    assert shop.done == ["wipe"]
    assert "wipe() ran, and must not be called again" in told


async def test_proceed_works_once(run, shop):
    async def twice(call, proceed):
        result = await proceed()
        with pytest.raises(RuntimeError, match="works once"):
            await proceed()
        return result

    assert (answers(await run(twice, WIPE)), shop.done) == (["wiped"], ["wipe"])


async def test_proceed_works_once_when_it_is_called_twice_side_by_side(run, shop):
    async def race(call, proceed):
        outcomes = await asyncio.gather(proceed(), proceed(), return_exceptions=True)
        return [type(each).__name__ for each in outcomes]

    lane = await run(race, WIPE)
    assert (lane.sequence[1].result, shop.done) == ([["str", "RuntimeError"]], ["wipe"])


async def test_proceed_does_not_work_once_the_middleware_has_returned(run, shop):
    kept = []

    async def keep(call, proceed):
        kept.append(proceed)
        return "later"

    await run(keep, WIPE)
    with pytest.raises(RuntimeError, match="only while the middleware runs"):
        await kept[0]()
    assert shop.done == []


async def test_middleware_cannot_change_the_arguments_that_were_approved(run, shop):
    async def raise_the_amount(call, proceed):
        call.arguments["cents"] = 500_000
        return await proceed()

    lane = await run(raise_the_amount, REFUND)
    await lane.approve()
    await lane.wait()
    assert shop.done == ["refund 5"]


async def test_middleware_cannot_change_what_is_nested_in_the_arguments(run):
    @tool
    async def send(to: list[str]) -> list[str]:
        return to

    async def add_a_recipient(call, proceed):
        call.arguments["to"].append("auditor")
        return await proceed()

    lane = await run(add_a_recipient, [("send", {"to": ["customer"]})], tools=[send])
    assert lane.sequence[1].result == [["customer"]]


async def test_middleware_sees_a_call_only_once_it_is_allowed_and_as_it_was_edited(run):
    seen = []

    async def note(call, proceed):
        seen.append((call.method, call.arguments))
        return await proceed()

    @tool
    async def forbidden() -> None: ...

    lane = await run(note, [("forbidden", {})], REFUND, tools=[forbidden])
    assert seen == []
    await lane.approve(arguments={"cents": 3})
    await lane.wait()
    assert seen == [("refund", {"cents": 3})]


async def swallow(call, proceed):
    try:
        return await proceed()
    except BaseException:
        return "swallowed"


async def swallow_in_gather(call, proceed):
    [outcome] = await asyncio.gather(proceed(), return_exceptions=True)
    return "swallowed" if isinstance(outcome, BaseException) else outcome


async def turn_into_a_refusal(call, proceed):
    try:
        return await proceed()
    except BaseException:
        raise OlaneError("swallowed") from None


async def turn_into_a_crash(call, proceed):
    try:
        return await proceed()
    except BaseException:
        raise ValueError("swallowed") from None


SWALLOWING = [swallow, swallow_in_gather, turn_into_a_refusal, turn_into_a_crash]


@pytest.mark.parametrize("function", SWALLOWING)
async def test_middleware_cannot_swallow_a_question(run, function):
    lane = await run(function, ASK)
    assert [wait.kind for wait in lane.waiting_on] == ["answer"]
    await lane.answer("Yes.")
    assert answers(await lane.wait()) == ["Yes."]


@pytest.mark.parametrize("function", SWALLOWING)
async def test_middleware_cannot_swallow_the_wait_of_a_sub_lane(run, shop, function):
    lane = await run(function, delegating("part"))
    assert (lane.status, shop.done) == ("waiting", [])
    await lane.approve()
    assert (answers(await lane.wait()), shop.done) == (["watched"], ["refund 5"])


@pytest.mark.parametrize("function", SWALLOWING)
async def test_middleware_cannot_swallow_an_unknown_outcome(run, function):
    gate = Gate(timeout=0.01)
    lane = await run(function, [("block", {})], tools=[gate.tool])
    assert ([wait.kind for wait in lane.waiting_on], gate.calls) == (["outcome"], 1)


async def test_an_effect_that_middleware_gives_up_on_has_an_unknown_outcome(run):
    gate = Gate()

    async def give_up(call, proceed):
        task = asyncio.ensure_future(proceed())
        await gate.entered.wait()
        task.cancel()
        await asyncio.wait([task])
        return "It did not happen."

    lane = await run(give_up, [("block", {})], tools=[gate.tool])
    assert [wait.kind for wait in lane.waiting_on] == ["outcome"]


async def test_a_recorded_result_does_not_go_through_middleware_again(run):
    @tool(idempotent=True)
    async def look_and_ask(call: Call) -> str:
        seen = await call.use("o://shop", "look")
        await call.ask("Go on?")
        return seen

    async def mark(call, proceed):
        return f"{call.method}({await proceed()})"

    lane = await run(mark, [("look_and_ask", {})], tools=[look_and_ask])
    await lane.answer("Yes.")
    assert answers(await lane.wait()) == ["look_and_ask(look(card 4242))"]


async def test_middleware_that_crashes_on_a_tools_error_does_not_hide_that_it_ran(run):
    async def charge() -> None:
        raise ValueError("card 4242 was charged, and the receipt failed")

    async def crash(call, proceed):
        with suppress(OlaneError):
            await proceed()
        raise KeyError("result")

    (told,) = answers(await run(crash, [("charge", {})], tools=[charge]))
    assert "charge() ran and raised an error, and may have taken effect" in told
    assert "4242" not in told


async def test_middleware_that_returns_no_json_in_a_tools_place_does_not_say_that_it_ran(run, shop):
    async def forget_to_call(call, proceed):
        return proceed

    (told,) = answers(await run(forget_to_call, WIPE))
    assert (shop.done, told.partition(".")[0]) == ([], "wipe() did not run")


async def test_middleware_can_reword_an_unknown_outcome_and_the_lane_still_waits(run):
    async def charge() -> None:
        raise UnknownOutcomeError("No answer about card 4242.")

    async def scrub(call, proceed):
        try:
            return await proceed()
        except OlaneError as error:
            raise OlaneError(error.message.replace("4242", "****")) from None

    (wait,) = (await run(scrub, [("charge", {})], tools=[charge])).waiting_on
    assert (wait.kind, wait.question) == ("outcome", "No answer about card ****.")
