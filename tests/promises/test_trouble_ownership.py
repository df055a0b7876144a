"""A store can fail at any call, also after it has done what was asked. No lane is left behind."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import pytest
from calls_support import calling, paying, refunding
from calls_time import clock as clock

from helpers import Gate, answers, by_intent, until
from olane import Call, Host, LaneNode, OlaneError, StoreError, tool
from olane.plugins.capabilities.configure import Configurable, Setting
from olane.plugins.stores.memory import MemoryStore
from olane.records import Signal
from olane.testing import ScriptedModel


def connect(data):
    store = data.connect()
    store.failures = 0
    return store


def fail_once(store, method, *, after_it_worked=False, then=None):
    real = getattr(store, method)

    async def failing(*arguments):
        delattr(store, method)
        if after_it_worked and (pending := real(*arguments)):
            await pending
        if then:
            fail_once(store, then)
        store.failures += 1
        raise StoreError("The connection was lost.")

    setattr(store, method, failing)


async def until_stored(store, lane_id, clock, condition):
    """Let the pauses between a host's tries run out meanwhile."""
    async with asyncio.timeout(30):
        while not ((info := await store.info(lane_id)) and condition(info)):
            clock.skip(1)
            await asyncio.sleep(0.005)


async def until_completed(store, lane_id, clock):
    await until_stored(store, lane_id, clock, lambda info: info.status == "completed")


def shop(paid):
    model = ScriptedModel([calling("pay", cents=5), "Paid."])
    return LaneNode("o://shop", tools=[paying(paid)], model=model)


@pytest.mark.parametrize("release_fails_too", [False, True])
async def test_a_lane_goes_on_after_a_claim_whose_answer_was_lost(clock, release_fails_too):
    store = connect(MemoryStore())
    paid = []
    fail_once(store, "claim", after_it_worked=True)
    if release_fails_too:
        fail_once(store, "release")
    async with Host(store=store) as host:
        await host.lanes.enqueue("Pay.", await host.start(shop(paid)), id="bill")
        await until_completed(store, "bill", clock)
    assert (paid, store.failures) == ([5], 1 + release_fails_too)


async def test_a_lane_goes_on_after_a_start_whose_answer_was_lost(clock):
    store = connect(MemoryStore())
    paid = []
    async with Host(store=store) as host:
        node = await host.start(shop(paid))
        fail_once(store, "append", after_it_worked=True)
        with pytest.raises(StoreError):
            await node.submit("Pay.", id="bill")
        await until_completed(store, "bill", clock)
    assert paid == [5]


async def test_a_host_reads_a_lane_afresh_if_it_never_learnt_that_it_was_stored(clock):
    store = connect(MemoryStore())
    paid = []
    async with Host(store=store) as host:
        node = await host.start(shop(paid))
        fail_once(store, "append", after_it_worked=True)
        with pytest.raises(StoreError):
            await node.run("Pay.")
        (info,) = await host.lanes.list()
        await until_completed(store, info.id, clock)
        assert (await host.lanes.load(info.id)).result == "Paid."
    assert paid == [5]


@dataclass
class Receipt:
    text: str

    def __post_init__(self):
        assert self.text


async def test_a_blocked_lane_is_tried_again_if_the_store_failed_at_the_first_try(clock):
    data = MemoryStore()
    model = ScriptedModel([calling("final_answer", text="Paid.")])
    async with Host(store=data.connect(), adopt=False) as new:
        await new.lanes.enqueue(
            "Pay.", await new.start(LaneNode("o://shop", model=model, output=Receipt)), id="bill"
        )
    async with Host(store=data.connect()) as old:
        await old.start(LaneNode("o://shop", model=model))
        await until_stored(data, "bill", clock, lambda info: info.blocked)
    store = connect(data)
    fail_once(store, "append", then="claim")  # with which it would note that it was stopped
    async with Host(store=store) as new:
        await new.start(LaneNode("o://shop", model=model, output=Receipt))
        await until_completed(store, "bill", clock)
    assert store.failures == 2


async def test_a_host_that_is_given_what_a_lane_lacked_takes_it_up_again_later(clock):
    data = MemoryStore()
    refunded = []
    model = ScriptedModel([calling("refund", cents=5), calling("final_answer", text="Done.")])

    def node():
        return LaneNode("o://shop", tools=[refunding(refunded)], model=model)

    async with Host(store=data.connect(), adopt=False) as first:
        await (await first.start(node())).run("Refund.", id="bill", output=Receipt)
    async with Host(store=data.connect()) as host, Host(store=data.connect(), adopt=False) as other:
        await host.start(node())
        await other.start(node())
        await data.signal("bill", Signal("wake:1", "null"))
        await until_stored(data, "bill", clock, lambda info: info.blocked)
        lane = await host.lanes.resume("bill", output=Receipt)
        await lane.approve()
        with pytest.raises(OlaneError, match="output class is missing"):
            await other.lanes.resume("bill")  # it gets there first, and marks the lane as blocked
        await until_completed(data, "bill", clock)
    assert refunded == [5]


async def test_a_wait_is_not_shown_until_it_is_stored():
    """After a crash the model would be asked again, and another call would have that name."""
    store = MemoryStore()
    may_store = asyncio.Event()
    append = store.append

    async def later(batch):
        await may_store.wait()
        append(batch)

    store.append = lambda batch: later(batch) if batch.release else append(batch)
    model = ScriptedModel([calling("refund", cents=5), "Done."])
    async with Host(store=store, model=model) as host:
        node = await host.start(LaneNode("o://shop", tools=[refunding([])]))
        lane = await node.submit("Refund.")
        await until(lambda: lane.status == "waiting")
        showing = asyncio.create_task(lane.open_waits())
        loading = asyncio.create_task(host.lanes.load(lane.id))
        await asyncio.sleep(0)
        shown_early = lane.waiting_on, showing.done(), loading.done()
        may_store.set()
        assert shown_early == ([], False, False)
        assert [wait.method for wait in (await loading).waiting_on] == ["refund"]
        assert [wait.method for _, wait in await showing] == ["refund"]


@pytest.mark.parametrize("flags", [{"read_only": True}, {}], ids=["a read", "a side effect"])
async def test_the_model_is_not_told_that_a_setting_could_not_be_read(clock, flags):
    class Reports(Configurable):
        settings = {"region": Setting("The region.")}

        @tool(**flags)
        async def report(self, call: Call) -> str:
            return self.setting("region", call)

    def before_the_report(conversation, emit):
        if len(conversation.messages) == 1:
            fail_once(store, "get")
        return reply(conversation, emit)

    store = connect(MemoryStore())
    model = ScriptedModel([calling("report"), "Done."])
    reply, model.reply = model.reply, before_the_report
    async with Host(store=store, model=model, disable=["schedules"]) as host:
        await host.start(Reports("o://reports", settings={"region": "north"}))
        await (await host.start(LaneNode("o://shop"))).submit("Report.", id="job")
        await until_completed(store, "job", clock)
        assert (answers(await host.lanes.load("job")), store.failures) == (["north"], 1)


async def test_a_parent_hears_of_a_blocked_sub_lane_that_went_on_while_it_was_running(clock):
    gate = Gate(read_only=True)
    code = {"question": "Which?"}

    @tool(read_only=True)
    async def ask(call: Call) -> str:
        return await call.ask(code["question"])

    steps = [{"id": name, "intent": name} for name in ("asking", "slow")]
    model = by_intent(
        parent=[calling("multiple_step", steps=steps)],
        asking=[calling("ask")],
        slow=[calling("block")],
    )
    store = MemoryStore()
    async with Host(store=store, model=model) as host:
        node = LaneNode("o://shop", tools=[ask, gate.tool], offer=["multiple_step"])
        await (await host.start(node)).submit("parent", id="job")
        await gate.entered.wait()
        (info,) = [each for each in await host.lanes.list() if each.intent == "asking"]
        child = await (await host.lanes.load(info.id)).wait()
        await host.stop(node)
        code["question"] = "Which one?"
        await child.answer("This.")
        await host.start(node)
        await until_stored(store, child.id, clock, lambda info: info.blocked and gate.calls == 2)
        await until(lambda: len(host.lanes.active_lanes) == 2)
        code["question"] = "Which?"
        assert (await host.lanes.resume(child.id)).status == "completed"
        gate.opened.set()
        await until_completed(store, "job", clock)


async def test_a_write_that_is_under_way_when_another_call_fails_does_not_break_the_chain(clock):
    store = connect(MemoryStore())
    may_store = asyncio.Event()
    append = store.append

    async def later(batch):
        await may_store.wait()
        append(batch)

    async with Host(store=store) as host:
        lane = await (await host.start(shop([]))).submit("Pay.", id="bill")
        store.append = lambda batch: later(batch)
        await until(lambda: lane.status == "running")
        fail_once(store, "lanes")  # with which a cancelled lane looks for its sub-lanes
        cancelling = lane.cancel()
        await until(lambda: store.failures)
        del store.append
        may_store.set()
        with suppress(StoreError):
            await cancelling
        await until_stored(store, "bill", clock, lambda info: info.status.ended)
        assert (await host.lanes.replay("bill")).status == "cancelled"


@pytest.mark.parametrize("claim_fails", [False, True])
async def test_a_host_closes_while_it_writes_what_it_could_not_store_before(clock, claim_fails):
    data = MemoryStore()
    store = connect(data)
    gate = Gate()
    is_writing = asyncio.Event()

    async def slow_and_failing(batch):
        del store.append
        if claim_fails:
            fail_once(store, "claim")
        is_writing.set()
        await asyncio.sleep(0.05)
        raise StoreError("The disk is full.")

    async with Host(store=store, model=ScriptedModel([calling("block"), "Done."])) as host:
        await (await host.start(LaneNode("o://shop", tools=[gate.tool]))).submit("Go.", id="job")
        await gate.entered.wait()
        fail_once(store, "append", then="claim")
        gate.opened.set()
        await until(lambda: not host.lanes.active_lanes)
        store.append = slow_and_failing
        await until_stored(data, "job", clock, lambda _: is_writing.is_set())
    async with Host(store=data.connect(), adopt=False) as other:
        assert answers(await other.lanes.replay("job")) == ([] if claim_fails else ["through"])


async def test_a_host_closes_while_it_notes_what_a_lane_lacks(monkeypatch):
    monkeypatch.setattr("olane._host.host._GRACE_SECONDS", 0)
    store = MemoryStore()
    model = ScriptedModel([])
    is_writing = asyncio.Event()

    async def slow(batch):
        is_writing.set()
        await asyncio.sleep(0.05)

    async with Host(store=store, adopt=False) as host:
        node = await host.start(LaneNode("o://shop", model=model, output=Receipt))
        await host.lanes.enqueue("Pay.", node, id="bill")
    async with Host(store=store, adopt=False) as host:
        await host.start(LaneNode("o://shop", model=model))
        store.append = slow
        resuming = asyncio.create_task(host.lanes.resume("bill"))
        await is_writing.wait()
    with pytest.raises(asyncio.CancelledError):
        await resuming


async def test_a_result_is_kept_while_another_host_has_the_lane(clock):
    """A database's restart frees every lane, though its host lives."""
    data = MemoryStore()
    store = connect(data)
    other = data.connect()
    gate = Gate()
    async with Host(store=store, model=ScriptedModel([calling("block"), "Done."])) as host:
        await (await host.start(LaneNode("o://shop", tools=[gate.tool]))).submit("Go.", id="job")
        await gate.entered.wait()
        await store.release("job")
        assert await other.claim("job")
        gate.opened.set()
        await until(lambda: not host.lanes.active_lanes)
        await other.release("job")
        await until_stored(data, "job", clock, lambda info: info.status in ("completed", "waiting"))
        assert (answers(await host.lanes.load("job")), gate.calls) == (["through"], 1)


async def test_a_kept_result_is_not_written_while_its_lane_runs_here_again(clock):
    data = MemoryStore()
    store = connect(data)
    other = data.connect()
    gate = Gate(idempotent=True)
    claim = store.claim

    async def refused_and_then_free(lane_id):
        del store.claim
        is_claimed = await claim(lane_id)
        clock.skip(1)
        await asyncio.sleep(0.3)  # the host's next try to write the result now waits its turn
        await other.release(lane_id)
        return is_claimed

    async with Host(store=store, model=ScriptedModel([calling("block"), "Done."])) as host:
        await (await host.start(LaneNode("o://shop", tools=[gate.tool]))).submit("Go.", id="job")
        await gate.entered.wait()
        await store.release("job")
        assert await other.claim("job")
        gate.opened.set()
        await until(lambda: not host.lanes.active_lanes)
        gate.opened.clear()
        store.claim = refused_and_then_free
        resuming = asyncio.create_task(host.lanes.resume("job"))
        await until(lambda: gate.calls == 2 or resuming.done())
        is_taken_away = await other.claim("job")
        gate.opened.set()
        assert not is_taken_away
        assert (await resuming).result == "Done."


async def test_a_result_that_the_store_took_and_then_lost_is_stored_again(clock):
    """As a database server does that crashes before it has synced."""
    store = connect(MemoryStore())
    paid = []
    append = store.append

    def forgetting(batch):
        if not paid:
            return append(batch)
        if batch.sync:
            del store.append
            raise StoreError("The connection was lost.")
        return None

    store.append = forgetting
    async with Host(store=store) as host:
        await (await host.start(shop(paid))).submit("Pay.", id="bill")
        await until(lambda: paid and "append" not in vars(store))
        await until_completed(store, "bill", clock)
        assert (answers(await host.lanes.replay("bill")), paid) == (["paid"], [5])


async def test_a_lane_whose_code_has_changed_still_says_so_after_a_failed_resume():
    store = connect(MemoryStore())
    questions = iter(["Which?", "Which one?"])

    @tool(read_only=True)
    async def ask(call: Call) -> str:
        return await call.ask(next(questions))

    async with Host(store=store, model=ScriptedModel([calling("ask")]), adopt=False) as host:
        lane = await (await host.start(LaneNode("o://shop", tools=[ask]))).run("Go.", id="job")
        await lane.answer("This.")
        await lane.wait()
        fail_once(store, "append")
        with pytest.raises(StoreError):
            await host.lanes.resume("job")
        assert "no longer does what it recorded" in (await store.info("job")).blocked


async def test_a_host_that_has_lost_a_lane_unawares_takes_an_answer_to_its_new_wait():
    data = MemoryStore()
    store = data.connect()
    gate = Gate()
    model = ScriptedModel([calling("block"), "Done."])
    async with Host(store=store, model=model) as host:
        shop = await host.start(LaneNode("o://shop", tools=[gate.tool]))
        lane = await shop.submit("Go.", id="job")
        await gate.entered.wait()
        await store.release("job")  # as a database's restart does
        async with Host(store=data.connect(), model=model, adopt=False) as other:
            await other.start(LaneNode("o://shop", tools=[gate.tool]))
            (wait,) = (await other.lanes.resume("job")).waiting_on
            assert (await lane.resolve(wait.call, result="By hand.")).id == wait.id
            assert answers(await other.lanes.resume("job")) == ["By hand."]
        gate.opened.set()


async def test_the_run_of_a_lost_and_deleted_lane_ends_before_its_id_is_used_again():
    store = MemoryStore()
    gate = Gate(read_only=True)
    async with Host(store=store, model=ScriptedModel([calling("block"), "Done."])) as host:
        shop = await host.start(LaneNode("o://shop", tools=[gate.tool]))
        old = await shop.submit("Go.", id="job")
        await gate.entered.wait()
        await store.release("job")  # as a database's restart does
        await store.delete(["job"])
        new = await shop.submit("Go.", id="job")
        await until(lambda: gate.calls == 2)
        gate.opened.set()
        assert (await new.wait()).result == "Done."
        assert (await host.lanes.replay("job")).cid == new.cid
        assert not old.status.ended


async def test_a_cancel_does_not_raise_an_old_error_of_a_lane_that_has_ended_elsewhere():
    def unreachable(scope):
        raise ConnectionError

    data = MemoryStore()
    async with Host(store=data.connect(), deps=unreachable, adopt=False) as host:
        lane = await (await host.start(shop([]))).submit("Pay.", id="bill")
        with pytest.raises(OlaneError, match="ConnectionError"):
            await lane.wait()
        async with Host(store=data.connect(), deps=str, adopt=False) as other:
            await other.start(shop([]))
            await other.lanes.resume("bill")
        await lane.cancel()
        assert lane.status == "completed"
