"""What every transport must do, tried against a real child process."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"

import asyncio
import json
import signal
import sys
from contextlib import suppress

import pytest

from olane import (
    Call,
    ErrorCode,
    Event,
    File,
    Host,
    LaneNode,
    Limits,
    Node,
    OlaneError,
    UnknownOutcomeError,
)
from olane.testing import _peer

_LARGE = 3 * 2**20  # so that it comes in pieces


def _script(*turns):
    return json.dumps(turns)


async def _refusal(awaitable):
    with pytest.raises(OlaneError) as caught:
        await awaitable
    return caught.value


async def _until_seen(host, *expected):
    async with asyncio.timeout(60):
        while await host.use("o://far", "seen") != list(expected):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class Peers:
    """Starts processes that serve `o://far`, and ends them with the test."""

    def __init__(self, transport, store):
        self._transport, self._store = transport, store
        self.started = []

    async def start(self, store=None):
        pipe = asyncio.subprocess.PIPE
        command = sys.executable, "-m", _peer.__name__, self._transport, store or self._store
        self.started.append(
            child := await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
        )
        assert child.stdout
        assert await child.stdout.readline() == b"ready\n"
        return child

    async def end(self):
        for child in self.started:
            with suppress(ProcessLookupError):
                child.kill()
            await child.communicate(b"")


class SameAnywhere:
    """Behaviour that is the same in one process (`transport` is None) and in two."""

    @pytest.fixture
    def store(self, tmp_path):
        return f"sqlite:///{tmp_path}/lanes.db"

    @pytest.fixture
    async def peers(self, transport, store):
        yield (peers := Peers(transport, store))
        await peers.end()

    @pytest.fixture
    async def near(self, transport, store, peers):
        async with _peer.new_host(transport, store) as host:
            await host.start(LaneNode("o://near"))
            await (peers.start() if transport else _peer.start_nodes(host))
            yield host

    async def test_calls_sub_paths_and_errors(self, near):
        value = {"b": [None, 2**70, -0.5, "語\n\x00"], "a": json.loads("[" * 198 + "]" * 198)}
        assert await near.use("o://leader/far", "echo", {"value": value}) == value
        assert await near.use("o://far/echo", params={"value": "x" * 300_000}) == "x" * 300_000
        assert await near.use("o://far/items/a/b") == "a/b"
        assert await near.use("o://far/deeper/which") == "deeper"
        assert (await near.use("o://far"))["description"] == "A node in another process."
        assert {"o://far", "o://far/deeper", "o://near"} <= set(await near.addresses())
        assert await near.use("o://far", "gated") == "paid"

        error = {"code": 4005, "message": "As asked.", "details": {"why": [1]}}
        failed = await near.request("o://far", "fail", {"code": 4005})
        assert failed["result"] == {"success": False, "error": error}
        for address, method, params, code, words in (
            ("o://far", "fail", {"code": 0}, "UNKNOWN", "KeyError: 'k'"),
            ("o://far", "note", {}, "MISSING_PARAMETERS", "'text' is missing"),
            ("o://far", "note", {"text": 1}, "INVALID_PARAMETERS", "must be a string"),
            ("o://far", "nite", {}, "NOT_FOUND", "Did you mean note?"),
            ("o://farr", "note", {}, "NOT_FOUND", "Did you mean o://far?"),
        ):
            found = await _refusal(near.use(address, method, params))
            assert (found.code.name, words in found.message) == (code, True)

    async def test_many_calls_at_once_each_get_their_own_answer(self, near):
        calls = (near.use("o://far", "echo", {"value": number}) for number in range(3000))
        assert await asyncio.gather(*calls) == list(range(3000))

    async def test_a_deadline_and_a_cancellation_stop_the_tool(self, near):
        await near.use("o://far", "ping")
        late = await _refusal(near.use("o://far", "hang", timeout=0.2))
        assert (type(late), late.code) == (UnknownOutcomeError, ErrorCode.TIMEOUT)
        assert (await _refusal(near.use("o://far", "hang_reading", timeout=0.2))).code == late.code
        await _until_seen(near, *["hanging", "stopped"] * 2)

        calling = asyncio.create_task(near.use("o://far", "hang"))
        await _until_seen(near, *["hanging", "stopped"] * 2, "hanging")
        calling.cancel()
        await _until_seen(near, *["hanging", "stopped"] * 3)

    async def test_intent_stream_to_and_events(self, near):
        intent = _script([["echo", {"value": 1}]])
        data = await near.use("o://far", "intent", {"intent": intent, "streamTo": "o://far"})
        assert (data["result"], data["cycles"]) == ("Done.", 3)
        await near.lanes.run(_script(), "o://near", stream_to="o://far")
        await _until_seen(near, "evaluate", "execute", "stop", "stop")

        lane = await near.lanes.submit(_script(None, "One two."), "o://far")
        events = []
        async for event in lane:
            events.append(event)
            if event.type == "prompt":  # deltas go only to those who are reading already
                await near.use("o://far", "proceed")
        assert [event.position for event in events if event.position] == list(range(1, 9))
        assert [event.type for event in events[4:7]] == ["delta", "delta", "reply"]
        assert (await lane.follow_up("More.")).result == "Done."
        typed = _script([["final_answer", {"value": [2]}]])
        assert (await near.lanes.run(typed, "o://far", output=set[int])).result == {2}

    async def test_on_chunk_follows_a_lane_there_through_a_wait(self, near):
        events: list[Event] = []
        lane = await near.lanes.run(_script([["gated", {}]]), "o://far", on_chunk=events.append)
        await lane.approve()
        await lane.wait()
        async with asyncio.timeout(60):
            while events[-1].position != lane.position:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        assert [each.position for each in events if each.position] == [*range(1, lane.position + 1)]

    async def test_a_lane_there_can_be_approved_and_cancelled_from_here(self, near):
        lane = await near.lanes.run(_script([["gated", {}]], [["hang", {}]]), "o://far")
        assert [wait.method for wait in lane.waiting_on] == ["gated"]
        await lane.approve()
        await _until_seen(near, "gated", "hanging")
        await lane.cancel()
        assert lane.status == "cancelled"
        await _until_seen(near, "gated", "hanging", "stopped")

    async def test_a_lane_uses_a_tool_within_its_reach_under_that_tool_s_flags(self, near):
        outside = ["use", {"address": "o://far/deeper", "method": "which"}]
        by_path = ["use", {"address": "o://far/items/a", "method": "echo"}]
        turn = [["context", {}], outside, by_path, ["gated", {}]]
        lane = await near.lanes.run(
            _script(turn), "o://near", reach=["o://far", "o://later"], scope="acme"
        )
        assert [(wait.address, wait.method) for wait in lane.waiting_on] == [("o://far", "gated")]
        await _until_seen(near)

        await lane.approve()
        calls = (await lane.wait()).sequence[1].as_json()["calls"]
        assert calls[0]["result"][:2] == ["acme", {"for": "acme"}]
        assert "out of this lane's reach" in calls[1]["error"]
        assert [call["result"] for call in calls[2:]] == ["a", "paid"]
        assert [call.attempt.repeatable for call in lane.state.calls.values() if call.attempt] == [
            True,
            True,
            False,
        ]

    async def test_what_a_tool_does_through_its_call_is_journalled_and_can_wait(self, near):
        lane = await near.lanes.run(_script([["errand", {}]]), "o://near", reach=["o://far"])
        await lane.answer("Go home.")
        assert (await lane.wait()).state.calls["1.1"].as_json()["result"] == [1, "Go home."]
        await _until_seen(near, "once")

    async def test_a_sub_lane_is_bounded_waits_with_its_parent_and_is_cancelled_with_it(self, near):
        child = _script([["gated", {}]])
        intents = [[["intent", {"intent": each}]] for each in (child, _script([["hang", {}]]))]
        reach = ["o://far", "o://far/intent"]
        parent = await near.lanes.run(_script(*intents), "o://near", reach=reach, max_cycles=9)
        ((first, wait),) = await parent.open_waits()
        assert (wait.method, first.max_cycles, first.info.parent) == ("gated", 9, parent.id)
        assert "o://far/deeper" not in first.state.start.reach

        await parent.approve()
        async for event in parent:
            if event.type == "child":
                assert event.data.cid == bytes((await first.wait()).to_cid())
                await _until_seen(near, "gated", "hanging")
                await parent.cancel()
        await _until_seen(near, "gated", "hanging", "stopped")

    async def test_a_file_or_bytes_from_a_tool_reach_a_model_as_a_file(self, near):
        script = _script([["scan", {"size": _LARGE}], ["raw", {}]])
        lane = await near.lanes.run(script, "o://near", reach=["o://far"])
        assert sorted(len(file.data) for file in await lane.files()) == [len(_peer.PNG), _LARGE]
        answers = lane.state.conversation.messages[2]
        assert [(len(each.files), "iVBOR" in each.text) for each in answers] == [(1, False)] * 2

    async def test_a_workflow_there_has_its_files_as_a_lane_and_as_a_tool(self, near):
        given = File(b"a,b", "rows.csv")
        lane = await near.lanes.run_workflow("o://far", "measure", {"size": _LARGE}, files=[given])
        assert lane.result == [_LARGE, 3, _LARGE]
        assert await lane.files() == [given, File(_peer.PNG.ljust(_LARGE, b"."), "scan.png")]

        script = _script([["measure", {"size": _LARGE}]])
        lane = await near.lanes.run(script, "o://near", reach=["o://far"])
        assert lane.state.calls["1.1"].as_json()["result"] == [_LARGE, _LARGE]


class TransportConformance(SameAnywhere):
    """Subclass it with a fixture `transport` that gives the URL of a running network."""

    async def test_an_address_has_one_live_owner_and_is_free_when_that_one_dies(self, near, peers):
        assert "o://far is already served" in (await _refusal(near.start(Node("o://far")))).message
        assert await near.use("o://far", "note", {"text": "still theirs"}) == 1

        await peers.end()
        await peers.start()
        await _until_seen(near)

    async def test_a_peer_that_dies_mid_call_leaves_an_unknown_outcome_and_no_retry(
        self, near, peers
    ):
        error = await _refusal(near.use("o://far", "die"))
        assert (type(error), error.code) == (UnknownOutcomeError, ErrorCode.RECEIVE_FAILED)
        assert not isinstance(await _refusal(near.use("o://far", "ping")), UnknownOutcomeError)

        await peers.start()
        lane = await near.lanes.run(_script([["die", {}]]), "o://near", reach=["o://far"])
        assert [(wait.kind, wait.method) for wait in lane.waiting_on] == [("outcome", "die")]
        await peers.start()
        await _until_seen(near)

    @pytest.mark.parametrize("how", ["stopped", "blocked"])
    async def test_a_frozen_peer_gives_a_typed_error(self, transport, peers, how):
        child = await peers.start()
        async with Host(
            transport=transport, store="memory:", limits=Limits(silence_seconds=2)
        ) as host:
            await host.use("o://far", "ping")
            if how == "stopped":
                child.send_signal(signal.SIGSTOP)
            error = await _refusal(host.use("o://far", "freeze"))
        assert isinstance(error, UnknownOutcomeError)
        assert "silence_seconds" in error.message

    async def test_a_call_over_the_limit_is_refused_before_it_is_sent(self, transport, peers):
        await peers.start()
        async with Host(
            transport=transport, store="memory:", limits=Limits(call_bytes=2000)
        ) as host:
            error = await _refusal(host.use("o://far", "note", {"text": "x" * 2000}))
            assert (type(error), "call_bytes" in error.message) == (OlaneError, True)
            await _until_seen(host)

    async def test_a_sub_lane_on_another_store_is_copied_into_its_parent_s(
        self, transport, store, peers
    ):
        from olane.plugins.archive import verify

        await peers.start("memory:")
        async with _peer.new_host(transport, store) as host:
            await host.start(LaneNode("o://near"))
            intent = _script([["intent", {"intent": _script([["note", {"text": "child"}]])}]])
            parent = await host.lanes.run(intent, "o://near", reach=["o://far", "o://far/intent"])
            assert len((await verify(host, parent.cid)).lanes) == 2
            await _until_seen(host, "child")

    async def test_a_caller_is_named_by_the_transport_and_private_nodes_stay_private(
        self, transport, near
    ):
        async def who(call: Call) -> str:
            return call.caller

        await near.start(Node("o://mirror", tools=[who]))
        await near.start(Node("o://private"), public=False)
        async with Host(transport=transport, store="memory:") as other:
            liar = await other.start(Node("o://liar"))
            assert (await liar.use("o://mirror", "who")).startswith("o://peer/")
            assert (await _refusal(other.use("o://private"))).code == ErrorCode.NOT_FOUND
