"""Requests and batches that fail. No trouble makes a lane pay twice for a reply that is there."""

import asyncio
import json
import threading

import pytest
from batches_support import (
    answer_at_once,
    ended,
    eventually,
    finished,
    intent_of,
    model_with_batches_of,
    office,
    once,
    quick_model,
    three_turns,
)

from billing import MODEL
from billing_server import KEY, Failure, errored, text, turns_taken
from helpers import until
from olane import ModelError, StoreError
from olane.plugins.models.anthropic_batch import _api, _collector, _turn
from olane.plugins.models.anthropic_batch._storage import Storage
from olane.testing import FunctionModel, ScriptedModel


def failing_once(result, script=answer_at_once, turn=0):
    left = [result]

    def failing(request):
        fails = left and intent_of(request) == "unlucky" and turns_taken(request) == turn
        return left.pop() if fails else script(request)

    return failing


@pytest.mark.parametrize(
    "result",
    [
        {"type": "expired"},
        *map(errored, ["api_error", "overloaded_error", "rate_limit_error", "timeout_error"]),
    ],
    ids=lambda result: result.get("error", {}).get("error", result)["type"],
)
async def test_a_request_that_was_not_billed_goes_into_a_later_batch(server, store, result):
    server.script = failing_once(result)
    async with office(store) as (_, node):
        lanes = await asyncio.gather(node.run("lucky"), node.run("unlucky"))
        await asyncio.gather(*map(ended, lanes))
    assert [lane.result for lane in lanes] == ["Done: lucky", "Done: unlucky"]
    assert len(server.charges) == 2


@pytest.mark.parametrize(
    "kind", ["authentication_error", "billing_error", "permission_error", "not_found_error"]
)
async def test_a_lane_with_steps_outlasts_a_key_or_a_credit_that_was_taken_away(
    server, store, kind
):
    server.script = failing_once(errored(kind), three_turns, turn=2)
    async with office(store) as (_, node):
        assert (await ended(await node.run("unlucky"))).result == "Refunded unlucky."


@pytest.mark.parametrize(
    ("result", "error"),
    [
        (errored("invalid_request_error", "max_tokens: too many"), "max_tokens: too many"),
        (errored("invalid_request_error", "prompt is too long"), "context window"),
        (errored("authentication_error", f"bad key {KEY}"), "bad key [key]"),
        ({"type": "canceled"}, "cancelled its batch"),
    ],
    ids=["invalid", "overflow", "key", "canceled"],
)
async def test_a_request_that_cannot_succeed_fails_its_own_lane_alone(server, store, result, error):
    server.script = failing_once(result)
    async with office(store) as (_, node):
        lucky, unlucky = await asyncio.gather(node.run("lucky"), node.run("unlucky"))
        await asyncio.gather(ended(lucky), ended(unlucky))
    assert (lucky.status, unlucky.status) == ("completed", "failed")
    assert error in unlucky.error


async def test_a_list_of_models_takes_a_reply_from_the_one_that_was_paid_for_it(server, store):
    """The first model is back by the time that the batch ends."""
    server.script = answer_at_once
    server.is_holding = True

    def down_at_first(_):
        if server.is_holding:
            raise ModelError("It is down.", retry_after=0.01)
        return "From the first."

    async with office(store, model=[FunctionModel(down_at_first), quick_model()]) as (_, node):
        lane = await node.run("A1")
        await until(lambda: server.batches)
        server.release()
        assert (await ended(lane)).result == "Done: A1"


async def test_one_requests_error_sends_only_its_own_lane_to_the_spare_model(
    server, store, monkeypatch
):
    server.script = failing_once(errored("overloaded_error"))
    models = [model_with_batches_of(3, monkeypatch), ScriptedModel(["From the spare."])]
    async with office(store, model=models, host_options={"max_lanes": 1}) as (_, node):
        lanes = [await node.run(intent) for intent in ("unlucky", "A1", "A2")]
        await asyncio.gather(*map(ended, lanes))
    assert [lane.result for lane in lanes] == ["From the spare.", "Done: A1", "Done: A2"]


async def test_a_request_that_always_expires_ends_its_lane(server, store):
    server.script = lambda _: {"type": "expired"}
    async with office(store) as (_, node):
        lane = await ended(await node.run("A1"))
    assert ("expired unanswered in 3 batches" in lane.error, len(server.batches)) == (True, 3)


async def test_a_wrong_key_fails_a_new_lane_and_is_not_shown(server, store, monkeypatch, caplog):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-wrong-0123456789")
    async with office(store) as (host, node):
        lane = await ended(await node.run("A1"))
        signals = await host.store.signals(lane.id)
    assert "401" in lane.error
    assert "Check ANTHROPIC_API_KEY" in lane.error
    assert "sk-ant-wrong" not in f"{lane.error} {signals} {caplog.text}"


@pytest.mark.parametrize("action", ["list", "create"])
@pytest.mark.parametrize("status", [401, 403, 529])
async def test_a_refusal_that_a_closing_host_got_does_not_end_the_lane(
    server, store, action, status
):
    server.script = answer_at_once
    server.before = once(action, Failure(status))
    async with office(store, model=quick_model(gather_seconds=60)) as (_, node):
        lane = await node.run("A1")
    assert not server.batches
    assert "at Anthropic" not in lane.waiting_on[0].question
    async with office(store) as (host, _):
        assert (await finished(host, lane)).result == "Done: A1"
    assert len(server.charges) == 1


async def test_a_key_that_is_still_wrong_fails_the_lane_on_the_next_host(
    server, store, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-wrong-0123456789")
    async with office(store, model=quick_model(gather_seconds=60)) as (_, node):
        lane = await node.run("A1")
    async with office(store) as (host, _):
        assert "Check ANTHROPIC_API_KEY" in (await finished(host, lane)).error


async def test_a_request_that_failed_for_an_earlier_key_is_asked_again(server, store, monkeypatch):
    server.script = failing_once(errored("authentication_error"))
    async with office(store, model=quick_model(gather_seconds=60)) as (_, node):
        lane = await node.run("unlucky")
    server.workspaces["sk-ant-new-0123456789"] = server.batches
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-new-0123456789")
    async with office(store) as (host, _):
        assert (await finished(host, lane)).result == "Done: unlucky"


@pytest.mark.parametrize(
    ("action", "status"),
    [("list", None), ("list", 500), ("create", 429), ("create", 529), ("create", None)],
)
async def test_a_batch_that_was_not_taken_is_sent_again(server, store, action, status):
    server.script = answer_at_once
    server.before = once(action, Failure(status))
    async with office(store) as (_, node):
        assert (await ended(await node.run("A1"))).result == "Done: A1"
    assert len(server.charges) == 1


async def test_an_outage_at_sending_is_a_wait_for_the_model(server, store, monkeypatch):
    monkeypatch.setattr(_turn, "_SHORTEST_PAUSE_SECONDS", 2.5)
    server.before = once("create", Failure(429, "Too many in the queue"))
    async with office(store) as (_, node):
        lane = await node.run("A1")
        await until(lambda: [wait.kind for wait in lane.waiting_on] == ["model"])
    assert "Too many in the queue" in lane.waiting_on[0].question


async def test_a_gateways_smaller_limit_is_met_with_smaller_batches(server, store, monkeypatch):
    server.script = answer_at_once
    server.most_bytes = 25_000
    async with office(store, model=model_with_batches_of(3, monkeypatch)) as (_, node):
        intents = ["a" * 10_000, "b" * 10_000, "c" * 30_000]
        lanes = await asyncio.gather(*map(node.run, intents))
        await asyncio.gather(*map(ended, lanes))
    assert [lane.status for lane in lanes] == ["completed", "completed", "failed"]


def add_a_strangers_batch(server):
    params = {
        "model": MODEL,
        "max_tokens": 1,
        "messages": [{"role": "user", "content": [text("x")]}],
    }
    body = json.dumps({"requests": [{"custom_id": "theirs", "params": params}]})
    server.serve("POST", "/v1/messages/batches", KEY, body)


@pytest.mark.parametrize("status", [None, 500])
async def test_a_batch_whose_answer_was_lost_is_found_among_others(server, store, status):
    server.script = answer_at_once
    server.is_holding = True
    add_a_strangers_batch(server)
    server.after = once("create", Failure(status))
    async with office(store) as (_, node):
        lane = await node.run("A1")
        await until(lambda: len(server.batches) == 2)
        add_a_strangers_batch(server)
        await until(lambda: server.actions["retrieve"] > 6)
        server.release()
        assert (await ended(lane)).result == "Done: A1"
    assert len(server.batches) == 3


async def test_a_strangers_batch_is_not_taken_for_one_that_never_arrived(server, store):
    server.script = answer_at_once
    add_a_strangers_batch(server)
    server.before = once("create", Failure(500))
    async with office(store) as (_, node):
        assert (await ended(await node.run("A1"))).result == "Done: A1"
    assert [intent_of(charge.request) for charge in server.charges] == ["x", "A1"]


async def test_a_sender_that_was_given_up_sends_nothing(server, store, monkeypatch):
    """It stalls for so long that another host takes its lane and finishes it."""
    server.script = answer_at_once
    stalled = asyncio.Event()
    go_on = asyncio.Event()
    unwanted = Storage.unwanted

    async def stall_once(self, name):
        found = await unwanted(self, name)
        if not stalled.is_set():
            stalled.set()
            await go_on.wait()
        return found

    monkeypatch.setattr(Storage, "unwanted", stall_once)
    async with office(store, host_options={"adopt": False}) as (_, node):
        lane = await node.run("A1")
        await stalled.wait()
        async with office(store) as (host, _):
            assert (await finished(host, lane)).result == "Done: A1"
        go_on.set()
    assert len(server.batches) == 1


@pytest.mark.parametrize("action", ["retrieve", "results"])
@pytest.mark.parametrize("status", [None, 401, 500])
async def test_an_outage_while_polling_only_delays_the_reply(server, store, action, status):
    def fail(name):
        if name == action and server.actions[action] <= 4:
            raise Failure(status)

    server.script = answer_at_once
    server.before = fail
    async with office(store) as (_, node):
        assert (await ended(await node.run("A1"))).result == "Done: A1"
    assert len(server.batches) == 1


async def test_a_poll_that_gets_no_answer_is_made_again(server, store, monkeypatch):
    monkeypatch.setattr(_api, "_SILENCE_SECONDS", 1)
    server.script = answer_at_once
    over = threading.Event()

    def hang(action):
        if action == "retrieve" and server.actions[action] == 1:
            over.wait()

    server.before = hang
    try:
        async with office(store) as (_, node):
            assert (await ended(await node.run("A1"))).result == "Done: A1"
    finally:
        over.set()


async def test_results_that_are_cut_short_are_read_again(server, store, monkeypatch):
    server.script = answer_at_once
    taken = []

    def cut(action):
        if action == "results" and server.actions[action] == 1:
            taken.append(server.batches["msgbatch_000001"].results.pop())

    def mend(action):
        if action == "results" and taken:
            server.batches["msgbatch_000001"].results.append(taken.pop())

    server.before = cut
    server.after = mend
    async with office(store, model=model_with_batches_of(2, monkeypatch)) as (_, node):
        lanes = await asyncio.gather(node.run("A1"), node.run("A2"))
        await asyncio.gather(*map(ended, lanes))
    assert (len(server.charges), server.actions["results"]) == (2, 2)


async def sent_by_an_earlier_host(store, *, is_collected=False):
    async with office(store, host_options={"adopt": False}) as (host, node):
        lane = await node.run("A1")

        async def is_woken():
            return (await host.lanes.info(lane.id)).signalled

        if is_collected:
            await eventually(is_woken)
    return lane


@pytest.mark.parametrize("is_collected", [False, True])
@pytest.mark.parametrize("how", ["deleted", "archived"])
async def test_a_turn_whose_results_are_gone_is_asked_again(server, store, how, is_collected):
    server.script = answer_at_once
    lane = await sent_by_an_earlier_host(store, is_collected=is_collected)
    if how == "deleted":
        server.batches.clear()
    else:
        server.batches["msgbatch_000001"].is_archived = True
    async with office(store) as (host, _):
        assert (await finished(host, lane)).result == "Done: A1"
    assert len(server.charges) == 2


async def test_a_host_that_cannot_download_the_results_tries_again(server, store):
    server.script = answer_at_once
    lane = await sent_by_an_earlier_host(store, is_collected=True)
    server.before = once("results", Failure(500))
    async with office(store) as (host, _):
        assert (await finished(host, lane)).result == "Done: A1"
    assert len(server.charges) == 1


async def test_the_key_of_another_workspace_does_not_pay_again(server, store, monkeypatch):
    server.script = answer_at_once
    lane = await sent_by_an_earlier_host(store)
    server.workspaces["sk-ant-other-0123456789"] = {}
    with monkeypatch.context() as patch:
        patch.setenv("ANTHROPIC_API_KEY", "sk-ant-other-0123456789")
        async with office(store, model=quick_model(), host_options={"adopt": False}) as (host, _):

            async def says_why():
                waits = (await host.lanes.resume(lane.id)).waiting_on
                return "another API key" in waits[0].question

            await eventually(says_why)
    async with office(store) as (host, _):
        assert (await finished(host, lane)).result == "Done: A1"
    assert len(server.charges) == 1


@pytest.mark.parametrize("failing_write", range(1, 11))
async def test_a_store_that_fails_at_any_write_costs_nothing(
    server, store, monkeypatch, failing_write
):
    monkeypatch.setattr(_collector, "_STORE_TROUBLE_MS", 50)
    server.script = answer_at_once
    writes = []
    async with office(store, model=quick_model(gather_seconds=0.01)) as (host, node):
        put = host.store.put

        async def failing_put(*arguments):
            writes.append(arguments)
            if len(writes) == failing_write:
                raise StoreError("The disk is full.")
            await put(*arguments)

        monkeypatch.setattr(host.store, "put", failing_put)
        lane = await host.lanes.enqueue("A1", node)

        async def is_completed():
            return (await host.lanes.info(lane.id)).status == "completed"

        await eventually(is_completed)
    assert len(writes) > failing_write
    assert len(server.charges) == 1
