"""A lane's life, its options and its record."""

import asyncio
import dataclasses
import gc
import threading
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import dag_cbor
import pytest
from multiformats import CID, multihash

import olane
from helpers import Gate, add, adding, answers, types, until
from olane import (
    BudgetError,
    Call,
    CapabilityResult,
    Host,
    LaneContext,
    LaneFailedError,
    LaneNode,
    Limits,
    MaxCyclesError,
    Node,
    OlaneError,
    StoreError,
    tool,
)
from olane.kit import to_json
from olane.records import Reply, ToolCall, Usage
from olane.testing import FunctionModel, ScriptedModel


async def test_a_lane_passes_through_its_statuses_and_records_each_cycle(play):
    lane = await play([*adding(2), "It is 2."], [add])

    statuses = [event.data.status async for event in lane if event.type == "status"]
    assert statuses == ["preflight", "running", "postflight", "completed"]
    assert types(lane) == ["evaluate", "execute", "evaluate", "execute", "stop"]
    assert (lane.result, lane.cycles, lane.error, uuid.UUID(lane.id).version) == (
        "It is 2.",
        5,
        None,
        4,
    )
    assert [step.result for step in lane.sequence] == [None, [1], None, [2], "It is 2."]
    assert "[Cycle 2 Begin]\nCycle Intent: Do it.\nCycle Result: {" in lane.agent_history
    assert lane.agent_history.endswith("[Cycle 5 End]")
    assert '  4  execute   add {"a":1,"b":1} -> 2' in lane.get_execution_trace()


async def test_independent_libraries_agree_on_every_block_and_link(host, play):
    lane, previous = await play([*adding(1), "Done."], [add]), None

    for cid, data in await host.store.read(lane.id):
        fields = dag_cbor.decode(data)
        assert (fields["prev"], dag_cbor.encode(fields)) == (previous, data)
        previous = CID("base32", 1, "dag-cbor", multihash.digest(data, "sha2-256"))
        assert bytes(previous) == cid
    assert lane.to_cid() == previous
    assert str(lane.to_cid()) == lane.cid
    assert lane.cid.startswith("bafyrei")


async def test_two_runs_of_one_intent_are_two_records(host):
    node = await host.start(LaneNode("o://agent"))
    first, second = await node.run("Same."), await node.run("Same.")

    assert first.cid != second.cid
    assert [info.cid for info in await host.lanes.list()] == [second.cid, first.cid]


async def test_the_history_is_stored_before_the_lane_ends(host):
    gate = Gate()
    node = await host.start(LaneNode("o://agent", tools=[add, gate.tool]))
    lane = await node.submit("Go.", model=ScriptedModel([*adding(1), [("block", {})]]))
    await gate.entered.wait()

    stored = await host.lanes.replay(lane.id)
    assert (stored.status, types(stored)) == ("running", ["evaluate", "execute", "evaluate"])
    await lane.cancel()


async def test_a_failure_to_store_reaches_the_caller_and_starts_no_call(host, play, monkeypatch):
    gate, append = Gate(), host.store.append

    def full(batch):
        if batch.position:
            raise OSError("No space left on device")
        append(batch)

    monkeypatch.setattr(host.store, "append", full)
    with pytest.raises(StoreError, match="No space left"):
        await play([[("block", {})]], [gate.tool])
    assert (gate.calls, host.lanes.stale_lanes[0].status) == (0, "running")


async def test_replay_returns_the_record_and_runs_nothing(host):
    gate = Gate()
    gate.opened.set()
    node = await host.start(LaneNode("o://agent", tools=[gate.tool]))
    lane = await node.run("Go.", model=ScriptedModel([[("block", {})], "Through."]))

    replayed = await host.use("o://agent", "replay", {"cid": lane.cid})
    assert [replayed[key] for key in ("result", "error", "cycles", "cid")] == [
        "Through.",
        None,
        3,
        lane.cid,
    ]
    assert (await lane.replay(lane.cid)).result == "Through."
    assert gate.calls == 1


@pytest.mark.parametrize("limit", [1, 2, 3, 4])
async def test_a_lane_that_uses_all_its_cycles_fails_and_keeps_its_history(host, play, limit):
    with pytest.raises(MaxCyclesError, match="reached max iterations") as caught:
        await play([*adding(2), "Too late."], [add], max_cycles=limit)

    lane = await host.lanes.replay(caught.value.lane.cid)
    assert (lane.status, lane.cycles, lane.result) == ("failed", limit, None)
    assert all(call.result for call in lane.state.calls.values())


async def test_the_limit_is_the_lane_s_own_or_else_the_environment_s_or_else_twenty(
    play, monkeypatch
):
    assert (await play(["Done."])).max_cycles == 20
    monkeypatch.setenv("MAX_CYCLES", " 30\r")
    assert (await play(["Done."])).max_cycles == 30
    assert (await play([*adding(2), "Just."], [add], max_cycles=5)).result == "Just."
    monkeypatch.setenv("MAX_CYCLES", "many")
    with pytest.raises(OlaneError, match=r"MAX_CYCLES must be .* 'many'"):
        await play(["Done."])


async def test_a_token_budget_stops_the_lane_before_its_next_call(play):
    gate = Gate()
    costly = Reply(calls=(ToolCall("1", "block", "{}"),), usage=Usage(90, 20))
    with pytest.raises(BudgetError, match="110 tokens") as caught:
        await play([costly], [gate.tool], token_budget=100)

    assert (gate.calls, caught.value.lane.usage) == (0, Usage(90, 20))
    assert (
        await play([Reply("Paid for.", usage=Usage(90, 20))], token_budget=100)
    ).result == "Paid for."


async def test_a_time_budget_stops_a_call_that_is_running(play):
    with pytest.raises(BudgetError, match="time_budget") as caught:
        await play([[("block", {})]], [Gate().tool], time_budget=0.05)
    assert caught.value.lane.status == "failed"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_cycles": 0}, "max_cycles must be a number above 0"),
        ({"max_cycles": "5"}, "max_cycles must be of type int"),
        ({"time_budget": float("nan")}, "time_budget must be a number above 0"),
        ({"reach": "o://shop"}, "reach must be of type list"),
        ({"context": {"a": 1}}, "context must be of type str"),
        ({"id": "a b"}, "cannot be a lane's id"),
        ({"scope": object()}, "scope must be JSON"),
        ({"output": threading.Thread}, "output cannot be"),
        ({"stream_to": "o://nobody"}, "No node at o://nobody"),
        ({"intent": " "}, "The intent must be text"),
        ({"enabled_capability_types": ["evaluate", "exec"]}, "Did you mean execute?"),
        ({"enabled_capability_types": ["execute"]}, "starts with the capability 'evaluate'"),
        ({"max_cycle": 5}, "Did you mean max_cycles?"),
    ],
)
async def test_a_bad_option_is_named_and_no_lane_is_made(host, play, options, message):
    with pytest.raises((OlaneError, TypeError)) as caught:
        await play(["Done."], **options)
    assert message in str(caught.value)
    assert not await host.lanes.list()


async def test_the_input_may_reach_its_limit_and_not_pass_it():
    async with Host(
        store="memory:", model=ScriptedModel(["Done."]), limits=Limits(input_bytes=10)
    ) as host:
        node = await host.start(LaneNode("o://agent"))
        await node.run("12345", context="67890")
        with pytest.raises(OlaneError, match=r"Limits\.input_bytes"):
            await node.run("12345", context="67890!")


async def test_a_lane_context_gathers_entries(play):
    context = LaneContext()
    context.add_all(["[Rules]", "- USD"])
    context.add("[End]")
    lane = await play(["Done."], context=context)
    assert "[Rules]\n- USD\n[End]" in lane.state.conversation.messages[0].text


async def test_the_intent_method_returns_the_outcome_of_a_lane(host):
    await host.start(LaneNode("o://agent"))
    data = await host.use("o://agent", "intent", {"intent": "Go.", "context": "Earlier."})

    assert [data[key] for key in ("result", "summary", "error", "cycles")] == [
        "Done.",
        "Done.",
        None,
        1,
    ]
    assert [step["type"] for step in data["sequence"]] == ["stop"]
    assert (await host.lanes.load(data["cid"])).state.start.context == "Earlier."


async def test_read_only_neighbours_run_side_by_side_and_never_overtake_a_side_effect(play):
    seen, together = [], asyncio.Barrier(2)

    @tool(read_only=True)
    async def read(n: int):
        await together.wait()
        await asyncio.sleep(0.01 * (n % 2))
        seen.append(f"read {n}")
        return n

    async def write(n: int):
        await asyncio.sleep(0.01 * (n % 2))
        seen.append(f"write {n}")
        return n

    names = ["read", "read", "write", "write", "read", "read"]
    lane = await play(
        [[(name, {"n": n}) for n, name in enumerate(names, 1)], "Done."], [read, write]
    )

    assert seen == ["read 2", "read 1", "write 3", "write 4", "read 6", "read 5"]
    assert answers(lane) == list("123456")
    assert lane.sequence[1].result == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "arguments", ["", "{", "[]", '{"a": NaN, "b": 1}', '{"a": "\\ud800"}', "[" * 5000]
)
async def test_malformed_arguments_are_an_error_for_the_model(play, arguments):
    lane = await play([Reply(calls=(ToolCall("1", "add", arguments),)), "Sorry."], [add])
    assert answers(lane)[0].startswith("add(): ")


async def test_a_failure_between_side_effects_that_work_is_not_a_repetition(play):
    def check():
        raise AssertionError("still red")

    script = [[("check", {})], [("edit", {})]] * 5
    lane = await play(
        [*script, "Gave up."], [check, tool(lambda: "ok", name="edit")], max_cycles=30
    )
    assert set(answers(lane)) == {"AssertionError: still red", "ok"}


@dataclasses.dataclass
class Invoice:
    number: str
    cents: int


async def test_a_typed_result_is_an_instance_and_a_wrong_one_goes_back_to_the_model(host, play):
    early = [("add", {"a": 1, "b": 1}), ("final_answer", {"number": "A", "cents": 0})]
    wrong, right = ([("final_answer", {"number": "A", "cents": cents})] for cents in ("2", 2))
    lane = await play([early, "Two cents.", wrong, right], [add], output=Invoice)

    assert lane.result == Invoice("A", 2)
    assert "alone" in answers(lane)[1]
    assert "'cents' must be an integer" in answers(lane)[2]
    assert (await host.lanes.replay(lane.cid)).result == {"number": "A", "cents": 2}


async def test_a_model_that_never_gives_the_typed_result_fails_the_lane(play):
    with pytest.raises(LaneFailedError, match="form of the output"):
        await play(["No."] * 3, output=Invoice)


@pytest.mark.parametrize(
    ("output", "value"), [(bool, False), (int | None, None), ({"type": "array"}, [])]
)
async def test_a_falsy_typed_result_is_a_result(play, output, value):
    lane = await play([[("final_answer", {"value": value})]], output=output)
    assert (lane.status, lane.result) == ("completed", value)


async def test_a_follow_up_is_a_new_lane_that_sees_the_conversation_and_keeps_the_rules(tmp_path):
    def count(conversation):
        return f"{len(conversation.messages)} {'Be brief.' in conversation.system}"

    given = {"model": FunctionModel(count), "store": f"sqlite:///{tmp_path}/lanes.db"}
    first = olane.run("One.", extra_instructions="Be brief.", max_cycles=7, scope="acme", **given)
    async with Host(**given) as host:
        node = await host.start(LaneNode("o://agent"))
        second = await node.run("Two.", previous=first.cid)
        third = await second.follow_up("Three.")
        with pytest.raises(OlaneError, match="No lane"):
            await node.run("Four.", previous=third, scope="other")
        assert (await host.lanes.load(first.id)).cid == first.cid

    assert [lane.result for lane in (first, second, third)] == ["1 True", "3 True", "5 True"]
    assert (third.max_cycles, third.scope, third.info.previous, third.cycles) == (
        7,
        "acme",
        second.cid,
        1,
    )


async def test_a_follow_up_can_page_through_an_earlier_lane_s_result(play):
    script = [[("big", {})], "Big.", [("read_result", {"call": "1.1", "offset": 99_997})], "Read."]
    first = await play(script, [tool(lambda: "x" * 99_997 + "end", name="big")])
    assert answers(await first.follow_up("How does it end?"))[0].startswith("end\n")


async def test_a_tool_can_cancel_its_own_lane_from_the_loop_or_from_its_thread(play):
    def quit_now(call: Call):
        call.lane.cancel()

    async def quit_later(call: Call):
        call.lane.cancel()

    for quit in (quit_now, quit_later):
        gate = Gate()
        lane = await play([[(quit.__name__, {}), ("block", {})]], [quit, gate.tool])
        assert (lane.status, lane.result, gate.calls) == ("cancelled", None, 0)


async def test_a_tool_that_swallows_the_cancellation_changes_nothing(host):
    entered, gate = asyncio.Event(), Gate()

    async def stubborn():
        entered.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "carried on"

    node = await host.start(LaneNode("o://agent", tools=[stubborn, gate.tool]))
    lane = await node.submit("Go.", model=ScriptedModel([[("stubborn", {}), ("block", {})]]))
    await entered.wait()
    await lane.cancel()
    assert (gate.calls, (await host.lanes.replay(lane.id)).state) == (0, lane.state)


async def test_cancelling_run_cancels_the_lane_and_cancelling_wait_does_not(host):
    gate = Gate()
    node = await host.start(LaneNode("o://agent", tools=[gate.tool]))
    model = ScriptedModel([[("block", {})], "Done."])
    detached = await node.submit("Go.", model=model)
    tasks = [asyncio.create_task(each) for each in (node.run("Go.", model=model), detached.wait())]
    await until(lambda: gate.calls == 2)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    gate.opened.set()

    assert (await detached.wait()).status == "completed"
    assert {lane.status for lane in host.lanes.lanes} == {"completed", "cancelled"}
    await detached.cancel()
    assert detached.status == "completed"


async def test_the_manager_tracks_creates_cancels_and_cleans(host):
    node, manager = await host.start(LaneNode("o://agent")), host.lanes
    one, two, three = [
        await manager.create_lane("Go.", node, caller="o://me", request_id=7) for _ in range(3)
    ]
    assert (one.status, manager.active_lanes, manager.max_lanes) == (
        "pending",
        [one, two, three],
        100,
    )

    one.add_sequence(CapabilityResult("execute", {"rows": 3}))
    await one.store()
    assert (await one.execute()).result == "Done."
    assert types(one) == ["execute", "stop"]
    assert '{"rows":3}' in one.state.conversation.messages[1].text
    await manager.cancel_lane(two)
    assert (manager.stale_lanes, manager.get_lane(three.id)) == ([one, two], three)

    manager.clean_lanes()
    assert (manager.lanes, manager.get_lane(one.id)) == ([three], None)
    await manager.teardown()
    assert (three.status, manager.lanes) == ("cancelled", [])


async def test_lanes_over_the_limit_stay_pending_until_there_is_room():
    gate = Gate()
    async with Host(
        store="memory:", model=ScriptedModel([[("block", {})], "Done."]), max_lanes=2
    ) as host:
        node = await host.start(LaneNode("o://agent", tools=[gate.tool]))
        lanes = [await node.submit("Go.") for _ in range(5)]
        await until(lambda: gate.calls == 2)
        assert [lane.status for lane in lanes] == ["running"] * 2 + ["pending"] * 3

        await lanes[2].cancel()
        gate.opened.set()
        assert [(await lane.wait()).status for lane in lanes].count("completed") == gate.calls == 4


async def test_a_host_lets_go_of_finished_lanes(host):
    node = await host.start(LaneNode("o://agent"))
    first = weakref.ref(await node.run("Go."))
    for _ in range(100):
        await node.run("Go.")
    gc.collect()
    assert first() is None


async def test_blocked_synchronous_tools_do_not_hold_up_other_lanes(host):
    blocked, release = threading.Semaphore(0), threading.Event()

    def block():
        blocked.release()
        release.wait(60)

    node = await host.start(
        LaneNode("o://agent", tools=[block, tool(lambda: "quick", name="quick")])
    )
    slow = [
        await node.submit("Go.", model=ScriptedModel([[("block", {})], "Done."])) for _ in range(50)
    ]
    for _ in slow:
        await until(lambda: blocked.acquire(blocking=False))

    assert answers(await node.run("Go.", model=ScriptedModel([[("quick", {})], "Done."]))) == [
        "quick"
    ]
    assert {lane.status for lane in slow} == {"running"}
    release.set()
    assert {(await lane.wait()).status for lane in slow} == {"completed"}


def test_run_works_twice_in_threads_and_inside_a_running_loop(olane_home):
    def once():
        model = ScriptedModel([[("add", {"a": 1, "b": 2})], "It is 3."])
        return olane.run("1 + 2?", tools=[Node("o://maths", tools=[add])], model=model).result

    async def in_a_notebook():
        return once()

    with ThreadPoolExecutor(3) as threads:
        results = [each.result() for each in [threads.submit(once) for _ in range(3)]]
    assert [*results, once(), once(), asyncio.run(in_a_notebook())] == ["It is 3."] * 6
    assert (
        olane_home.stat().st_mode & 0o077 == (olane_home / "lanes.db").stat().st_mode & 0o077 == 0
    )


def test_without_a_model_the_error_names_both_ways(monkeypatch):
    monkeypatch.setattr("olane.plugins.models.local.find_spec", lambda name: None)
    with pytest.raises(OlaneError, match=r"ANTHROPIC_API_KEY.*\[local\]"):
        olane.run("Go.")
    monkeypatch.setenv("OLANE_MODEL", "antropic:x")
    with pytest.raises(OlaneError, match="Did you mean anthropic"):
        olane.run("Go.")


async def test_a_base_exception_in_a_tool_fails_the_lane(play):
    async def check():
        pytest.fail("Not so.")

    with pytest.raises(LaneFailedError, match="Not so"):
        await play([[("check", {})], "Done."], [check])


async def test_a_typed_result_is_checked_after_a_restart():
    turns = [[("final_answer", {"value": value})] for value in ("next Tuesday", "2030-01-02")]
    model = ScriptedModel([[("gated", {})], *turns])
    gated = tool(lambda: 1, name="gated", requires_approval=True)
    async with Host(model=model) as host:
        lane = await (await host.start(LaneNode("o://a", tools=[gated]))).run("When?", output=date)
    async with Host(model=model) as host:
        await host.start(LaneNode("o://a", tools=[gated]))
        lane = await host.lanes.load(lane.id)
        await lane.approve()
        assert (await lane.wait()).result == "2030-01-02"


async def test_a_summary_keeps_the_context_of_the_whole_conversation(host):
    seen = []

    def turn(conversation):
        seen.append("summary" if conversation.aside else "RULE" in str(conversation.messages))
        return "In short." if conversation.aside else "word " * 400

    model = FunctionModel(turn)
    model.context_tokens = 2000
    lane = await (await host.start(LaneNode("o://a"))).run("Hello.", context="RULE", model=model)
    for _ in range(5):
        lane = await lane.follow_up("More.")
    assert set(seen) == {True, "summary"}


async def test_a_context_that_nearly_fills_the_window_is_not_summarised_in_vain(play):
    lane = await play([adding(1)[0], "Done."], [add], context="word " * 98_000)
    assert types(lane) == ["evaluate", "execute", "stop"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"usage": Usage(10.0)}, "whole numbers"),
        ({"usage": Usage(True)}, "whole numbers"),
        ({"native": {"a": 1}}, "are strings"),
        ({"stop": "end_turn"}, "got 'end_turn'"),
    ],
)
async def test_a_reply_that_could_not_be_read_back_is_refused_by_name(host, play, fields, cause):
    with pytest.raises(LaneFailedError, match=cause) as failed:
        await play([Reply("Done.", **fields)])
    assert (await host.lanes.replay(failed.value.lane.id)).status == "failed"


async def test_a_request_id_is_no_boolean_and_usage_keeps_its_zeros_as_json(play):
    with pytest.raises(OlaneError, match="request_id must be"):
        await play(["Done."], request_id=True)
    assert '"output_tokens":0' in to_json((await play(["Done."])).usage)
