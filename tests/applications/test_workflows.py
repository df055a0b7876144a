import asyncio
import gc
import random
from dataclasses import dataclass
from datetime import timedelta

import pytest
from applications_support import Bank, running

from olane import Call, LaneFailedError, LaneNode, OlaneError, tool, workflow
from olane.testing import ScriptedModel


@dataclass
class Order:
    id: str
    cents: int


@dataclass
class Verdict:
    cents: int


class Shop(LaneNode):
    def __init__(self, bank, **options):
        super().__init__("o://shop", tools=bank.tools, **options)
        self.bank = bank

    @tool(read_only=True)
    async def order(self, order_id: str) -> Order:
        if order_id == "gone":
            raise OlaneError("No such order.")
        await asyncio.sleep(random.random() / 200)
        return Order(order_id, 500)

    @workflow
    async def refund_order(self, order_id: str, call: Call) -> Order:
        order = await call.tool(self.order, order_id=order_id)
        await call.tool(self.bank.refund, cents=order.cents)
        return order

    @workflow
    async def stamped(self, call: Call) -> list[str]:
        before = await call.now()
        await call.tool(self.bank.refund, cents=1)
        return [before.isoformat(), (await call.now()).isoformat()]

    @workflow
    async def side_by_side(self, count: int, call: Call) -> list[str]:
        async def one(number):
            await call.tool(self.order, f"A{number}")
            await call.tool(self.bank.pay, cents=number)
            return await call.tool(self.bank.refund, cents=100 + number)

        return await asyncio.gather(*map(one, range(count)))

    @workflow
    async def judged(self, call: Call) -> int:
        verdict = await call.spawn("How much?", output=Verdict)
        await call.tool(self.bank.refund, cents=verdict.result.cents)
        return verdict.result.cents

    @workflow
    async def forgiving(self, call: Call) -> str:
        try:
            return await call.tool(self.bank.refund, cents=1)
        except OlaneError as error:
            return f"caught: {error}"

    @workflow
    async def in_time(self, call: Call) -> str:
        deadline = await call.now() + timedelta(seconds=0.2)
        answer = asyncio.create_task(call.ask("Go on?"))
        timer = asyncio.create_task(call.wait_until(deadline))
        done, pending = await asyncio.wait([answer, timer], return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        return answer.result() if answer in done else (timer.result() or "too late")


async def test_a_workflow_needs_no_model_and_goes_on_in_another_host(store_url):
    bank = Bank()
    async with running(store_url, Shop(bank)) as host:
        lane = await host.lanes.run_workflow("o://shop", "refund_order", {"order_id": "A17"})
        assert [wait.arguments for wait in lane.waiting_on] == ['{"cents":500}']
    async with running(store_url, Shop(bank)) as host:
        await (await host.lanes.load(lane.id)).approve(arguments={"cents": 300})
        assert (await host.lanes.resume(lane.id)).result == Order("A17", 500)
    assert bank.paid == [300]


async def test_a_repeated_start_finds_the_lane_and_other_params_are_refused(store_url):
    async with running(store_url, Shop(Bank())) as host:
        start = host.lanes.run_workflow
        first = await start("o://shop", "refund_order", {"order_id": "A17"}, id="r")
        assert await start("o://shop", "refund_order", {"order_id": "A17"}, id="r") == first
        with pytest.raises(OlaneError, match="is taken"):
            await start("o://shop", "refund_order", {"order_id": "A18"}, id="r")


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("refund_ordr", {}, "Did you mean"),
        ("order", {"order_id": "A"}, "Mark it with @workflow"),
        ("refund_order", {"order_id": 17}, "order_id"),
        ("refund_order", {}, "order_id"),
    ],
)
async def test_a_bad_start_stores_nothing(store_url, name, params, message):
    async with running(store_url, Shop(Bank())) as host:
        with pytest.raises(OlaneError, match=message):
            await host.lanes.run_workflow("o://shop", name, params)
        assert await host.lanes.list() == []


async def test_a_step_that_fails_or_is_denied_fails_the_lane_unless_it_is_caught(store_url):
    async with running(store_url, Shop(Bank())) as host:
        with pytest.raises(LaneFailedError, match="No such order"):
            await host.lanes.run_workflow("o://shop", "refund_order", {"order_id": "gone"})
        lane = await host.lanes.run_workflow("o://shop", "refund_order", {"order_id": "A17"})
        await lane.deny(reason="Too much.")
        assert ((await lane.wait()).status, "Too much." in lane.error) == ("failed", True)
        lane = await host.lanes.run_workflow("o://shop", "forgiving")
        await lane.deny(reason="Too much.")
        assert (await lane.wait()).result.startswith("caught")


async def test_the_time_is_recorded(store_url):
    async with running(store_url, Shop(Bank())) as host:
        lane = await host.lanes.run_workflow("o://shop", "stamped")
        await asyncio.sleep(0.05)
        await lane.approve()
        before, after = (await lane.wait()).result
        assert before < after


async def test_tasks_side_by_side_all_reach_their_waits_and_repeat_nothing(store_url):
    bank = Bank()
    async with running(store_url, Shop(bank)) as host:
        lane = await host.lanes.run_workflow("o://shop", "side_by_side", {"count": 5})
        names = [wait.call for wait in lane.waiting_on]
        assert len(names) == 5
    for name in reversed(names):
        async with running(store_url, Shop(bank)) as host:
            await (await host.lanes.load(lane.id)).approve(name)
            lane = await host.lanes.resume(lane.id)
    assert lane.result == [f"refunded {100 + number}" for number in range(5)]
    assert sorted(bank.paid) == [*range(5), *range(100, 105)]


@pytest.mark.parametrize("answers", [True, False])
async def test_a_question_can_race_a_timer(store_url, answers):
    async with running(store_url, Shop(Bank()), adopt=True) as host:
        lane = await host.lanes.run_workflow("o://shop", "in_time")
        if answers:
            await lane.answer("yes")
        async for _ in lane.events(through_waits=True):
            pass
        assert lane.result == ("yes" if answers else "too late")


async def test_a_sub_lane_is_typed_and_asked_once(store_url):
    bank = Bank()
    model = ScriptedModel([[("final_answer", {"cents": 70})]])
    async with running(store_url, Shop(bank, model=model)) as host:
        lane = await host.lanes.run_workflow("o://shop", "judged")
        await lane.approve()
        assert ((await lane.wait()).result, bank.paid) == (70, [70])
        assert len(await host.lanes.list()) == 2


async def test_a_model_can_call_a_workflow_as_a_tool(store_url):
    bank = Bank()
    model = ScriptedModel([[("refund_order", {"order_id": "A17"})], "Done."])
    async with running(store_url, Shop(bank, model=model)) as host:
        lane = await host.lanes.run("Refund.", "o://shop")
        await lane.approve()
        assert ((await lane.wait()).result, bank.paid) == ("Done.", [500])


async def test_called_from_outside_a_lane_it_still_meets_its_approvals(store_url):
    bank = Bank()
    async with running(store_url, Shop(bank)) as host:
        with pytest.raises(OlaneError, match="has started as lane"):
            await host.use("o://shop", "refund_order", {"order_id": "A17"})
        assert [info.status for info in await host.lanes.list()] == ["waiting"]
    assert bank.paid == []


@pytest.mark.parametrize("change", ["other values", "no calls"])
async def test_changed_code_leaves_the_lane_as_it_is_and_names_the_difference(store_url, change):
    class Changed(Shop):
        @workflow
        async def refund_order(self, order_id: str, call: Call) -> Order:
            if change == "other values":
                await call.tool(self.order, order_id="B1")
                await call.tool(self.bank.pay, cents=1)
            return Order(order_id, 0)

    bank = Bank()
    async with running(store_url, Shop(bank)) as host:
        lane = await host.lanes.run_workflow("o://shop", "refund_order", {"order_id": "A17"})
    async with running(store_url, Changed(bank)) as host:
        await (await host.lanes.load(lane.id)).approve()
        with pytest.raises(OlaneError, match=r"no longer does what it recorded.*order\(\)"):
            await host.lanes.resume(lane.id)
    assert bank.paid == []
    async with running(store_url, Shop(bank)) as host:
        assert (await host.lanes.resume(lane.id)).result == Order("A17", 500)
    assert bank.paid == [500]


async def test_a_side_effect_cannot_be_called_past_the_journal(store_url):
    bank = Bank()

    @tool
    async def pay_twice() -> None:
        await bank.pay(1)
        await bank.pay(2)

    @workflow
    async def careless(call: Call) -> None:
        await call.tool(pay_twice)
        await bank.refund(cents=5)

    async with running(store_url, LaneNode("o://shop", tools=[careless, pay_twice])) as host:
        with pytest.raises(LaneFailedError, match=r"Write await call.tool\(refund"):
            await host.lanes.run_workflow("o://shop", "careless")
    assert bank.paid == [1, 2]


async def test_a_wait_logs_nothing_for_tasks_whose_results_are_not_read(store_url, caplog):
    @workflow
    async def poll(call: Call) -> str:
        questions = [asyncio.create_task(call.ask(name)) for name in "abc"]
        await asyncio.wait(questions)
        return questions[0].result()

    async with running(store_url, LaneNode("o://shop", tools=[poll])) as host:
        assert len((await host.lanes.run_workflow("o://shop", "poll")).waiting_on) == 3
    gc.collect()
    assert caplog.messages == []
