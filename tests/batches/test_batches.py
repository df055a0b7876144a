"""Lanes whose model is `anthropic-batch`, while nothing goes wrong."""

import asyncio
import base64
import itertools
import sqlite3
from contextlib import closing

import pytest
from batches_support import (
    answer_at_once,
    billed_tokens,
    ended,
    eventually,
    finished,
    intent_of,
    model_with_batches_of,
    office,
    quick_model,
)

import olane
from billing_server import errored, text, turns_taken, use
from helpers import until
from olane import Call, Capability, CapabilityResult, Conversation, File, Host, Middleware, tool
from olane.plugins.models.anthropic_batch import AnthropicBatchModel, _sending
from olane.plugins.retention import delete, erase_scope
from olane.records import Notice

PDF = b"%PDF-1.4 an invoice"


def sizes(server):
    return [len(batch.requests) for batch in server.batches.values()]


async def test_many_lanes_share_a_batch_for_each_turn(server, store, monkeypatch):
    refunds = []
    async with office(store, refunds=refunds, model=model_with_batches_of(8, monkeypatch)) as (
        _,
        node,
    ):
        lanes = [await node.run(f"A{number}") for number in range(8)]
        assert {lane.status for lane in lanes} == {"waiting"}
        await asyncio.gather(*map(ended, lanes))
    assert [lane.result for lane in lanes] == [f"Refunded A{number}." for number in range(8)]
    assert sorted(refunds) == [f"A{number}" for number in range(8)]
    assert sizes(server) == [8, 8, 8]
    assert server.actions["retrieve"] == server.actions["results"] == 3
    assert sum(lane.usage.total_tokens for lane in lanes) == billed_tokens(server)
    assert sum(lane.cost for lane in lanes) == server.bill
    assert lanes[0].sequence[-1].reply.model == "anthropic-batch:claude-sonnet-5-6"


async def test_a_waiting_lane_says_why_and_is_left_alone_by_polls(server, store):
    server.is_holding = True
    async with office(store, host_options={"max_lanes": 1}) as (host, node):
        lanes = [await node.run(f"A{number}") for number in range(3)]
        (wait,) = lanes[0].waiting_on
        assert wait.kind == "reply"
        assert "queued for a batch" in wait.question
        await until(lambda: server.actions["retrieve"] > 5)
        assert not host.lanes.active_lanes
        assert [(await host.lanes.info(lane.id)).cid for lane in lanes] == [x.cid for x in lanes]


def test_run_returns_the_waiting_lane_once_its_turn_is_sent(server):
    lane = olane.run("A1", model="anthropic-batch")
    assert (lane.status, sizes(server)) == ("waiting", [1])


async def test_another_host_with_the_node_collects_the_replies(server, store):
    async with office(store, model=quick_model(gather_seconds=60)) as (_, node):
        lanes = [await node.run(f"A{number}") for number in range(3)]
    assert (sizes(server), server.actions["results"]) == ([3], 0)
    async with office(store) as (host, _):

        async def all_completed():
            return len(await host.lanes.list(status="completed")) == len(lanes)

        await eventually(all_completed)
    assert len(server.charges) == 9


async def test_resume_collects_a_reply_in_a_host_that_adopts_nothing(server, store):
    server.script = answer_at_once
    async with office(store, model=quick_model(gather_seconds=60)) as (_, node):
        lane = await node.run("A1")
    async with office(store, host_options={"adopt": False}) as (host, _):
        assert (await host.lanes.resume(lane.id)).result == "Done: A1"


async def test_a_host_without_the_node_leaves_the_batch_alone(server, store):
    async with office(store, model=quick_model(gather_seconds=60)) as (_, node):
        lane = await node.run("A1")
    async with Host(store=store) as host:
        await asyncio.sleep(0.8)
        assert not (await host.lanes.info(lane.id)).signalled
    assert server.actions["retrieve"] == 0


async def test_equal_lanes_each_get_a_request_of_their_own(server, store):
    server.script = answer_at_once
    async with office(store) as (host, node):
        twins = await asyncio.gather(node.run("A1", id="one"), node.run("A1", id="two"))
        await asyncio.gather(*map(ended, twins))
        await delete(host, "one")
        await ended(await node.run("A1", id="one"))
    ids = {each["custom_id"] for batch in server.batches.values() for each in batch.requests}
    assert len(ids) == len(server.charges) == 3


@pytest.mark.parametrize(("limit", "value"), [("MOST_REQUESTS", 3), ("MOST_BYTES", 50_000)])
async def test_a_full_batch_is_sent_and_another_begun(server, store, monkeypatch, limit, value):
    monkeypatch.setattr(_sending, limit, value)
    server.script = answer_at_once
    server.most_requests = 3
    async with office(store, model=quick_model(gather_seconds=60)) as (_, node):
        await asyncio.gather(*(node.run(f"A{number} " + "x" * 14_000) for number in range(7)))
    assert sizes(server) == [3, 3, 1]


async def test_a_thread_takes_its_turns_in_order(server, store):
    server.script = lambda request: [text(f"Reply {turns_taken(request)}")]
    async with office(store) as (_, node):
        turns = [await node.run(words, thread="chat") for words in ("One", "Two", "Three")]
        await asyncio.gather(*map(ended, turns))
    assert [turn.result for turn in turns] == ["Reply 0", "Reply 1", "Reply 2"]
    assert len(server.charges) == 3


@pytest.mark.parametrize("can_wait", [True, False])
async def test_a_sub_lane_waits_for_its_batch(server, store, can_wait):
    """A tool that is not safe to run again stays with its sub-lane."""

    @tool(read_only=can_wait)
    async def delegate(call: Call) -> str:
        """Hand it on."""
        return (await call.spawn("child")).result

    def script(request):
        if intent_of(request) == "child":
            return [text("from below")]
        last = request["messages"][-1]["content"][0]
        return [text(last["content"])] if turns_taken(request) else [use("delegate")]

    server.script = script
    async with office(store, tools=[delegate]) as (_, node):
        lane = await ended(await node.run("parent"))
    assert (lane.result, len(server.charges)) == ("from below", 3)
    assert lane.usage.total_tokens == billed_tokens(server)


async def test_a_capability_that_cannot_run_again_stays_for_its_reply(server, store):
    runs = []

    class Consult(Capability):
        type = "consult"
        description = "Ask aside."
        parameters = {"type": "object"}

        async def run(self, call):
            runs.append(1)
            aside = Conversation("", (), [Notice("aside")], aside=True)
            return CapabilityResult(result=(await call.runner.ask_model(call, aside)).text)

    def script(request):
        is_first = intent_of(request) != "aside" and not turns_taken(request)
        return [use("consult")] if is_first else answer_at_once(request)

    server.script = script
    async with office(store, host_options={"plugins": [Consult()]}) as (_, node):
        lane = await ended(await node.run("A1"))
    assert (lane.result, runs, len(server.charges)) == ("Done: A1", [1], 3)


async def test_a_file_is_sent_and_one_that_is_refused_later_is_left_out(server, store):
    def script(request):
        has_it = any(block["type"] == "document" for block in request["messages"][0]["content"])
        if has_it and turns_taken(request):
            return errored("invalid_request_error", "The PDF specified was not valid.")
        return [text("Seen." if has_it else "Left out.")]

    server.script = script
    async with office(store) as (_, node):
        first = await ended(await node.run("Total?", files=[File(PDF, "a.pdf")]))
        second = await ended(await first.follow_up("And now?"))
    document = server.charges[0].request["messages"][0]["content"][1]
    assert base64.b64decode(document["source"]["data"]) == PDF
    assert (first.result, second.result, sizes(server)) == ("Seen.", "Left out.", [1, 1, 1])


async def test_each_part_of_a_summary_is_paid_for_and_counted_once(server, store):
    def script(request):
        if "tools" not in request:
            return [text("So far, so good.")]
        if "So far" in intent_of(request):
            return [text("Done.")]
        return [text("word " * 3000), use("look_up", order="A1")]

    server.script = script
    async with office(store, model=quick_model(context_tokens=4000)) as (_, node):
        lane = await ended(await node.run("A1"))
    parts = [charge for charge in server.charges if "tools" not in charge.request]
    assert (lane.result, len(parts), len(server.charges)) == ("Done.", 3, 5)
    assert (lane.usage.total_tokens, lane.cost) == (billed_tokens(server), server.bill)


async def test_middleware_that_words_a_request_anew_each_time_pays_once(server, store):
    class Stamp(Middleware):
        clock = itertools.count()

        async def model(self, request, proceed):
            now = next(self.clock)
            return await proceed(request.map_text(lambda words: f"{words} [{now}]"))

    server.script = answer_at_once
    async with office(store, middleware=[Stamp()]) as (_, node):
        lane = await ended(await node.run("A1"))
    assert (lane.result, len(server.charges)) == ("Done: A1 [0]", 1)


class BestOfTwo(Middleware):
    def __init__(self, *, together=False):
        self.together = together
        self.seen = []

    async def model(self, request, proceed):
        if self.together:
            replies = await asyncio.gather(proceed(request), proceed(request))
        else:
            replies = [await proceed(request), await proceed(request)]
        self.seen = sorted(reply.text for reply in replies)
        return replies[1]


@pytest.mark.parametrize("together", [False, True])
async def test_middleware_that_asks_twice_gets_two_replies(server, store, together):
    server.script = lambda _: [text(f"Take {len(server.charges)}")]
    middleware = BestOfTwo(together=together)
    async with office(store, middleware=[middleware]) as (_, node):
        lane = await ended(await node.run("A1"))
    assert (middleware.seen, len(server.charges)) == (["Take 0", "Take 1"], 2)
    assert lane.usage.total_tokens == billed_tokens(server)


async def test_a_request_of_another_outline_never_gets_an_earlier_ones_reply(server, store):
    class CheckOnce(Middleware):
        has_checked = False

        async def model(self, request, proceed):
            if not self.has_checked:
                self.has_checked = True
                aside = Conversation("", (), [Notice("Is it safe?")], aside=True)
                await proceed(request.replace(conversation=aside))
            return await proceed(request)

    server.script = answer_at_once
    async with office(store, middleware=[CheckOnce()]) as (_, node):
        assert (await ended(await node.run("A1"))).result == "Done: A1"


async def test_a_lane_that_is_cancelled_before_the_send_costs_nothing(server, store):
    async with office(store, model=quick_model(gather_seconds=60)) as (_, node):
        await node.run("kept")
        await (await node.run("dropped")).cancel()
    assert [intent_of(charge.request) for charge in server.charges] == ["kept"]


async def test_cancelling_one_lane_leaves_the_others_in_its_batch(
    server, store, monkeypatch, caplog
):
    server.script = answer_at_once
    server.is_holding = True
    async with office(store, model=model_with_batches_of(2, monkeypatch)) as (_, node):
        kept, dropped = await asyncio.gather(node.run("kept"), node.run("dropped"))
        await until(lambda: server.batches)
        await dropped.cancel()
        polls = server.actions["retrieve"]
        await until(lambda: server.actions["retrieve"] > polls + 2)
        server.release()
        assert (await ended(kept)).result == "Done: kept"
    (unused,) = [each.tokens for each in server.charges if intent_of(each.request) == "dropped"]
    assert server.actions["cancel"] == 0
    assert f"{unused['input']} input and {unused['output']} output tokens" in caplog.text


async def test_a_batch_is_cancelled_when_all_its_lanes_are(server, store):
    server.is_holding = True
    async with office(store) as (_, node):
        lane = await node.run("A1")
        await until(lambda: server.batches)
        await lane.cancel()
        await until(lambda: server.batches["msgbatch_000001"].results)
    assert (server.actions["cancel"], server.charges) == (1, [])


async def test_a_cancelled_lane_counts_the_replies_that_it_had_got(server, store):
    def script(request):
        server.is_holding = True  # the next batch
        return answer_at_once(request)

    server.script = script
    async with office(store, middleware=[BestOfTwo()]) as (_, node):
        lane = await node.run("A1")
        await until(lambda: len(server.batches) == 2)
        await lane.cancel()
    assert lane.usage.total_tokens == billed_tokens(server) > 0


def stored_values(store):
    with closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as db:
        values = db.execute("SELECT * FROM named_values").fetchall()
        return values, db.execute("SELECT * FROM signals").fetchall()


async def test_no_text_is_stored_beside_the_journal_and_nothing_stays_behind(server, store):
    seen = []
    server.after = lambda _: seen.append(stored_values(store))
    async with office(store) as (host, node):
        await ended(await node.run("Zanzibar"))
        server.is_holding = True
        await node.run("Zanzibar", scope="tenant")
        await until(lambda: len(server.batches) == 4)
        await erase_scope(host, "tenant")
        await until(lambda: not stored_values(store)[0])
    assert "olane.batches.tickets" in repr(seen)
    assert "Zanzibar" not in repr(seen)
    assert "sk-ant" not in repr(seen)


async def test_a_lane_can_be_moved_to_the_model_that_answers_at_once(server, store):
    server.script = answer_at_once
    server.is_holding = True
    async with office(store) as (host, node):
        lane = await node.run("A1")
        await until(lambda: server.batches)
        assert (await host.lanes.resume(lane.id, model="anthropic")).result == "Done: A1"
        await until(lambda: server.actions["cancel"])


async def test_a_fork_of_a_finished_lane_asks_afresh(server, store):
    async with office(store) as (host, node):
        lane = await ended(await node.run("A1"))
        fork = await finished(host, await lane.fork())
    assert (fork.result, len(server.charges)) == ("Refunded A1.", 4)


async def test_it_answers_a_caller_that_is_no_lane(server):
    server.script = answer_at_once
    model = quick_model()
    reply = await model.reply(Conversation("", (), [Notice("A1")]), lambda _: None)
    await model.close()
    assert (reply.text, sizes(server)) == ("Done: A1", [1])


@pytest.mark.parametrize(
    "settings",
    [{"speed": "fast"}, {"poll_seconds": 0}, {"gather_seconds": "5"}, {"poll_seconds": 1e999}],
)
def test_bad_settings_are_refused_at_once(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        AnthropicBatchModel(**settings)


async def test_a_host_without_the_plugin_says_so(server, store):
    async with office(store, host_options={"disable": ["model.anthropic_batch"]}) as (_, node):
        with pytest.raises(olane.OlaneError, match=r"needs the plugin model\.anthropic_batch"):
            await node.run("A1")
