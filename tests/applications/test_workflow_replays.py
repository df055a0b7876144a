"""A workflow that runs again is given just what it was given before."""

import asyncio

import pytest
from applications_support import PNG, Bank, running

from helpers import Gate
from olane import Call, File, LaneFailedError, LaneNode, OlaneError, StoreError, tool, workflow
from olane.plugins.stores.memory import MemoryStore
from olane.testing import ScriptedModel


def shop(*tools, **options):
    return LaneNode("o://shop", tools=tools, **options)


@tool(read_only=True)
async def photograph() -> File:
    return File(PNG, "parcel.png")


@pytest.mark.parametrize("first", ["a read", "an effect", "a file"])
async def test_a_race_whose_calls_end_together_has_the_same_winner_again(store_url, first):
    bank = Bank()
    ends = asyncio.Event()
    winners = []

    @tool(read_only=True)
    async def second() -> None:
        await ends.wait()

    @tool(read_only=first != "an effect")
    async def earlier() -> File | None:
        await asyncio.sleep(0.01)
        ends.set()
        return File(PNG, "parcel.png") if first == "a file" else None

    @workflow
    async def race(call: Call) -> None:
        tasks = [asyncio.create_task(call.tool(each)) for each in (second, earlier)]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winners.append([task.done() for task in tasks])
        await asyncio.gather(*tasks)
        await call.tool(bank.refund, cents=1)

    async with running(store_url, shop(bank.refund, earlier, second, race)) as host:
        lane = await host.lanes.run_workflow("o://shop", "race")
        await lane.approve()
        await lane.wait()
    assert winners == [[False, True]] * 2


async def test_files_that_came_later_are_not_among_those_of_an_earlier_look(store_url):
    bank = Bank()

    @workflow
    async def file_a_claim(call: Call) -> list[str]:
        given = await call.files()
        await call.tool(photograph)
        await call.tool(bank.refund, cents=1)
        return [file.name for file in given]

    async with running(store_url, shop(bank.refund, photograph, file_a_claim)) as host:
        files = [File(b"A17", "order.txt")]
        lane = await host.lanes.run_workflow("o://shop", "file_a_claim", files=files)
        await lane.approve()
        assert (await lane.wait()).result == ["order.txt"]


@pytest.mark.parametrize("reads", ["its files", "a kept sub-lane"])
async def test_an_outage_of_the_store_is_no_error_of_a_call(reads):
    store = MemoryStore()
    caught = []
    breaks = []

    async def fail_once(method, *arguments):
        if breaks and breaks.pop():
            raise StoreError("The database is restarting.")
        return await method(*arguments)

    for name in ("info", "read_shared"):
        method = getattr(store, name)
        setattr(store, name, lambda *arguments, method=method: fail_once(method, *arguments))

    @workflow
    async def careful(call: Call) -> None:
        breaks.append(call.lane.id == "fork")
        try:
            await (call.files() if reads == "its files" else call.spawn("Write a label."))
        except OlaneError as error:
            caught.append(error)

    async with running(store, shop(careful, model=ScriptedModel(["A label."]))) as host:
        lane = await host.lanes.run_workflow("o://shop", "careful", files=[File(PNG, "a.png")])
        with pytest.raises(OlaneError, match="restarting"):
            await lane.fork(id="fork")
        assert (caught, (await host.lanes.info("fork")).status) == ([], "pending")


async def test_a_step_that_times_out_after_an_effect_fails_the_workflow(store_url):
    bank = Bank()

    @tool(read_only=True, timeout=0.01)
    async def track() -> None:
        await asyncio.Event().wait()

    @workflow
    async def fulfil(call: Call) -> None:
        await call.tool(bank.pay, cents=1)
        await call.tool(track)

    async with running(store_url, shop(bank.pay, track, fulfil)) as host:
        with pytest.raises(LaneFailedError, match="track"):
            await host.lanes.run_workflow("o://shop", "fulfil")


async def test_a_call_that_a_person_has_settled_leaves_no_doubt_about_the_workflow(store_url):
    @tool(timeout=0.01)
    async def charge() -> None:
        await asyncio.Event().wait()

    @tool
    async def check_out(call: Call) -> None:
        await call.tool(charge)

    @workflow
    async def fulfil(call: Call) -> None:
        await call.tool(check_out)

    async with running(store_url, shop(charge, check_out, fulfil)) as host:
        lane = await host.lanes.run_workflow("o://shop", "fulfil")
        await lane.resolve(failed="The bank has no such charge.")
        assert ((await lane.wait()).status, lane.error) == (
            "failed",
            "The bank has no such charge.",
        )


async def test_a_read_that_loses_a_race_is_carried_on_while_its_sub_lane_runs(store_url):
    gate = Gate()

    @tool(read_only=True)
    async def research(call: Call) -> str:
        return (await call.spawn("Look into it.")).result

    @tool(read_only=True)
    async def give_up() -> None:
        await gate.entered.wait()
        raise OlaneError("That took too long.")

    @workflow
    async def race(call: Call) -> None:
        slow = asyncio.create_task(call.tool(research))
        try:
            await call.tool(give_up)
        finally:
            slow.cancel()
            asyncio.get_running_loop().call_later(0.05, gate.opened.set)

    model = ScriptedModel([[("block", {})], "Found it."])
    async with running(store_url, shop(gate.tool, research, give_up, race, model=model)) as host:
        with pytest.raises(LaneFailedError, match="too long"):
            await host.lanes.run_workflow("o://shop", "race")
        assert [info.status for info in await host.lanes.list()] == ["completed", "failed"]


async def test_a_workflow_waits_when_a_sub_lane_that_had_ended_cannot_be_read():
    bank = Bank()
    store = MemoryStore()

    @workflow
    async def fulfil(call: Call) -> None:
        await asyncio.gather(call.spawn("Write a label."), call.tool(bank.refund, cents=1))

    node = shop(bank.refund, fulfil, model=ScriptedModel(["A label."]))
    async with running(store, node) as host:
        lane = await host.lanes.run_workflow("o://shop", "fulfil")
        await lane.approve()
        info = store.info
        reads = []

        async def fail_the_second_read(ref):
            reads.append(ref)
            if ref != lane.id and reads.count(ref) == 2:
                raise StoreError("The database is restarting.")
            return await info(ref)

        store.info = fail_the_second_read
        await asyncio.wait_for(host.lanes.resume(lane.id), 10)
        assert (lane.status, lane.info.due is not None) == ("waiting", True)
