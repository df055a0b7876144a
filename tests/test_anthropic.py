"""Lanes on the real SDK, against a server that refuses what the real API refuses."""

import asyncio
import datetime
import json
import logging
import re
import socket
import typing
from decimal import Decimal

import anthropic
import pytest

from fake_anthropic import KEY, failure, redacted, text, thinking, turn, use
from helpers import Gate, add, types, until
from olane import ErrorCode, Host, LaneFailedError, LaneNode, tool
from olane.plugins.models.anthropic import AnthropicModel
from olane.plugins.models.anthropic._model import DEFAULT_MODEL
from olane.plugins.models.anthropic._reply import _STOPS
from olane.testing import ScriptedModel

DONE = turn(text("Done."))


@pytest.fixture
async def claude(api):
    """Start a node with some tools, in a host whose model is the default: Anthropic's."""
    async with Host(store="memory:") as host:
        yield lambda *tools: host.start(LaneNode("o://agent", tools=tools))


async def failing(node, **options):
    with pytest.raises(LaneFailedError) as caught:
        await node.run("Go.", **options)
    return caught.value


def counted(result="ok"):
    ran = []

    async def act(amount: int = 0):
        ran.append(amount)
        return result

    return act, ran


def test_the_default_model_and_the_stop_reasons_are_those_of_the_sdk():
    assert DEFAULT_MODEL in typing.get_args(typing.get_args(anthropic.types.Model)[0])
    assert set(_STOPS) == set(typing.get_args(anthropic.types.StopReason))


async def test_two_dependent_calls_take_three_requests_and_read_from_the_cache(api, claude):
    api.script = [
        turn(text("First this."), use("add", {"a": 1, "b": 2})),
        turn(use("add", {"a": 3, "b": 4})),
        turn(text("It is 7.")),
    ]
    lane = await (await claude(add)).run("Add 1, 2 and 4.")

    assert lane.result == "It is 7."
    assert types(lane) == ["evaluate", "execute", "evaluate", "execute", "stop"]
    assert lane.sequence[0].reasoning == "First this."
    assert [api.told(n)[0]["content"] for n in (1, 2)] == ["3", "7"]
    assert lane.usage.output_tokens == 30
    assert lane.usage.cache_read_tokens > lane.usage.cache_write_tokens > 0
    assert (
        lane.usage.input_tokens == 9 + lane.usage.cache_read_tokens + lane.usage.cache_write_tokens
    )


async def test_context_history_and_instructions_reach_the_model_and_the_scope_does_not(api, claude):
    api.script = [DONE]
    await (await claude(add)).run(
        "Go {{ 1 + 1 }}.",
        context=["one fact", "{% another %}"],
        chat_history="User: earlier",
        extra_instructions="Answer in French.",
        scope={"tenant": "acme"},
    )

    (request,) = api.requests
    assert "Answer in French." in request["system"][0]["text"]
    for part in ("Go {{ 1 + 1 }}.", "one fact\n{% another %}", "User: earlier"):
        assert part in api.told()[0]["text"]
    assert "acme" not in json.dumps(request)


@pytest.mark.parametrize("arguments", [{"amount": 10}, '{"amount": 10'])
@pytest.mark.parametrize("stop", ["max_tokens", "schema_enforcement_failed"])
async def test_a_call_that_was_cut_short_does_not_run_even_if_it_parses(
    api, claude, arguments, stop
):
    act, ran = counted()
    api.script = [turn(use("act", arguments), stop=stop), turn(use("act", {"amount": 100})), DONE]
    await (await claude(act)).run("Go.")

    assert ran == [100]
    assert api.told(1)[0]["is_error"]
    assert "no call ran" in api.told(1)[0]["content"]


async def test_cut_replies_are_retried_only_twice(api, claude):
    api.script = lambda _: turn(text("Well, "), stop="max_tokens")
    error = await failing(await claude())

    assert len(api.requests) == 3
    assert error.details["reason"] == "cut"
    assert "max_tokens" in str(error)


@pytest.mark.parametrize("blocks", [(), (text(""),), (text(" \n"),), (thinking("Hm."),)])
async def test_an_empty_reply_is_not_a_success_and_is_not_sent_back(api, claude, blocks):
    api.script = lambda _: turn(*blocks)
    error = await failing(await claude())

    assert error.details["reason"] == "empty"
    assert {message["role"] for message in api.requests[-1]["messages"]} == {"user"}


@pytest.mark.parametrize(("result", "shown"), [("", '""'), (" ", '" "'), (None, "null")])
async def test_empty_text_beside_a_call_and_an_empty_result_are_not_sent_as_empty(
    api, claude, result, shown
):
    api.script = [turn(thinking("Hm."), text(""), use("act")), turn(text(""), use("act")), DONE]
    await (await claude(counted(result)[0])).run("Go.")

    assert api.told()[0]["content"] == shown


@pytest.mark.parametrize(
    ("stop", "reason"), [("refusal", "refused"), ("model_context_window_exceeded", "overflow")]
)
async def test_a_refusal_or_an_overflow_fails_the_lane_and_runs_nothing(api, claude, stop, reason):
    act, ran = counted()
    api.script = [turn(text("I"), use("act"), stop=stop)]
    error = await failing(await claude(act))

    assert (error.details["reason"], error.lane.result, ran) == (reason, None, [])


async def test_a_prompt_that_is_too_long_fails_with_that_reason(api, claude):
    small = "anthropic:claude-haiku-4-5"
    error = await failing(await claude(), context="word " * 200_000, model=small)

    assert error.details["reason"] == "overflow"
    assert api.refusals.pop() == "prompt is too long"


async def test_a_paused_turn_is_sent_back_and_a_stop_sequence_ends_one(api, claude):
    api.script = [turn(text("One,"), stop="pause_turn"), turn(text(" two."), stop="stop_sequence")]
    lane = await (await claude()).run("Go.")

    assert api.requests[1]["messages"][-1] == {"role": "assistant", "content": [text("One,")]}
    assert lane.result == "One, two."


async def test_an_unknown_stop_reason_is_named_and_runs_nothing(api, claude):
    act, ran = counted()
    api.script = [turn(use("act"), stop="something_new")]

    assert "something_new" in str(await failing(await claude(act)))
    assert not ran


async def test_thinking_goes_back_unchanged_and_in_order_also_after_a_resume(api, tmp_path):
    act, ran = counted()
    thought = (thinking("Première idée."), redacted(), text("So:"), thinking(""), use("act"))
    api.script = [turn(*thought), turn(thinking("Again."), text("Done."))]

    def node():
        return LaneNode("o://agent", tools=[tool(act, requires_approval=True)])

    async with Host(store=f"sqlite:///{tmp_path}/lanes.db") as host:
        lane = await (await host.start(node())).run("Go.")
    async with Host(store=f"sqlite:///{tmp_path}/lanes.db", adopt=False) as host:
        await host.start(node())
        await (await host.lanes.load(lane.id)).approve()
        assert (await host.lanes.resume(lane.id)).result == "Done."

    sent = api.requests[1]["messages"][1]["content"]
    assert [block["type"] for block in sent] == [block["type"] for block in thought]
    assert (sent[0]["thinking"], ran) == ("Première idée.", [0])


async def test_thinking_that_was_cut_short_is_not_sent_back(api, claude):
    api.script = [turn(thinking("I was about to", signed=False), stop="max_tokens"), DONE]
    assert (await (await claude()).run("Go.")).result == "Done."


async def test_a_follow_up_keeps_thinking_only_while_the_prefix_is_the_same(api, claude):
    api.script = lambda _: turn(thinking("Hm."), text("Done."))
    first = await (await claude(add)).run("One.")
    second = await first.follow_up("Two.")
    third = await second.follow_up("Three.", extra_instructions="Be brief.")
    await third.follow_up("Four.")

    thoughts = [json.dumps(request["messages"]).count('"signature"') for request in api.requests]
    assert thoughts == [0, 1, 0, 1]
    assert len(api.requests[-1]["messages"]) == 7
    assert second.usage.cache_read_tokens > 0


async def test_claude_can_follow_a_lane_of_another_model_whose_ids_it_would_refuse(api, claude):
    from olane.records import Reply, ToolCall

    odd = Reply(calls=(ToolCall("", "add", '{"a":1,"b":1}'), ToolCall("", "add", "[]")))
    first = await (await claude(add)).run("One.", model=ScriptedModel([odd, odd, "Two."]))
    api.script = [DONE]
    assert (await first.follow_up("Again.", model="anthropic")).result == "Done."


async def test_awkward_names_become_legal_distinct_and_stable_and_map_back(api, claude):
    names = ["a.b", "a_b", "a b", "x" * 90, "x" * 91, "größe", "read_result"]
    tools = [tool(lambda name=name: name, name=name, schema={}) for name in names]

    def call_them_all(request):
        offered = [each["name"] for each in request["tools"]][:-1]
        return DONE if len(request["messages"]) > 1 else turn(*map(use, offered))

    api.script = call_them_all
    await (await claude(*tools)).run("Go.")
    assert [block["content"] for block in api.told()] == names

    async with Host(store="memory:") as other:
        await (await other.start(LaneNode("o://agent", tools=tools[::-1]))).run("Go.")
    first, again = ([each["name"] for each in api.requests[n]["tools"]][:-1] for n in (0, -1))
    assert first == again[::-1]
    assert first[1] == "a_b"


async def test_schemas_that_the_api_would_refuse_are_offered_and_still_enforced(api, claude):
    schema = {
        "properties": {"año (a.D.)": {"type": "integer"}, "id": {"type": "string"}},
        "oneOf": [{"required": ["año (a.D.)"]}, {"required": ["id"]}],
    }
    api.script = [turn(use("find", {"año (a.D.)": 1999}), use("find")), DONE]
    await (await claude(tool(lambda **given: given, name="find", schema=schema))).run("Go.")

    assert [block.get("is_error") for block in api.told()] == [None, True]
    (pattern,) = api.requests[0]["tools"][0]["input_schema"]["patternProperties"]
    assert re.search(pattern, "año (a.D.)")


async def test_mistakes_go_back_to_the_model_and_falsy_arguments_are_values(api, claude):
    def note(count: int, label: str, flag: bool):
        return [count, label, flag]

    good = {"count": 0, "label": "", "flag": False}
    calls = [
        use("nite"),
        use("note", {"count": 1}),
        use("note", good | {"count": "1"}),
        use("note", good),
    ]
    api.script = [turn(*calls), DONE]
    await (await claude(note)).run("Go.")

    invented, omitted, mistyped, falsy = (block["content"] for block in api.told())
    assert "Did you mean note?" in invented
    assert "'label' is missing" in omitted
    assert mistyped == "note(): 'count' must be an integer, got \"1\"."
    assert falsy == '[0,"",false]'


async def test_a_result_of_two_megabytes_is_stored_whole_and_can_be_paged(api, claude):
    whole = "".join(f"{number:07} " for number in range(250_000))

    def page(request):
        last = request["messages"][-1]["content"][0].get("content", "")
        more = re.search(r'call="(.+)" and offset=(\d+)', last)
        if len(request["messages"]) == 1:
            return turn(use("act"))
        if len(request["messages"]) == 3:
            return turn(use("read_result", {"call": more[1], "offset": int(more[2])}))
        return turn(use("read_result", {"call": "act", "offset": len(whole) - 8})) if more else DONE

    api.script = page
    lane = await (await claude(counted(whole)[0])).run("Go.")

    first, second, last = (api.told(n)[0]["content"].partition("\n\n[")[0] for n in (1, 2, 3))
    assert whole.startswith(first + second)
    assert 1000 < len(first) < 50_000
    assert last == "0249999 "
    assert lane.sequence[1].result == [whole]


@pytest.mark.parametrize(
    ("turns", "calls", "letter"), [(100, 1, "x"), (1, 100, "x"), (40, 1, "語")]
)
async def test_a_hundred_results_of_twenty_kilobytes_fit_the_context(
    api, claude, turns, calls, letter
):
    api.script = [turn(*[use("act")] * calls)] * turns + [DONE]
    node = await claude(counted(letter * 20_000)[0])
    lane = await node.run("Go.", max_cycles=300, model="anthropic:claude-haiku-4-5")

    assert lane.result == "Done."
    results = [result for step in lane.sequence if step.type == "execute" for result in step.result]
    assert results == [letter * 20_000] * turns * calls


def _cycle():
    held = []
    held.append(held)
    return held


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (datetime.datetime(2027, 1, 2, 3, 4, tzinfo=datetime.UTC), "2027-01-02T03:04:00Z"),
        (Decimal("1.10"), "1.10"),
        (b"\x00\xff", '{"file":"file","media_type":"application/octet-stream","size":2,'),
        ({3, 10, 2}, "[2,3,10]"),
        ([float("nan")], '["NaN"]'),
        (2**70, "1180591620717411303424"),
        ("lone \ud800", "lone \\ud800"),
        ({1: "a"}, '{"1":"a"}'),
        (_cycle(), "act() ran, and must not be called again"),
        (object(), "act() ran, and must not be called again"),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_odd_results_are_converted_or_refused_and_the_tool_runs_once(
    api, claude, value, shown
):
    act, ran = counted(value)
    api.script = [turn(use("act")), DONE]
    await (await claude(act)).run("Go \udc80.")

    assert api.told()[0]["content"].startswith(shown)
    assert len(ran) == 1


async def test_a_model_that_repeats_a_failing_call_is_told_early_and_then_stopped(api, claude):
    def broken():
        raise ConnectionError("the warehouse is down")

    api.script = lambda _: turn(use("broken"))
    error = await failing(await claude(broken))

    assert "failed 2 times" in api.told(2)[0]["content"]
    assert error.details["reason"] == "repeated_failure"
    assert "the warehouse is down" in str(error)
    assert error.lane.cycles == 8


async def test_a_lane_cancelled_in_its_second_call_starts_no_third_and_can_be_continued(
    api, claude
):
    (act, ran), gate = counted(), Gate()
    api.script = [
        turn(
            thinking("Three."), use("act", {"amount": 1}), use("block"), use("act", {"amount": 3})
        ),
        DONE,
    ]
    lane = await (await claude(act, gate.tool)).submit("Go.")
    await gate.entered.wait()
    stored = lane.cancel()

    assert lane.status == "cancelled"
    await stored
    assert (await lane.follow_up("Go on.")).result == "Done."
    done, cut, never = (block["content"] for block in api.requests[1]["messages"][2]["content"])
    assert (ran, done) == ([1], "ok")
    assert "may have taken effect" in cut
    assert "did not run" in never


async def test_a_lane_cancelled_during_streamed_text_can_be_continued(api, claude):
    api.script = [turn(text("Once upon"), fault="hang"), DONE]
    lane = await (await claude()).submit("Tell a story.")
    async for event in lane:
        if event.type == "delta":
            lane.cancel()

    assert (lane.status, event.data.status) == ("cancelled", "cancelled")
    assert (await lane.follow_up("Shorter.")).result == "Done."


async def test_passing_faults_are_retried_with_no_doubled_text_or_call(api, claude):
    act, ran = counted()
    reply = (text("Working on it."), use("act"))
    api.script = [
        failure(429, "rate_limit_error"),
        turn(*reply, fault="drop"),
        failure(529, "overloaded_error"),
        turn(*reply),
        turn(text("Do"), fault="end"),
        turn(text("Don"), fault="error"),
        DONE,
    ]
    lane, typed, replies = await (await claude(act)).submit("Go."), "", []
    async for event in lane:
        if event.type == "delta":
            typed = "" if event.data.reset else typed + event.data.text
        elif event.type == "reply":
            replies.append(typed)
            typed = ""

    assert replies == ["Working on it.", "Done."]
    assert (len(ran), lane.cycles) == (1, 3)


async def test_an_overload_and_a_rate_limit_make_the_lane_wait(api, claude):
    node = await claude()
    api.script = lambda _: failure(529, "overloaded_error")
    lane = await node.submit("Go.")
    await until(lambda: lane.waiting_on)
    assert [wait.kind for wait in lane.waiting_on] == ["model"]
    assert "overloaded_error (529)" in lane.waiting_on[0].question
    await lane.cancel()

    api.requests.clear()
    api.script = lambda _: failure(429, "rate_limit_error", retry_after="7200")
    lane = await node.run("Go.")
    assert lane.waiting_on[0].until - lane.state.created == pytest.approx(7_200_000, abs=60_000)
    assert len(api.requests) == 1


@pytest.mark.parametrize(
    "key", ["sk-ant-wrong-9876543210", "sk-ant-wrong-9876543210é", "sk-ant\n9876543210"]
)
async def test_a_wrong_key_fails_at_once_and_is_named_nowhere(api, key, caplog, tmp_path):
    caplog.set_level(logging.INFO)
    async with (
        anthropic.AsyncAnthropic(api_key=key) as client,
        Host(model=AnthropicModel(client=client), store=f"sqlite:///{tmp_path}/lanes.db") as host,
    ):
        error = await failing(await host.start(LaneNode("o://agent")))

    assert error.code == ErrorCode.INVALID_CREDENTIALS
    assert "key" in str(error)
    assert len(api.requests) <= 1
    assert "9876543210" not in f"{error} {error.__cause__} {caplog.text}"
    assert b"9876543210" not in (tmp_path / "lanes.db").read_bytes()


async def test_a_key_with_a_stray_line_end_works(api, claude, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", f"{KEY}\r\n")
    api.script = [DONE]
    assert (await (await claude()).run("Go.")).result == "Done."


async def test_a_missing_key_is_named(api, claude, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    error = await failing(await claude(), model="anthropic")
    assert "Set ANTHROPIC_API_KEY" in str(error)


async def test_a_server_that_is_down_is_retried_until_it_is_cancelled(api, claude, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
        resets = []
        lane = await (await claude()).submit(
            "Go.", on_chunk=lambda e: e.type == "delta" and resets.append(e)
        )
        await until(lambda: resets)
        await lane.cancel()
    assert resets[0].data.reset


async def test_settings_go_into_the_request_and_a_typed_result_forces_no_tool(api):
    model = AnthropicModel("claude-opus-5-6", max_tokens=500, thinking={"type": "adaptive"})
    api.script = [turn(text("Two and three.")), turn(use("final_answer", {"value": [2, 3]}))]
    async with Host(model=model, store="memory:") as host:
        lane = await (await host.start(LaneNode("o://agent"))).run("Primes?", output=list[int])

    assert lane.result == [2, 3]
    assert (api.requests[0]["max_tokens"], api.requests[0]["model"]) == (500, "claude-opus-5-6")


async def test_one_model_object_serves_run_after_run_on_new_event_loops(api):
    import olane

    api.script, model = lambda _: DONE, AnthropicModel()
    for _ in range(2):
        assert (await asyncio.to_thread(olane.run, "Go.", model=model)).result == "Done."


@pytest.mark.outside
async def test_every_distinct_bfcl_tool_is_offered_under_a_legal_distinct_name(api, monkeypatch):
    import catalogue

    monkeypatch.setattr("fake_anthropic.CONTEXT_TOKENS", 10**7)
    api.script = [DONE]
    async with Host(store="memory:", model=AnthropicModel(context_tokens=10**7)) as host:
        found, agent = await catalogue.start(host), await host.start(LaneNode("o://agent"))
        lane = await agent.run("Go.", enabled_capability_types=["evaluate", "execute"])

    offered = {(spec.address, spec.method) for spec in lane.state.setup.tools if spec.address}
    assert len(offered) == len(found) == len(api.requests[0]["tools"]) - 1 > 3400
