"""A workflow's fork repeats no side effect, however its lane ended."""

import asyncio
from contextlib import suppress

import pytest
from applications_support import Bank, Parrot, running

from helpers import Gate
from olane import Call, LaneFailedError, LaneNode, OlaneError, tool, workflow


@tool(read_only=True)
async def check() -> None:
    raise OlaneError("The depot is shut.")


def shop(*tools, **options):
    return LaneNode("o://shop", tools=[check, *tools], **options)


async def failure_of(running_lane):
    with pytest.raises(LaneFailedError) as failed:
        await running_lane
    return failed.value.lane


async def test_a_fork_of_a_fork_keeps_the_effect_that_followed_a_caught_error(store_url):
    bank = Bank()

    @workflow
    async def settle(call: Call) -> str:
        with suppress(OlaneError):
            await call.tool(check)
        return await call.tool(bank.pay, cents=9)

    async with running(store_url, shop(bank.pay, settle)) as host:
        lane = await host.lanes.run_workflow("o://shop", "settle")
        assert (await (await lane.fork()).fork()).result == "paid 9"
    assert bank.paid == [9]


async def test_a_fork_of_a_fork_keeps_the_effects_inside_a_call_that_it_makes_again(store_url):
    bank = Bank()

    @workflow
    async def part(call: Call) -> None:
        await call.tool(bank.pay, cents=1)
        await call.tool(check)

    @workflow
    async def settle(call: Call) -> None:
        with suppress(OlaneError):
            await call.tool(part)
        await call.tool(bank.pay, cents=2)

    async with running(store_url, shop(bank.pay, part, settle)) as host:
        lane = await host.lanes.run_workflow("o://shop", "settle")
        await (await lane.fork()).fork(step=1)
    assert bank.paid == [1, 2, 2]


async def test_a_sub_lane_that_one_fork_never_reached_is_carried_on_by_the_next(store_url):
    bank = Bank()
    is_open = [True, False, True]

    @workflow
    async def delegate(call: Call) -> str:
        if not is_open.pop(0):
            await asyncio.Event().wait()
        return (await call.spawn("go")).result

    script = [[("pay", {"cents": 1})], ValueError("The model broke.")]
    async with running(store_url, shop(bank.pay, delegate, model=Parrot(go=script))) as host:
        lane = await failure_of(host.lanes.run_workflow("o://shop", "delegate"))
        del script[1]
        first = await host.lanes.submit("Again.", "o://shop", previous=lane, fork=True)
        while len(is_open) > 1:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await first.cancel()
        assert (await first.fork()).result == "parrot: go"
    assert bank.paid == [1]


async def test_a_person_is_asked_about_an_effect_whose_result_could_not_be_kept(store_url):
    paid = []

    @tool
    async def pay():
        paid.append(1)
        return object()

    @workflow
    async def settle(call: Call) -> str:
        return await call.tool(pay)

    async with running(store_url, shop(pay, settle)) as host:
        lane = await failure_of(host.lanes.run_workflow("o://shop", "settle"))
        fork = await lane.fork()
        await fork.resolve(result="paid")
        assert ((await fork.wait()).result, paid) == ("paid", [1])


@pytest.mark.parametrize("later", ["nothing", "an effect"])
async def test_a_call_that_was_cut_off_is_made_again_only_under_its_own_key(store_url, later):
    bank = Bank()
    gate = Gate()
    keys = []

    @tool(idempotent=True)
    async def ship(call: Call) -> None:
        keys.append(call.idempotency_key)
        if len(keys) == 1:
            await asyncio.Event().wait()

    @workflow
    async def fulfil(call: Call) -> None:
        calls = [call.tool(ship)]
        if later == "an effect":
            calls.append(call.use("o://shop", "block"))
        else:
            gate.entered.set()
        await asyncio.gather(*calls)

    async with running(store_url, shop(bank.pay, gate.tool, ship, fulfil)) as host:
        lane = await host.lanes.submit("Ship.", "o://shop", workflow="fulfil")
        await gate.entered.wait()
        while not keys:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await lane.cancel()
        gate.opened.set()
        if later == "nothing":
            assert (await lane.fork(step=1)).status == "completed"
        else:
            with pytest.raises(OlaneError, match="was cut off"):
                await lane.fork(step=1)
    assert len(set(keys)) == 1


async def test_another_call_in_the_place_of_the_failed_one_has_another_key(store_url):
    keys = {}
    depots = ["Lyon"]

    @tool(idempotent=True)
    async def ship(depot: str, call: Call) -> None:
        keys[depot] = call.idempotency_key
        if depot == "Lyon":
            raise OlaneError("The depot is shut.")

    @workflow
    async def fulfil(call: Call) -> None:
        await call.tool(ship, depots[-1])

    async with running(store_url, shop(ship, fulfil)) as host:
        lane = await failure_of(host.lanes.run_workflow("o://shop", "fulfil"))
        depots.append("Lille")  # as a fix of its code would
        await lane.fork()
    assert keys["Lyon"] != keys["Lille"]


async def test_the_cleanup_of_a_task_that_a_failure_cancelled_is_not_kept(store_url):
    bank = Bank()
    is_open = []

    @tool(read_only=True)
    async def look(at: str) -> None:
        if at == "depot" and not is_open:
            await asyncio.sleep(0.01)
            raise OlaneError("The depot is shut.")
        await asyncio.sleep(10 if at == "stock" and not is_open else 0)

    @workflow
    async def fulfil(call: Call) -> str:
        async def reserve():
            try:
                await call.tool(look, "stock")
            finally:
                await call.tool(look, "clock")

        async with asyncio.TaskGroup() as group:
            group.create_task(reserve())
            group.create_task(call.tool(look, "depot"))
        return await call.tool(bank.pay, cents=1)

    async with running(store_url, shop(bank.pay, look, fulfil)) as host:
        lane = await failure_of(host.lanes.run_workflow("o://shop", "fulfil"))
        is_open.append(True)
        assert (await lane.fork()).result == "paid 1"


async def test_a_task_can_have_handled_the_error_of_a_task_that_it_started(store_url):
    bank = Bank()

    @workflow
    async def settle(call: Call) -> list[str]:
        async def one():
            await call.now()
            await asyncio.gather(call.tool(check), return_exceptions=True)
            return await call.tool(bank.pay, cents=1)

        return await asyncio.gather(one())

    async with running(store_url, shop(bank.pay, settle)) as host:
        lane = await host.lanes.run_workflow("o://shop", "settle")
        assert ((await lane.fork()).result, bank.paid) == (["paid 1"], [1])


async def test_a_repeatable_call_whose_result_was_lost_is_made_again_only_as_it_was(store_url):
    shipped = []
    depots = ["Lyon"]

    @tool(idempotent=True)
    async def ship(depot: str):
        shipped.append(depot)
        return object()

    @workflow
    async def fulfil(call: Call) -> None:
        await call.tool(ship, depots[-1])

    async with running(store_url, shop(ship, fulfil)) as host:
        lane = await failure_of(host.lanes.run_workflow("o://shop", "fulfil"))
        depots.append("Lille")
        assert "no longer does what it recorded" in (await lane.fork()).blocked
    assert shipped == ["Lyon"]


async def test_the_fork_of_a_sub_lane_has_the_reach_that_its_parent_passes_on(store_url):
    bank = Bank()

    @workflow
    async def delegate(call: Call) -> str:
        return (await call.spawn("go")).result

    script = [ValueError("The model broke.")]
    model = Parrot(go=script)
    till = LaneNode("o://till", tools=[bank.pay], model=model)
    async with running(store_url, till, shop(delegate, model=model)) as host:
        lane = await failure_of(host.lanes.run_workflow("o://shop", "delegate", reach=["o://till"]))
        script[:] = [[("pay", {"cents": 1})]]
        await lane.fork()
    assert bank.paid == [1]


async def test_a_step_keeps_an_error_that_the_code_went_on_from(store_url):
    bank = Bank()
    keys = []

    @tool(idempotent=True)
    async def ship(call: Call) -> None:
        keys.append(call.idempotency_key)
        raise OlaneError("The courier did not answer.")

    @workflow
    async def fulfil(call: Call) -> None:
        with suppress(OlaneError):
            await call.tool(ship)
        await call.tool(bank.pay, cents=1)

    async with running(store_url, shop(bank.pay, ship, fulfil)) as host:
        await (await host.lanes.run_workflow("o://shop", "fulfil")).fork(step=1)
    assert (len(keys), bank.paid) == (1, [1, 1])
