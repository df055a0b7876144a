"""Workflows, threads, handoffs, files and forks, with `o://shop` in another process."""

import asyncio
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import far_shop
import pytest
from applications_support import PDF, PNG, Bank, Parrot, running, said
from far_shop import PAID, Order

from helpers import Gate
from olane import Call, File, LaneNode, OlaneError, workflow
from olane.plugins.archive import verify
from olane.plugins.transports.zeromq.leader import Leader

TO_THE_SHOP = [[("handoff", {"to": "o://shop"})]]
REFUND_A17 = [[("refund_order", {"order_id": "A17"})]]
LARGEST = 2**25


class FarShop:
    def __init__(self, store):
        self.store = store
        self._process = None

    async def start(self, *words):
        await self.kill()
        command = sys.executable, far_shop.__file__, self.store, *words
        pipe = asyncio.subprocess.PIPE
        self._process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
        assert await self._process.stdout.readline() == b"ready\n"

    async def kill(self):
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate(b"")


@pytest.fixture
async def shop(request, store_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("olane.plugins.transports.zeromq.leader._SETTLING_SECONDS", 0)
    has_its_own = getattr(request, "param", None) == "two stores"
    shop = FarShop(f"sqlite:///{tmp_path}/far.db" if has_its_own else store_url)
    async with Leader():
        try:
            await shop.start()
            yield shop
        finally:
            await shop.kill()


on_one_store_and_on_two = pytest.mark.parametrize(
    "shop", ["one store", "two stores"], indirect=True
)


def near(store_url, model=None, **defaults):
    node = LaneNode("o://near", model=model or Parrot(), **defaults)
    return running(store_url, node, transport="ipc")


def triage(store_url, model):
    return near(store_url, model, reach=["o://shop/intent"], offer=["handoff"])


def paid():
    return sorted(map(int, PAID.read_text().split())) if PAID.exists() else []


def last_result(lane):
    return lane.state.calls["1.1"].as_json()["result"]


@on_one_store_and_on_two
async def test_a_workflow_runs_there_and_is_approved_and_forked_from_here(store_url, shop):
    async with near(store_url) as host:
        with pytest.raises(OlaneError, match="Did you mean"):
            await host.lanes.run_workflow("o://shop", "refund_ordr")
        lane = await host.lanes.run_workflow("o://shop", "refund_order", {"order_id": "A17"})
        await lane.deny()
        assert (await lane.wait()).status == "failed"
        fork = await lane.fork()
        await fork.approve(arguments={"cents": 300})
        assert ((await fork.wait()).result[0], paid()) == ("refunded 300", [300])


@on_one_store_and_on_two
async def test_a_thread_there_has_a_history_files_client_tools_and_forks(store_url, shop):
    there = {"thread": "t", "scope": "ann"}
    history = [{"role": "user", "content": "zero", "files": [File(PNG, "a.png")]}]
    async with near(store_url) as host:
        files = [File(PDF, "a.pdf")]
        first = await host.lanes.run("one", "o://shop", chat_history=history, files=files, **there)
        assert {file.data for file in await first.files()} == {PNG, PDF}

        tools = [{"name": "locate", "description": "Where the user is."}]
        second = await host.lanes.run("where", "o://shop", client_tools=tools, **there)
        await second.resolve(result="Oslo")
        await second.wait()
        await second.fork(thread="t")
        assert (await host.use("o://shop", "seen"))[-3:] == ["where", "locate", "Oslo"]

        passed = await host.lanes.run("refund", "o://shop", **there)
        turns = [await host.lanes.submit(word, "o://shop", **there) for word in ("two", "three")]
        assert (await turns[1].wait()).result == "shop: three"
        assert ((await passed.wait()).status, paid()) == ("cancelled", [])

        assert await said(host, "t", scope="ann", node="o://shop") == [
            *("zero", "one", "shop: one", "where", "", "shop: where", "refund", ""),
            *("two", "shop: two", "three", "shop: three"),
        ]
        assert (await host.lanes.latest("t", scope="ann", node="o://shop")).id == turns[1].id
        assert await said(host, "t", scope="bob", node="o://shop") == []


async def test_typed_output_streams_from_there_and_through_a_handoff(store_url, shop):
    async with triage(store_url, Parrot(go=TO_THE_SHOP)) as host:
        for node in ("o://shop", "o://near"):
            lane = await host.lanes.submit("go", node, output=Order)
            outputs = [event.data.output async for event in lane if event.type == "delta"]
            assert outputs[-1] == {"id": "A17", "cents": 5}
            assert lane.result == Order("A17", 5)


@on_one_store_and_on_two
async def test_a_handoff_takes_the_conversation_there_and_streams_its_answer(store_url, shop):
    model = Parrot("near", pay=TO_THE_SHOP)
    async with triage(store_url, model) as host:
        await host.lanes.run("hello", "o://near", thread="t", files=[File(PNG, "a.png")])
        lane = await host.lanes.submit("pay", "o://near", thread="t")
        typed = [event.data.text async for event in lane if event.type == "delta"]
        assert "".join(typed) == lane.result == "shop: pay"
        assert (await host.use("o://shop", "seen"))[:3] == ["hello", "near: hello", "pay"]

        last = await host.lanes.run("thanks", "o://near", thread="t")
        assert model.seen[-4:] == ["pay", "paid 7", "shop: pay", "thanks"]
        assert (len((await verify(host, last.id)).lanes), paid()) == (4, [7])


async def test_a_handoff_goes_through_an_approval_and_a_restart_of_both(store_url, shop):
    async with triage(store_url, Parrot(refund=TO_THE_SHOP)) as host:
        lane = await host.lanes.run("refund", "o://near", thread="t")
    await shop.start()
    async with triage(store_url, Parrot(refund=TO_THE_SHOP)) as host:
        await (await host.lanes.load(lane.id)).approve()
        assert (await host.lanes.resume(lane.id)).result == "shop: refund"
        assert ((await said(host, "t"))[-1], paid()) == ("shop: refund", [5])


@pytest.mark.parametrize("shop", ["two stores"], indirect=True)
async def test_a_handoff_to_another_store_is_approved_there_and_outlives_a_restart(store_url, shop):
    async with triage(store_url, Parrot(refund=TO_THE_SHOP)) as host, running(shop.store) as there:
        lane = await host.lanes.submit("refund", "o://near")
        async with asyncio.timeout(60):
            while not (waiting := await there.lanes.list(status="waiting")):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
    async with triage(store_url, Parrot(refund=TO_THE_SHOP)) as host, running(shop.store) as there:
        await (await there.lanes.load(waiting[0].id)).approve()
        assert ((await host.lanes.resume(lane.id)).result, paid()) == ("shop: refund", [5])


@pytest.mark.parametrize("change", ["other values", "no calls"])
async def test_changed_code_there_leaves_the_lane_here_as_it_is(store_url, shop, change):
    async with near(store_url, Parrot(go=REFUND_A17), reach=["o://shop"]) as host:
        lane = await host.lanes.run("go", "o://near")
        began = next(iter(lane.state.inner_calls["1.1"].values())).outcome
        await shop.start(change)
        await lane.approve()
        with pytest.raises(OlaneError, match=r"no longer does what it recorded.*order\(\)"):
            await host.lanes.resume(lane.id)
        assert paid() == []
        await shop.start()
        done, time = last_result(await host.lanes.resume(lane.id))
        assert (done, paid()) == ("refunded 500", [500])
        assert round(datetime.fromisoformat(time).timestamp() * 1000) == int(began)


async def test_a_workflow_whose_process_dies_in_its_replay_is_not_taken_for_changed(
    store_url, shop
):
    async with near(store_url, Parrot(go=REFUND_A17), reach=["o://shop"]) as host:
        lane = await host.lanes.run("go", "o://near")
        Path("die").touch()  # noqa: ASYNC240
        await lane.approve()
        async for event in lane.events(lane.position):
            if event.type == "status" and event.data.waits:
                break
        assert [wait.kind for wait in lane.waiting_on] == ["node"]
        Path("die").unlink()  # noqa: ASYNC240
        await shop.start()
        assert (last_result(await lane.wait())[0], paid()) == ("refunded 500", [500])


@on_one_store_and_on_two
async def test_tasks_there_all_reach_their_waits_and_can_go_on_here(store_url, shop):
    model = Parrot(go=[[("side_by_side", {"count": 4})]])
    async with near(store_url, model, reach=["o://shop"]) as host:
        lane = await host.lanes.run("go", "o://near")
        *names, last = [wait.call for wait in lane.waiting_on]
        assert len(names) == 3
        for name in reversed(names):
            await lane.approve(name)
            await lane.wait()
        await shop.kill()
        await host.start(far_shop.Shop(), public=False)
        await lane.approve(last)
        assert last_result(await lane.wait()) == [f"refunded {100 + n}" for n in range(4)]
    assert paid() == [*range(4), *range(100, 104)]


async def test_a_wait_that_lost_a_race_there_is_dropped_here(store_url, shop):
    async with near(store_url, Parrot(go=[[("in_time", {})]]), reach=["o://shop"]) as host:
        lane = await host.lanes.run("go", "o://near")
        assert sorted(wait.kind for wait in lane.waiting_on) == ["answer", "time"]
        await lane.answer("9")
        assert [wait.kind for wait in (await lane.wait()).waiting_on] == ["approval"]
        await lane.approve()
        assert last_result(await lane.wait()) == "refunded 9"


@pytest.mark.parametrize("shop", ["two stores"], indirect=True)
async def test_the_largest_file_crosses_and_two_in_one_request_are_refused(store_url, shop):
    one, other = (File(PNG.ljust(LARGEST, fill), "a.png") for fill in (b"1", b"2"))
    async with triage(store_url, Parrot(scan=TO_THE_SHOP)) as host:
        with pytest.raises(OlaneError, match=r"Limits\.call_bytes.*its files"):
            await host.lanes.run("look", "o://shop", files=[one, other])
        # The sub-lane comes back with that file and another, which no one frame holds.
        lane = await host.lanes.run("scan", "o://near", files=[one])
        (child,) = lane.state.children
        files = await (await host.lanes.load(child)).files()
        assert [len(file.data) for file in files] == [LARGEST, LARGEST]


async def test_a_workflow_goes_on_when_its_host_is_replaced_in_the_middle_of_a_call(
    store_url, shop
):
    gate = Gate()
    model = Parrot(go=[[("around", {"address": "o://near", "method": "block"})]])
    async with near(store_url, model, tools=[gate.tool], reach=["o://shop"]) as host:
        lane = await host.lanes.submit("go", "o://near")
        await gate.entered.wait()
        await shop.start()
        gate.opened.set()
        assert last_result(await lane.wait()) == ["paid 1", "through", "paid 2"]
    assert (paid(), gate.calls) == ([1, 2], 1)


async def test_a_workflow_there_goes_on_when_the_lanes_host_is_replaced(store_url, shop):
    gate = Gate(read_only=True)
    model = Parrot(go=[[("around", {"address": "o://near", "method": "block"})]])
    async with near(store_url, model, tools=[gate.tool], reach=["o://shop"]) as host:
        lane = await host.lanes.submit("go", "o://near")
        await gate.entered.wait()
    gate.opened.set()
    async with near(store_url, model, tools=[gate.tool], reach=["o://shop"]) as host:
        assert last_result(await host.lanes.resume(lane.id)) == ["paid 1", "through", "paid 2"]
    assert paid() == [1, 2]


async def test_a_new_message_ends_an_approval_that_was_handed_off_there(store_url, shop):
    async with triage(store_url, Parrot(refund=TO_THE_SHOP)) as host:
        first = await host.lanes.run("refund", "o://near", thread="t")
        ((child, _),) = await first.open_waits()
        assert (await host.lanes.run("stop", "o://near", thread="t")).result == "parrot: stop"
        assert ((await child.wait()).status, paid()) == ("cancelled", [])


@on_one_store_and_on_two
async def test_a_workflow_there_gives_a_file_to_a_sub_lane_and_returns_it(store_url, shop):
    model = Parrot(go=[[("describe", {})]])
    async with near(store_url, model, reach=["o://shop"]) as host:
        lane = await host.lanes.run("go", "o://near")
    (scan,) = given = model.requests[1][0].files
    assert model.requests[-1][-1][0].files == given
    assert (scan.name, lane.result) == ("scan.png", "parrot: go")


@pytest.mark.parametrize("shop", ["two stores"], indirect=True)
async def test_a_workflow_cannot_catch_the_loss_of_a_sub_lane_that_may_go_on(store_url, shop):
    bank = Bank()

    @workflow
    async def either(call: Call) -> str:
        try:
            order = {"workflow": "refund_order", "params": {"order_id": "A17"}}
            return str((await call.spawn("Refund.", "o://shop", **order)).result)
        except OlaneError:
            return await call.tool(bank.pay, cents=1)

    async with near(store_url, tools=[either, bank.pay], reach=["o://shop"]) as host:
        lane = await host.lanes.submit("Go.", "o://near", workflow="either")
        async with running(shop.store) as there, asyncio.timeout(60):
            while not await there.lanes.list(status="waiting"):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        await shop.kill()
        assert ((await lane.wait()).status, bank.paid) == ("waiting", [])
