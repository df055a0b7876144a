import asyncio

import pytest
from applications_support import Bank, Parrot, running, said

from helpers import Gate
from olane import LaneFailedError, LaneNode, Middleware, OlaneError
from olane.records import Reply

REFUND = [[("refund", {"cents": 5})]]


def chat(model, tools=(), **options):
    return LaneNode("o://chat", tools=tools, model=model, **options)


async def test_a_thread_goes_on_in_any_host_and_keeps_to_its_scope(store_url):
    model = Parrot()
    for word in ("one", "two"):
        async with running(store_url, chat(model)) as host:
            await host.lanes.run(word, "o://chat", thread="t", scope="ann")
    assert model.seen == ["one", "parrot: one", "two"]
    async with running(store_url, chat(model)) as host:
        await host.lanes.run("other", "o://chat", thread="t", scope="bob")
        assert model.seen == ["other"]
        assert await said(host, "t", scope="ann") == ["one", "parrot: one", "two", "parrot: two"]
        assert await said(host, "t", scope="ann", turns=1) == ["two", "parrot: two"]
        assert await said(host, "t") == []


async def test_turns_that_come_at_once_to_two_hosts_each_see_all_before_them(store_url):
    model = Parrot()
    async with running(store_url, chat(model)) as one, running(store_url, chat(model)) as other:
        hosts = [one, other] * 6
        await asyncio.gather(
            *(host.lanes.run(f"m{n}", "o://chat", thread="t") for n, host in enumerate(hosts))
        )
        assert sorted(map(len, model.requests)) == list(range(1, 24, 2))
        assert await said(one, "t") == [*model.seen, f"parrot: {model.seen[-1]}"]


async def test_a_repeated_turn_is_the_same_lane_also_after_later_turns(store_url):
    async with running(store_url, chat(Parrot())) as host:
        history = [{"role": "user", "content": "zero"}]
        first = await host.lanes.run("one", "o://chat", thread="t", id="m1", chat_history=history)
        second = await host.lanes.run("two", "o://chat", thread="t", id="m2")
        await host.lanes.run("three", "o://chat", thread="t")
        again = await host.lanes.run("one", "o://chat", thread="t", id="m1", chat_history=history)
        assert (again, await host.lanes.run("two", "o://chat", thread="t", id="m2")) == (
            first,
            second,
        )
        with pytest.raises(OlaneError, match="is taken"):
            await host.lanes.run("two", "o://chat", thread="u", id="m2")


async def test_a_new_message_ends_an_open_approval_for_good(store_url):
    bank = Bank()
    model = Parrot(refund=REFUND)
    async with running(store_url, chat(model, bank.tools)) as host:
        first = await host.lanes.run("refund", "o://chat", thread="t")
        second = await host.lanes.run("never mind", "o://chat", thread="t")
        assert (first.status, second.status) == ("cancelled", "completed")
        assert "did not run" in model.seen[2]
        with pytest.raises(OlaneError, match="is cancelled"):
            await first.approve()
    assert bank.paid == []


async def test_an_approval_that_came_first_is_carried_out_before_the_next_turn(store_url):
    bank = Bank()
    model = Parrot(refund=REFUND)
    async with running(store_url, chat(model, bank.tools)) as host:
        first = await host.lanes.run("refund", "o://chat", thread="t")
    async with running(store_url) as host:
        await (await host.lanes.load(first.id)).approve()
    async with running(store_url, chat(model, bank.tools)) as host:
        await host.lanes.run("thanks", "o://chat", thread="t")
    assert bank.paid == [5]
    assert model.seen == ["refund", "refund", "refunded 5", "parrot: refund", "thanks"]


async def test_a_turn_that_is_cancelled_in_the_queue_leaves_no_gap(store_url):
    gate = Gate()
    model = Parrot(slow=[[("block", {})]])
    async with running(store_url, chat(model, [gate.tool])) as host:
        await host.lanes.submit("slow", "o://chat", thread="t")
        await gate.entered.wait()
        dropped = await host.lanes.submit("dropped", "o://chat", thread="t")
        last = await host.lanes.submit("last", "o://chat", thread="t")
        await dropped.cancel()
        gate.opened.set()
        await last.wait()
        assert model.seen == ["slow", "block", "through", "parrot: slow", "last"]
        assert "dropped" not in await said(host, "t")


async def test_a_follow_up_of_the_latest_turn_joins_the_thread_and_any_other_branches(store_url):
    async with running(store_url, chat(Parrot())) as host:
        first = await host.lanes.run("one", "o://chat", thread="t")
        assert (await first.follow_up("two")).thread == "t"
        assert (await first.follow_up("aside")).thread is None
        assert await said(host, "t") == ["one", "parrot: one", "two", "parrot: two"]
        await first.follow_up("edited", thread="t")
        assert await said(host, "t") == ["one", "parrot: one", "edited", "parrot: edited"]


async def test_a_turn_is_regenerated_without_its_effects(store_url):
    bank = Bank()
    model = Parrot(pay=[[("pay", {"cents": 5})]])
    async with running(store_url, chat(model, bank.tools)) as host:
        turn = await host.lanes.run("pay", "o://chat", thread="t")
        await turn.fork(thread="t", model=Parrot("other"))
        await host.lanes.run("next", "o://chat", thread="t")
        assert model.seen == ["pay", "pay", "paid 5", "other: pay", "next"]
        assert await said(host, "t") == ["pay", "", "other: pay", "next", "parrot: next"]
    assert bank.paid == [5]


async def test_a_history_that_the_application_has_starts_a_thread_and_comes_back(store_url):
    model = Parrot()
    calls = [{"name": "look up", "arguments": {"id": 1}, "result": "found"}]
    history = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "calls": calls},
    ]
    async with running(store_url, chat(model)) as host:
        await host.lanes.run("one", "o://chat", thread="t", chat_history=history)
        await host.lanes.run("two", "o://chat", thread="t")
        assert model.seen == ["Hi", "look_up", "found", "one", "parrot: one", "two"]
        seen = model.seen
        await host.lanes.run("three", "o://chat", chat_history=await host.lanes.messages("t"))
        assert model.seen == [*seen, "parrot: two", "three"]
        with pytest.raises(OlaneError, match="only with its first turn"):
            await host.lanes.run("again", "o://chat", thread="t", chat_history=history)


async def test_an_intent_that_a_guardrail_refused_is_no_part_of_the_conversation(store_url):
    class Guard(Middleware):
        async def model(self, request, proceed):
            if "poison" in request.lane.intent:
                raise OlaneError("Not here.")
            return await proceed(request)

    model = Parrot()
    async with running(store_url, chat(model, middleware=[Guard()])) as host:
        await host.lanes.run("one", "o://chat", thread="t")
        with pytest.raises(LaneFailedError, match="Not here") as refused:
            await host.lanes.run("poison", "o://chat", thread="t")
        with pytest.raises(LaneFailedError, match="Not here"):
            await refused.value.lane.fork(thread="t")
        await host.lanes.run("two", "o://chat", thread="t")
        assert model.seen == ["one", "parrot: one", "two"]
        assert await said(host, "t") == [*model.seen, "parrot: two"]


async def test_a_fresh_host_reads_few_lanes_and_gives_the_model_the_same(store_url):
    model = Parrot(thinking=[Reply("thought", native='{"signed":1}')])
    async with running(store_url, chat(model)) as host:
        for number in range(150):
            await host.lanes.run("thinking" if number % 7 else f"m{number}", "o://chat", thread="t")
    warm = model.requests[-1]
    async with running(store_url, chat(model)) as host:
        read = host.store.read
        lanes_read = set()
        host.store.read = lambda lane, *rest: lanes_read.add(lane) or read(lane, *rest)
        await host.lanes.run("last", "o://chat", thread="t")
    assert model.requests[-1][:-2] == warm
    assert (len(warm), warm[3].native) == (299, '{"signed":1}')
    assert len(lanes_read) <= 16


async def test_a_thread_with_much_context_in_each_turn_goes_on_for_ever():
    model = Parrot()
    model.context_tokens = 20_000
    async with running("memory:", chat(model)) as host:
        for number in range(120):
            context = f"{number} " + "x" * 8000
            await host.lanes.run(f"m{number}", "o://chat", thread="t", context=context)
            assert sum(map(len, model.seen)) < 3 * 20_000
            assert context in model.seen[-1]
        assert len(await host.lanes.messages("t")) == 240


async def test_the_client_carries_out_its_own_tools(store_url):
    model = Parrot(where=[[("locate", {"precise": True})]])
    tools = [{"name": "locate", "description": "Where {{ the }} user is."}]
    async with running(store_url, chat(model)) as host:
        lane = await host.lanes.run("where", "o://chat", thread="t", client_tools=tools)
        (wait,) = lane.waiting_on
        assert (wait.kind, wait.method, wait.arguments) == ("result", "locate", '{"precise":true}')
    async with running(store_url, chat(model)) as host:
        await (await host.lanes.load(lane.id)).resolve(wait.call, result="Oslo")
        await host.lanes.resume(lane.id)
        assert model.seen == ["where", "locate", "Oslo"]


async def test_an_edit_or_a_regeneration_that_is_refused_leaves_the_thread_as_it_was(store_url):
    class Guard(Middleware):
        async def model(self, request, proceed):
            reply = await proceed(request)
            if "poison" in reply.text:
                raise OlaneError("Not here.")
            return reply

    model = Parrot()
    before = ["one", "parrot: one", "two", "parrot: two"]
    async with running(store_url, chat(model, middleware=[Guard()])) as host:
        first = await host.lanes.run("one", "o://chat", thread="t")
        second = await host.lanes.run("two", "o://chat", thread="t")
        with pytest.raises(LaneFailedError):
            await host.lanes.run("poison", "o://chat", thread="t", replaces=first.id)
        with pytest.raises(LaneFailedError):
            await second.fork(thread="t", model=Parrot("poison"))
        assert await said(host, "t") == before
        await host.lanes.run("three", "o://chat", thread="t")
        assert model.seen == [*before, "three"]
        assert await said(host, "t") == [*model.seen, "parrot: three"]
