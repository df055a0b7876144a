"""Reruns, recordings, crash tests and schedules of workflows, threads, forks and files."""

import asyncio
from datetime import timedelta

import pytest
from applications_support import PDF, PNG, Bank, Parrot, running
from plugins_support import LOCATE, SCRIPTS, Store, nodes

from helpers import until
from olane import Call, File, LaneFailedError, LaneNode, OlaneError, tool, workflow
from olane.plugins.archive import export_lane
from olane.plugins.policy import PatternPolicy
from olane.plugins.rerun import rerun
from olane.plugins.schedules import schedule, schedule_workflow, schedules
from olane.testing import CrashTestError, check_recording, crash_test

A17 = {"order": "A17"}
DAY = timedelta(days=1)


@pytest.fixture
async def host():
    async with running("memory:", *nodes(), adopt=True) as host:
        yield host


@pytest.fixture
def store(host):
    return host.nodes["o://store"]


@pytest.fixture
def record(host, tmp_path):
    async def record(lane):
        await export_lane(host, lane.id, tmp_path / "lane.car")
        return tmp_path / "lane.car"

    return record


def methods(calls):
    return [call.method for call in calls]


async def agree(call):
    return True


async def test_a_rerun_has_no_model_and_is_no_turn_of_the_thread(host, store):
    lane = await store.run("price", thread="t")
    again = await rerun(host, lane.id)
    assert (again.lane.state.start.workflow, again.lane.state.model) == ("rerun", "")
    assert (await host.lanes.latest("t")).id == lane.id


async def test_a_workflow_that_follows_a_lane_does_not_need_that_ones_model(store_url):
    async with running(store_url, *nodes()) as host:
        lane = await host.lanes.run("price", "o://store", model=Parrot("gone", **SCRIPTS))
    async with running(store_url, *nodes()) as host:
        assert methods((await rerun(host, lane.id)).matched) == ["price"]
        later = await host.lanes.run_workflow("o://store", "settle", A17, previous=lane.id)
        assert later.status == "completed"


@pytest.mark.parametrize("as_a_tool", [False, True])
async def test_a_workflows_calls_are_rerun_in_its_place(host, store, as_a_tool):
    lane = await (
        store.run("order") if as_a_tool else host.lanes.run_workflow(store, "settle", A17)
    )
    again = await rerun(host, lane.id)
    assert (methods(again.matched), methods(again.skipped)) == (["price", "stock"], ["pay"])
    store.cents = 600
    assert "price() at o://store, gave 600, not 500" in str((await rerun(host, lane.id)).difference)
    assert store.bank.paid == [500]


async def test_a_forks_rerun_has_only_the_calls_that_it_made(host, store):
    store.is_down = True
    with pytest.raises(LaneFailedError) as failed:
        await host.lanes.run_workflow(store, "settle", A17)
    store.is_down = False
    again = await rerun(host, (await failed.value.lane.fork()).id, confirm=agree)
    assert (methods(again.matched), store.bank.paid) == (["stock"], [500])


async def test_a_rerun_makes_the_calls_after_a_handoff_and_none_of_a_clients(host, store):
    again = await rerun(host, (await store.run("money")).id)
    assert (methods(again.matched), methods(again.skipped)) == (["owed"], ["pay"])
    lane = await store.run("where", client_tools=[LOCATE])
    await lane.resolve(result="Oslo")
    again = await rerun(host, (await lane.wait()).id, confirm=agree)
    assert (again.matched, again.difference) == ([], None)


async def test_a_rerun_compares_files_by_their_content(host, store):
    lane = await store.run("look", files=[File(PDF, "a.pdf")])
    assert methods((await rerun(host, lane.id)).matched) == ["scan", "raw", "sizes"]
    store.image = PNG.upper()
    difference = (await rerun(host, lane.id)).difference
    assert (difference.call.method, "base64" in str(difference)) == ("scan", False)


async def test_a_tool_that_now_spawns_reaches_no_model_in_a_rerun(store_url):
    spawns = []

    @tool(read_only=True, name="price")
    async def price(order: str, call: Call) -> str:
        return (await call.spawn("think")).error if spawns else "5"

    model = Parrot(**SCRIPTS)
    async with running(store_url, LaneNode("o://a", tools=[price], model=model)) as host:
        lane = await host.lanes.run("price", "o://a")
        spawns.append(True)
        assert "calls no model" in str((await rerun(host, lane.id)).difference)
    assert len(model.requests) == 2


async def test_a_recorded_workflow_gets_its_times_and_names_the_call_that_differs(
    host, store, record
):
    lane = await host.lanes.run_workflow(store, "settle", A17)
    path = await record(lane)
    await asyncio.sleep(0.01)
    assert (await check_recording(path, tools=nodes())).result == lane.result
    changed = nodes()
    changed[0].cents = 600
    with pytest.raises(AssertionError, match=r"price\(\), gave 600, not 500"):
        await check_recording(path, tools=changed)


@pytest.mark.parametrize("answers", [True, False])
async def test_a_recorded_race_has_the_same_winner(host, store, record, answers):
    lane = await host.lanes.run_workflow(store, "in_time")
    if answers:
        await lane.answer("yes")
    async for _ in lane.events(through_waits=True):
        pass
    await asyncio.sleep(0.5 * answers)
    assert (await check_recording(await record(lane), tools=nodes())).result == lane.result


async def test_a_recorded_thread_has_its_history_files_client_tools_and_handoff(store, record):
    history = [{"role": "user", "content": "hi", "files": [File(PNG, "old.png")]}]
    history += [{"role": "assistant", "content": "hello"}]
    await store.run("look", thread="t", files=[File(PDF, "a.pdf")], chat_history=history)
    lane = await store.run("where", thread="t", client_tools=[LOCATE])
    await lane.resolve(result="Oslo")
    await lane.wait()
    path = await record(await store.run("money", thread="t"))
    today = nodes()
    lane = await check_recording(path, tools=today)
    assert (lane.result, lane.thread, today[0].bank.paid) == ("billing: money", "t", [7])
    changed = nodes()
    changed[0].image = PNG.upper()
    with pytest.raises(AssertionError, match=r"scan\(\), gave"):
        await check_recording(path, tools=changed)


async def test_a_recorded_turn_that_was_written_past_is_passed_again(store, record):
    await store.run("refund", thread="t")
    today = nodes()
    lane = await check_recording(await record(await store.run("price", thread="t")), tools=today)
    assert (lane.result, today[0].bank.paid) == ("store: price", [])


async def test_a_recorded_fork_repeats_no_call_of_its_source(store, record):
    fork = await (await store.run("order")).fork()
    today = nodes()
    assert (await check_recording(await record(fork), tools=today)).state.start.fork_of
    assert today[0].bank.paid == [500]


async def locate(bank, lane, wait):
    if wait.kind == "result":
        await lane.resolve(wait.call, result="Oslo")


@pytest.mark.parametrize(
    ("options", "paid"),
    [
        ({"workflow": "settle", "params": A17}, [500]),
        ({"workflow": "give_back"}, [500]),
        ({"intent": "money", "thread": "t"}, [7]),
        ({"intent": "look", "files": [File(PDF, "a.pdf")]}, []),
        ({"intent": "where", "client_tools": [LOCATE], "answer": locate}, []),
    ],
)
async def test_a_crash_test_passes_for_sound_code(options, paid):
    def check(bank, lane):
        assert (lane.status, bank.paid) == ("completed", paid)

    report = await crash_test(setup=Bank, nodes=nodes, check=check, **options)
    assert (len(report.checked) > 5, report.unresolved) == (True, ())


async def test_a_crash_test_gives_back_the_file_of_a_side_effect_that_was_not_recorded():
    def printer(printed):
        @tool
        async def print_label() -> File:
            printed.append("label")
            return File(PDF, "label.pdf")

        @workflow
        async def ship(call: Call) -> int:
            return len((await call.tool(print_label)).data)

        return LaneNode("o://post", tools=[print_label, ship])

    def check(printed, lane):
        assert (printed, lane.result) == (["label"], len(PDF))

    assert (await crash_test(workflow="ship", setup=list, nodes=printer, check=check)).checked


async def test_a_crash_test_names_a_workflow_that_acts_by_itself():
    class Careless(Store):
        @workflow
        async def settle(self, call: Call) -> int:
            self.bank.paid.append(1)
            return await call.tool(self.stock)

    with pytest.raises(CrashTestError, match=r"settle\(\) is a workflow, and running it again"):
        await crash_test(
            workflow="settle", setup=Bank, nodes=Careless, check=lambda bank, _: bank.paid == [1]
        )


async def test_a_crash_test_asks_for_a_client_tools_result():
    with pytest.raises(CrashTestError, match=r"locate\(\) needs its result"):
        await crash_test("where", client_tools=[LOCATE], setup=Bank, nodes=nodes, check=print)


async def test_a_scheduled_workflow_runs_again_and_again(host, store):
    await schedule_workflow(host, "job", "o://store", "settle", A17, every=timedelta(seconds=1))
    await until(lambda: len(store.bank.paid) >= 2)
    assert {info.intent for info in await host.lanes.list()} == {'settle {"order":"A17"}'}


@pytest.mark.parametrize(
    ("node", "options", "message"),
    [
        ("o://store", {"workflow": "setle"}, "Did you mean"),
        ("o://store", {"workflow": "price", "params": A17}, "Mark it with @workflow"),
        ("o://store", {"workflow": "settle", "params": {"order": 17}}, "'order' must be"),
        ("o://store", {"workflow": "settle"}, "order"),
        ("o://away", {"workflow": "settle", "params": A17}, "Start o://away before"),
        ("o://store", {"params": A17}, "Name it with workflow="),
        ("o://store", {"thread": "t"}, "cannot keep the option thread"),
        ("o://store", {"files": [File(PDF, "a.pdf")]}, "cannot keep the option files"),
    ],
)
async def test_a_schedule_that_could_not_run_is_refused(host, node, options, message):
    with pytest.raises(OlaneError, match=message):
        await schedule(host, "job", "Go.", node, every=DAY, **options)
    assert await schedules(host) == []


async def test_a_workflow_with_no_model_can_use_the_schedule_capability(store_url):
    @workflow
    async def subscribe(call: Call) -> str:
        recurrence = {"intent": "Report.", "every_seconds": 3600}
        return (await call.use("o://capabilities", "schedule", recurrence))["schedule"]

    async with running(store_url, LaneNode("o://a", tools=[subscribe])) as host:
        lane = await host.lanes.run_workflow("o://a", "subscribe")
        await lane.approve()
        assert [(await lane.wait()).result] == [each.name for each in await schedules(host)]


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("o://store/settle", {"workflow": "settle", "params": A17}),
        ("*/pay", {"workflow": "settle", "params": A17}),
        ("o://store/settle", {"intent": "order"}),
        ("o://capabilities/handoff", {"intent": "money"}),
        ("o://billing/intent", {"intent": "money"}),
        ("o://capabilities/locate", {"intent": "where", "client_tools": [LOCATE]}),
    ],
)
@pytest.mark.parametrize("decision", ["ask", "deny"])
async def test_patterns_cover_workflows_handoffs_and_client_tools(decision, pattern, options):
    bank = Bank()
    policy = PatternPolicy(**{decision: [pattern]})
    async with running("memory:", *nodes(bank), plugins=[policy]) as host:
        lane = await host.lanes.submit(**{"intent": "Go.", "node": "o://store", **options})
        waits = [(wait.kind, wait.method) for wait in (await lane.wait()).waiting_on]
        assert waits == ([("approval", pattern.split("/")[-1])] if decision == "ask" else [])
        assert ("denies" in lane.get_execution_trace()) == (decision == "deny")
    assert bank.paid == []
