"""A tool that runs again after a wait gets only its own results, and repeats no side effect."""

import asyncio
import itertools
from contextlib import asynccontextmanager, suppress

import pytest
from calls_support import agree_to_all, calling, paying, refunding
from calls_support import site as site

from helpers import answers, by_intent
from olane import Call, LaneNode, tool
from olane.testing import ScriptedModel

BALANCES = {"north": 120, "south": 7}


@tool(read_only=True)
async def balance(account: str) -> int:
    return BALANCES[account]


@tool(read_only=True)
async def debt(account: str) -> int:
    return -BALANCES[account]


async def run_and_agree(site, flow, *tools):
    """Run a lane that calls `flow`, and say yes to it. Returns it, and the waits that it met."""
    tools = [tool(flow, name="flow", idempotent=True), *tools]
    async with site.host([calling("flow"), "Done."], tools) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        return lane, await agree_to_all(lane)


@pytest.mark.parametrize(
    "second", [("o://shop/balance", "south"), ("o://shop/debt", "north")], ids=["values", "tool"]
)
async def test_a_call_by_sub_path_never_gets_the_result_of_another_call(site, second):
    wanted = iter([("o://shop/balance", "north"), second])
    got = []

    async def flow(call: Call) -> None:
        address, account = next(wanted)
        got.append(await call.use(address, params={"account": account}))
        await call.ask("Go on?")

    lane, _ = await run_and_agree(site, flow, balance, debt)
    assert got == [120]
    assert lane.status == "waiting"


@pytest.mark.parametrize("option", ["intent", "context", "extra_instructions"])
async def test_a_sub_lane_that_is_asked_something_else_never_gets_the_first_ones_result(
    site, option
):
    accounts = iter(BALANCES)
    got = []

    async def flow(call: Call) -> None:
        request = {"intent": "Find the balance."} | {option: f"The account is {next(accounts)}."}
        got.append((await call.spawn(**request, model=ScriptedModel(["120"]))).result)
        await call.ask("Go on?")

    lane, _ = await run_and_agree(site, flow)
    assert got == ["120"]
    assert lane.status == "waiting"


async def in_gather(call):
    await asyncio.gather(call.use("o://shop", "refund", {"cents": 5}), return_exceptions=True)


async def in_a_task_that_is_only_waited_for(call):
    task = asyncio.create_task(call.use("o://shop", "refund", {"cents": 5}))
    await asyncio.wait([task])
    task.exception()


async def under_a_handler_for_everything(call):
    with suppress(BaseException):
        await call.use("o://shop", "refund", {"cents": 5})


async def under_a_handler_that_raises_its_own_error(call):
    try:
        await call.use("o://shop", "refund", {"cents": 5})
    except BaseException as error:
        raise RuntimeError("The refund failed.") from error


@pytest.mark.parametrize(
    "refund_it",
    [
        in_gather,
        in_a_task_that_is_only_waited_for,
        under_a_handler_for_everything,
        under_a_handler_that_raises_its_own_error,
    ],
)
async def test_a_tool_cannot_swallow_a_wait(site, refund_it):
    refunds = []

    async def flow(call: Call) -> str:
        await refund_it(call)
        return "settled"

    lane, waits = await run_and_agree(site, flow, refunding(refunds))
    assert refunds == [5]
    assert [wait.method for wait in waits] == ["refund"]
    assert answers(lane) == ["settled"]


async def test_a_call_beside_a_swallowed_wait_runs_once(site):
    effects = []

    async def flow(call: Call) -> list:
        return await asyncio.gather(
            call.use("o://shop", "refund", {"cents": 5}),
            call.use("o://shop", "pay", {"cents": 1}),
            return_exceptions=True,
        )

    lane, _ = await run_and_agree(site, flow, refunding(effects), paying(effects))
    assert sorted(effects) == [1, 5]
    assert answers(lane) == ['["refunded","paid"]']


def noting(log):
    async def note(word: str) -> None:
        log.append(word)

    return note


async def do(call, word):
    await call.use("o://shop", "note", {"word": word}, key=word)


async def with_finally(call):
    await do(call, "lock")
    try:
        await call.ask("Go on?", key="ask")
        await do(call, "pay")
    finally:
        await do(call, "unlock")


async def with_a_context_manager(call):
    @asynccontextmanager
    async def locked():
        await do(call, "lock")
        try:
            yield
        finally:
            await asyncio.shield(do(call, "unlock"))

    async with locked():
        await call.ask("Go on?", key="ask")
        await do(call, "pay")


async def with_a_rollback(call):
    await do(call, "lock")
    try:
        await call.ask("Go on?", key="ask")
    except BaseException:
        await do(call, "roll back")
        raise
    await do(call, "pay")
    await do(call, "unlock")


@pytest.mark.parametrize("pay_under_lock", [with_finally, with_a_context_manager, with_a_rollback])
async def test_no_call_starts_while_a_tool_unwinds_to_wait(site, pay_under_lock):
    effects = []

    async def flow(call: Call) -> None:
        await pay_under_lock(call)

    lane, _ = await run_and_agree(site, flow, noting(effects))
    assert effects == ["lock", "pay", "unlock"]
    assert lane.result == "Done."


def locking(effects, is_slow):
    """Tools that are cut off half way for as long as `is_slow()`, and set the event first."""
    is_stuck = asyncio.Event()

    @tool(read_only=True)
    async def under_lock(call: Call) -> None:
        await call.use("o://shop", "note", {"word": "lock"})
        try:
            if is_slow():
                is_stuck.set()
                await asyncio.Event().wait()
            await call.use("o://shop", "note", {"word": "pay"})
        finally:
            await call.use("o://shop", "note", {"word": "unlock"})

    @tool(read_only=True)
    async def further_in(call: Call) -> None:
        await call.use("o://shop", "under_lock")

    return is_stuck, [under_lock, further_in, noting(effects)]


@pytest.mark.parametrize("inner", ["under_lock", "further_in"])
async def test_no_call_starts_in_a_tool_that_is_cut_off_by_its_callers_timeout(site, inner):
    effects = []
    runs = []
    is_stuck, tools = locking(effects, lambda: len(runs) == 1)

    @tool(idempotent=True, timeout=60)
    async def flow(call: Call) -> None:
        runs.append(call)
        await call.use("o://shop", inner)

    async with site.host([calling("flow"), "Done."], [flow, *tools]) as host:
        lane = await host.lanes.submit("Go.", "o://shop")
        await is_stuck.wait()
        runs[0].deadline.reschedule(0)
        await lane.wait()
    assert effects == ["lock", "pay", "unlock"]
    assert lane.result == "Done."


@pytest.mark.parametrize("inner", ["under_lock", "further_in"])
async def test_no_call_starts_in_a_tool_that_is_cut_off_since_its_caller_must_wait(site, inner):
    effects = []
    runs = []
    is_stuck, tools = locking(effects, lambda: len(runs) == 1)

    async def flow(call: Call) -> None:
        runs.append(call)
        async with asyncio.TaskGroup() as group:
            group.create_task(call.use("o://shop", inner, key="work"))
            await is_stuck.wait()
            await call.ask("Go on?", key="ask")

    lane, _ = await run_and_agree(site, flow, *tools)
    assert effects == ["lock", "pay", "unlock"]
    assert lane.result == "Done."


@pytest.mark.parametrize("inner", ["under_lock", "further_in"])
async def test_a_tool_that_its_caller_gives_up_on_still_cleans_up(site, inner):
    effects = []
    is_stuck, tools = locking(effects, lambda: True)

    async def flow(call: Call) -> None:
        work = asyncio.create_task(call.use("o://shop", inner))
        await is_stuck.wait()
        work.cancel()

    lane, _ = await run_and_agree(site, flow, *tools)
    assert effects == ["lock", "unlock"]
    assert lane.result == "Done."


async def test_a_side_effect_goes_on_with_its_calls_after_its_callers_timeout(site):
    effects = []
    runs = []
    has_timed_out = asyncio.Event()

    @tool(idempotent=True)
    async def settle(call: Call) -> None:
        runs[0].deadline.reschedule(0)
        await has_timed_out.wait()
        effects.append("settling")
        await call.use("o://shop", "note", {"word": "pay"})

    @tool(idempotent=True, timeout=60)
    async def flow(call: Call) -> None:
        runs.append(call)
        try:
            await call.use("o://shop", "settle")
        finally:
            has_timed_out.set()

    async with site.host([calling("flow"), "Done."], [flow, settle, noting(effects)]) as host:
        lane = await host.lanes.run("Go.", "o://shop")
    assert effects == ["settling", "pay"]
    assert lane.result == "Done."


async def test_a_skipped_question_stops_the_lane_before_it_pays_again(site):
    payments = []
    remembered = {}

    async def flow(call: Call) -> None:
        if "card" not in remembered:
            remembered["card"] = await call.ask("Use the stored card?")
        await call.use("o://shop", "pay", {"cents": 5})
        await call.ask("Send a receipt?")

    lane, _ = await run_and_agree(site, flow, paying(payments))
    assert payments == [5]
    assert lane.status == "waiting"
    assert "was a question, and is now pay()" in lane.get_execution_trace()


async def test_a_key_that_changes_stops_the_lane_before_it_pays_again(site):
    payments = []
    runs = itertools.count()

    async def flow(call: Call) -> None:
        await call.use("o://shop", "pay", {"cents": 5}, key=f"pay-{next(runs)}")
        await call.ask("Send a receipt?", key="receipt")

    lane, _ = await run_and_agree(site, flow, paying(payments))
    assert payments == [5]
    assert lane.status == "waiting"


async def test_a_tool_that_catches_a_difference_makes_no_new_call(site):
    payments = []
    prices = itertools.count(5)

    async def flow(call: Call) -> None:
        try:
            await call.use("o://shop", "pay", {"cents": next(prices)}, key="card")
        except Exception:
            await call.use("o://shop", "pay", {"cents": 99}, key="invoice")
        await call.ask("Send a receipt?", key="receipt")

    lane, _ = await run_and_agree(site, flow, paying(payments))
    assert payments == [5]
    assert lane.status == "waiting"


@pytest.mark.parametrize("key", [None, "buy"])
async def test_a_question_that_changes_is_asked_once_and_its_answer_is_not_used(site, key):
    payments = []
    prices = itertools.count(5)

    async def flow(call: Call) -> None:
        cents = next(prices)
        await call.ask(f"It costs {cents}. Buy?", key=key)
        await call.use("o://shop", "pay", {"cents": cents})

    lane, waits = await run_and_agree(site, flow, paying(payments))
    assert [wait.question for wait in waits] == ["It costs 5. Buy?"]
    assert payments == []
    assert "now has other text" in lane.get_execution_trace()


async def test_a_gated_call_whose_values_keep_changing_is_not_put_to_a_person_for_ever(site):
    refunds = []
    prices = itertools.count(5)

    async def flow(call: Call) -> None:
        await call.use("o://shop", "refund", {"cents": next(prices)})

    lane, waits = await run_and_agree(site, flow, refunding(refunds))
    assert len(waits) <= 2
    assert refunds == []
    assert "now has other arguments" in lane.get_execution_trace()


async def test_two_equal_calls_with_one_key_at_once_share_one_result(site):
    payments = []

    async def flow(call: Call) -> list[str]:
        both = [call.use("o://shop", "pay", {"cents": 5}, key="pay") for _ in range(2)]
        return await asyncio.gather(*both)

    lane, waits = await run_and_agree(site, flow, paying(payments))
    assert waits == []
    assert payments == [5]
    assert answers(lane) == ['["paid","paid"]']


async def test_two_different_calls_with_one_key_at_once_stop_the_lane_and_say_why(site):
    payments = []

    async def flow(call: Call) -> list[str]:
        both = [call.use("o://shop", "pay", {"cents": cents}, key="pay") for cents in (5, 6)]
        return await asyncio.gather(*both)

    lane, waits = await run_and_agree(site, flow, paying(payments))
    assert waits == []
    assert payments in ([], [5])
    assert "cannot share a key" in lane.get_execution_trace()


@pytest.mark.parametrize("way", ["itself", "through another tool", "in a sub-lane"])
async def test_a_tool_that_returns_before_its_approved_call_does_not_drop_it(host, way):
    refunded = []
    seen = set()

    @tool(idempotent=True)
    async def relay(call: Call) -> str:
        return await call.use("o://shop", "refund", {"cents": 5})

    @tool(idempotent=True)
    async def settle(call: Call) -> str:
        if call.idempotency_key in seen:
            return "Already paid."
        seen.add(call.idempotency_key)
        if way == "in a sub-lane":
            return (await call.spawn("child")).result
        if way == "itself":
            return await call.use("o://shop", "refund", {"cents": 5})
        return await call.use("o://shop", "relay")

    model = by_intent(parent=[calling("settle")], child=[calling("refund", cents=5)])
    tools = [settle, relay, refunding(refunded)]
    lane = await (await host.start(LaneNode("o://shop", tools=tools, model=model))).run("parent")
    await lane.approve()
    await lane.wait()
    assert lane.status == "waiting"
    assert "It returned without call 1.1.1" in lane.blocked
    seen.clear()
    assert ((await host.lanes.resume(lane.id)).status, refunded) == ("completed", [5])
