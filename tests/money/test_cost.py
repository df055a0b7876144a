"""What a lane cost, and what it may."""

import asyncio
import decimal
import subprocess
import sys
from decimal import Decimal
from types import SimpleNamespace

import pytest
from money_support import A_DOLLAR, TURN, Vendor, overloaded, running
from msgspec.structs import replace

from helpers import add, adding, until
from olane import (
    BudgetError,
    Call,
    Delta,
    LaneFailedError,
    LaneNode,
    Middleware,
    Model,
    OlaneError,
    Price,
    hookimpl,
    tool,
)
from olane.plugins.transports.zeromq.leader import Leader
from olane.records import Prompt, Reply, Spent, ToolCall, Usage
from olane.testing import ScriptedModel

TEN_DOLLARS = Price(input=10_000, output=0)


@tool(requires_approval=True)
async def pay() -> str:
    return "paid"


@tool(idempotent=True)
async def delegate(intent: str, call: Call, node: str | None = None) -> str:
    return (await call.spawn(intent, node)).status


@pytest.fixture
async def shop():
    node = LaneNode("o://shop", tools=[add, pay, delegate])
    async with running(node):
        yield node


async def recorded(lane, kind):
    return [event.data async for event in lane.events() if type(event.data) is kind]


async def test_each_reply_records_its_model_and_price_and_the_lane_adds_them_up(shop):
    lane = await shop.run("add", model=Vendor("a", Price(input=0.1, output=5), add=adding(2)))
    assert {(each.model, each.cost) for each in await recorded(lane, Reply)} == {("a", "0.0001")}
    assert (lane.cost, lane.as_json()["cost"]) == (Decimal("0.0003"), "0.0003")


def test_a_price_counts_each_token_once_at_its_own_rate():
    usage = Usage(1000, 10, 600, 300, cache_write_1h_tokens=100, web_searches=2)
    price = Price(input=2, output=10, cache_read=0.1, cache_write=2.5, cache_write_1h=4)
    assert price.of(usage) is None
    price = Price(
        input=2, output=10, cache_read=0.1, cache_write=2.5, cache_write_1h=4, web_search=10
    )
    assert price.of(usage) * 10**6 == 100 * 2 + 10 * 10 + 60 + 200 * 2.5 + 100 * 4 + 20_000
    assert Price(input=2, output=10).of(Usage(1000, 0, 600, 300)) == Decimal("0.002")


@pytest.mark.parametrize("rate", [-1, "two", float("nan"), None, True])
def test_a_rate_that_is_no_amount_is_refused(rate):
    with pytest.raises(OlaneError, match="A price's input"):
        Price(input=rate, output=1)


async def test_the_applications_decimal_context_changes_no_cost(shop):
    with decimal.localcontext(prec=2, traps=[decimal.Inexact]):
        lane = await shop.run(
            "add", model=Vendor("a", Price(input=1.2345, output=0), add=adding(2))
        )
        assert str(lane.cost) == "0.0037035"


async def test_a_scripted_model_is_free_and_a_model_with_no_price_is_unknown(shop):
    assert (await shop.run("Hi.", model=ScriptedModel([Reply("Hi.", usage=TURN)]))).cost == 0
    lane = await shop.run("Hi.", model=Vendor("a", None))
    assert (lane.cost, lane.as_json()["cost"], lane.usage) == (None, None, TURN)


async def test_a_server_that_reports_no_tokens_is_not_free(shop):
    silent = Vendor("a", add=adding(1))
    silent.trouble = lambda _: Reply("Hi.") if len(silent.seen) == 1 else None
    assert (await shop.run("Hi.", model=silent)).cost is None
    silent.seen.clear()
    with pytest.raises(BudgetError, match="does not know what a request to 'a' cost"):
        await shop.run("Hi.", model=silent, cost_budget=5, output=int)
    assert len(silent.seen) == 1


async def test_a_price_that_raises_loses_no_reply(shop, caplog):
    class Broken(Price):
        def of(self, usage):
            raise ZeroDivisionError

    lane = await shop.run("Hi.", model=Vendor("a", Broken(input=0, output=0)))
    assert (lane.result, lane.cost) == ("From a.", None)
    assert "The price of a failed" in caplog.text


async def test_a_try_that_broke_off_is_paid_at_its_own_models_price(shop):
    def break_off(emit):
        emit(Delta(usage=Usage(500, 1)))
        return overloaded()

    dear = Vendor("dear", TEN_DOLLARS)
    dear.trouble = break_off
    lane = await shop.run("Hi.", model=[dear, Vendor("cheap")])
    assert await recorded(lane, Spent) == [Spent(Usage(500, 1), "dear", "5")]
    assert (lane.cost, lane.usage) == (6, Usage(1500, 1))


async def test_a_request_that_a_cancel_cuts_off_is_paid_for(shop):
    async def hang(emit):
        emit(Delta(usage=TURN))
        await asyncio.Event().wait()

    model = Vendor("a")
    model.trouble = hang
    lane = await shop.submit("Hi.", model=model)
    await until(lambda: model.seen)
    await lane.cancel()
    assert lane.cost == 1


@pytest.mark.parametrize("kept", ["first", "second", "neither"])
async def test_replies_that_middleware_threw_away_are_paid_for(shop, kept):
    dear = Vendor("dear", TEN_DOLLARS)

    class AskTwice(Middleware):
        async def model(self, request, proceed):
            first = await proceed(request)
            second = await proceed(request.replace(model=dear))
            return {"first": replace(first, text="Cut."), "second": second}.get(kept, Reply("No."))

    lane = await shop.run("Hi.", model=Vendor("cheap"), middleware=[AskTwice()])
    (reply,), (spent,) = await recorded(lane, Reply), await recorded(lane, Spent)
    assert {reply.model: reply.cost, spent.model: spent.cost} == {"cheap": "1", "dear": "10"}
    assert (reply.model, lane.cost) == ("cheap" if kept == "first" else "dear", 11)


async def test_a_reply_that_a_guardrail_refuses_is_paid_for(shop):
    class Refuse(Middleware):
        async def model(self, request, proceed):
            await proceed(request)
            raise OlaneError("Rude.")

    with pytest.raises(LaneFailedError) as caught:
        await shop.run("Hi.", model=Vendor("a"), middleware=[Refuse()])
    assert caught.value.lane.cost == 1


async def test_a_reply_from_a_cache_is_paid_for_once(shop):
    class Cache(Middleware):
        reply = None

        async def model(self, request, proceed):
            self.reply = self.reply or await proceed(request)
            return self.reply

    options = {"model": Vendor("a"), "middleware": [Cache()]}
    assert [(await shop.run("Hi.", **options)).cost for _ in range(2)] == [1, 0]


async def test_each_part_of_a_summary_is_paid_at_the_price_of_the_model_that_wrote_it():
    @tool(read_only=True)
    async def page() -> str:
        return "words " * 60

    class Writer(Vendor):
        asides = 0

        async def reply(self, conversation, emit):
            if conversation.aside:
                self.asides += 1
                if self.name == "dear" and self.asides == 2:
                    raise overloaded(retry_after=3600)
            self.seen.append(conversation)
            if conversation.aside or conversation.summarized_turns:
                return Reply("Done.", usage=TURN)
            call = ToolCall(f"c{len(self.seen)}", "page", "{}")
            return Reply("thoughts " * 200, (call,), usage=TURN)

    dear, cheap = Writer("dear", TEN_DOLLARS, window=4000), Writer("cheap", window=4000)
    node = LaneNode("o://shop", tools=[page], model=[dear, cheap])
    async with running(node):
        lane = await node.run("Read.")
        summary = (await recorded(lane, Prompt))[-1]
        assert await recorded(lane, Spent) == [Spent(TURN, "dear", "10")]
    assert (summary.model, summary.cost) == ("cheap", str(cheap.asides))
    assert lane.cost == 10 * len(dear.seen) + len(cheap.seen)
    assert lane.usage.input_tokens == 1000 * (len(dear.seen) + len(cheap.seen))


async def test_a_wrapper_is_priced_as_the_model_that_answered(shop, olane_home):
    class Wrapper(Model):
        name = "wrapper"

        async def reply(self, conversation, emit):
            return Reply("Hi.", usage=TURN, model="inner")

    find = lambda name, _identity: TEN_DOLLARS if name == "inner" else None  # noqa: E731
    node = LaneNode("o://shop", model=Wrapper())
    async with running(node, plugins=[SimpleNamespace(olane_prices=hookimpl(lambda: find))]):
        assert (await node.run("Hi.")).cost == 10


@pytest.mark.parametrize(("price", "cost"), [(TEN_DOLLARS, 12), (None, None)])
async def test_a_lane_has_the_cost_of_its_sub_lanes(price, cost):
    boss = Vendor("a", boss=[[("delegate", {"intent": "Hi.", "node": "o://worker"})]])
    node = LaneNode("o://shop", tools=[delegate], model=boss, reach=["o://worker"])
    async with running(node, LaneNode("o://worker", model=Vendor("b", price))):
        lane = await node.run("boss")
        assert (lane.cost, (await lane.follow_up("More.")).cost) == (cost, 1)
        assert (await lane.fork()).cost == 1


async def test_a_sub_lane_that_its_parent_never_saw_end_is_not_left_out_in_silence(shop):
    model = Vendor(
        "a",
        top=[[("delegate", {"intent": "middle"})]],
        middle=[[("delegate", {"intent": "bottom"})]],
        bottom=[[("pay", {})]],
    )
    top = await shop.run("top", model=model, cost_budget=10)
    lanes = shop.olane_host.lanes
    (info,) = [info for info in await lanes.list() if info.parent == top.id]
    middle = await lanes.load(info.id)
    await middle.cancel()
    top = await lanes.resume(top.id)
    assert (middle.cost, top.cost, top.usage.input_tokens) == (None, 4, 4000)
    assert (await lanes.costs()).total.cost == len(model.seen) == 4


@pytest.mark.parametrize("budget", [2.5, "2.50", Decimal("2.5"), 3])
async def test_a_cost_budget_stops_the_lane_before_its_next_step(shop, budget):
    model = Vendor("a", add=adding(9))
    with pytest.raises(
        BudgetError, match=r"spent \$3, and its cost_budget is \$(2\.5|3)\."
    ) as caught:
        await shop.run("add", model=model, cost_budget=budget)
    assert (caught.value.lane.cost, len(model.seen)) == (3, 3)
    with pytest.raises(BudgetError):
        await caught.value.lane.follow_up("Go on.")
    assert len(model.seen) == 6


@pytest.mark.parametrize("budget", [0, -1, True, "ten", float("inf"), "1e-30", [1]])
async def test_a_cost_budget_that_is_no_amount_is_refused(shop, budget):
    with pytest.raises(OlaneError, match="cost_budget must be US dollars above 0"):
        await shop.run("Hi.", model=Vendor("a"), cost_budget=budget)


async def test_an_unknown_price_under_a_budget_is_an_error_before_anything_is_spent(shop):
    known, unknown = Vendor("a", pay=[[("pay", {})]]), Vendor("b", None)

    class Swap(Middleware):
        async def model(self, request, proceed):
            return await proceed(request.replace(model=unknown))

    refused = "needs the price of the model 'b', which is unknown"
    with pytest.raises(OlaneError, match=refused):
        await shop.run("Hi.", model=[known, unknown], cost_budget=1)
    assert await shop.olane_host.lanes.list() == []
    with pytest.raises(LaneFailedError, match=refused):
        await shop.run("Hi.", model=known, middleware=[Swap()], cost_budget=1)
    lane = await shop.run("pay", model=known, cost_budget=5)
    with pytest.raises(OlaneError, match=refused):
        await shop.olane_host.lanes.resume(lane.id, model=unknown)
    assert (lane.blocked, lane.state.model, unknown.seen) == (None, "a", [])


async def test_a_budget_holds_after_a_restart_and_a_host_with_no_price_leaves_the_lane(tmp_path):
    def application(price):
        model = Vendor("a", price, pay=[[("pay", {})], *adding(9)])
        node = LaneNode("o://shop", tools=[add, pay], model=model)
        return running(node, store=f"sqlite:///{tmp_path}/lanes.db", adopt=False)

    async with application(A_DOLLAR) as host:
        lane = await host.lanes.run("pay", "o://shop", cost_budget=3)
        await lane.approve()
    async with application(None) as host:
        with pytest.raises(OlaneError, match=r"is unchanged\. A cost_budget needs the price"):
            await host.lanes.resume(lane.id)
    async with application(A_DOLLAR) as host:
        with pytest.raises(BudgetError) as caught:
            await host.lanes.resume(lane.id)
    assert caught.value.lane.cost == 3


@pytest.mark.parametrize("is_remote", [False, True])
async def test_sub_lanes_side_by_side_share_one_budget(is_remote, monkeypatch):
    monkeypatch.setattr("olane.plugins.transports.zeromq.leader._SETTLING_SECONDS", 0)

    async def fan_out(call: Call) -> None:
        await asyncio.gather(*(call.spawn("add", "o://worker") for _ in range(3)))

    hand = Vendor("b", add=adding(50))
    hand.trouble = lambda _: asyncio.sleep(0)
    worker = LaneNode("o://worker", tools=[add], model=hand)
    boss = LaneNode("o://boss", tools=[fan_out], model=Vendor("a", boss=[[("fan_out", {})]]))
    nodes = ([boss], [worker]) if is_remote else ([boss, worker], [])
    here, there = (running(*each, transport="ipc") for each in nodes)
    async with Leader(), here, there:
        with pytest.raises(BudgetError) as caught:
            await boss.run("boss", reach=["o://worker"], cost_budget=10, max_cycles=200)
    assert 10 <= caught.value.lane.cost == 1 + len(hand.seen) <= 12


async def test_a_sub_lane_with_no_price_does_not_start_under_its_parents_budget():
    unknown = Vendor("b", None)
    boss = Vendor("a", boss=[[("delegate", {"intent": "Hi.", "node": "o://worker"})]])
    node = LaneNode("o://shop", tools=[delegate], model=boss, reach=["o://worker"], cost_budget=5)
    async with running(node, LaneNode("o://worker", model=unknown)):
        lane = await node.run("boss")
    assert "needs the price of the model 'b'" in lane.sequence[1].calls[0].result.error
    assert (lane.cost, unknown.seen) == (2, [])


def test_a_lane_with_no_need_of_published_prices_does_not_import_them():
    program = (
        "import sys, olane, olane.testing\n"
        "model = olane.testing.ScriptedModel(['Hi.'])\n"
        "olane.run('Hi.', model=model, store='memory:', cost_budget=1)\n"
        "assert 'genai_prices' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
