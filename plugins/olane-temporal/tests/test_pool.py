import asyncio
import json
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from olane_temporal._plans import Plans
from olane_temporal.pool import Pool
from temporalio.client import Client, ScheduleIntervalSpec, ScheduleSpec, WorkflowFailureError

from olane import Call, Host, LaneNode, OlaneError, tool
from olane.kit import from_json, scope_text, to_json
from olane.plugins.retention import erase_scope
from olane.records import Reply, Signal
from olane.testing import FunctionModel, ScriptedModel

EVERY_SECOND = ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(seconds=1))])


def play(conversation):
    """The intent's words are the tools to call."""
    played = sum(isinstance(message, Reply) for message in conversation.messages)
    names = re.findall(r"do (\w+)", conversation.messages[0].text)
    return [(names[played], {"text": "private"})] if played < len(names) else "A private answer."


class Shop(LaneNode):
    def __init__(self, log, name):
        super().__init__("o://shop")
        self._log, self._name = log, name

    @tool
    async def mail(self, text: str) -> str:
        self._log.append(f"mail by {self._name}")
        return text

    @tool(requires_approval=True)
    async def refund(self, text: str) -> None:
        self._log.append(f"refund by {self._name}")

    @tool(read_only=True)
    async def nap(self, text: str, call: Call) -> None:
        await call.wait_until(datetime.now(UTC) + timedelta(seconds=2))

    @tool(read_only=True)
    async def sleep(self, text: str, call: Call) -> None:
        await call.wait_until(datetime.now(UTC) + timedelta(days=30))

    @tool(read_only=True)
    async def hang(self, text: str) -> None:
        self._log.append(f"hang by {self._name}")
        if self._name == "worker":
            await asyncio.Event().wait()

    @tool(idempotent=True)
    async def delegate(self, text: str, call: Call) -> None:
        await call.spawn("do refund")


@pytest.fixture
def log():
    return []


@pytest.fixture
def member(store, temporal, queue, log):
    @asynccontextmanager
    async def member(name, model="function"):
        async with Host(store=store, model=FunctionModel(play, name=model), adopt=False) as host:
            await host.start(Shop(log, name))
            yield host, Pool(host, await Client.connect(temporal), queue)

    return member


@pytest.fixture
def worker(member):
    @asynccontextmanager
    async def worker(name="worker", **options):
        async with member(name, **options) as (_, pool), pool.worker(), asyncio.timeout(90):
            yield

    return worker


@pytest.fixture
async def front(member):
    async with member("client") as both:
        yield both


@pytest.fixture
def host(front):
    return front[0]


@pytest.fixture
def pool(front):
    return front[1]


@pytest.fixture
def workflow(client):
    return lambda lane: client.get_workflow_handle(f"olane:{lane.id}")


async def until(check):
    while not await check():  # noqa: ASYNC110
        await asyncio.sleep(0.05)


async def until_logged(log, entry):
    while entry not in log:  # noqa: ASYNC110
        await asyncio.sleep(0.02)


async def events_of(handle):
    return [event async for event in handle.fetch_history_events()]


async def has_timer(handle):
    return any(each.HasField("timer_started_event_attributes") for each in await events_of(handle))


async def test_a_worker_runs_the_lane_and_temporal_learns_nothing_of_it(
    pool, worker, workflow, log
):
    lane = await pool.submit("A private wish: do mail", "o://shop", scope="private")
    async with worker():
        assert (await lane.wait()).result == "A private answer."
        assert await workflow(lane).result() == {
            "status": "completed",
            "cid": lane.cid,
            "due": None,
        }
    history = b"".join(event.SerializeToString() for event in await events_of(workflow(lane)))
    assert (lane.id.encode() in history, b"private" in history) == (True, False)
    assert log == ["mail by worker"]


async def test_one_id_is_one_lane_however_often_it_is_submitted(pool, worker, queue, log):
    async with worker(), worker():
        for _ in range(2):
            lanes = [pool.submit("do mail", "o://shop", id=queue) for _ in range(3)]
            for lane in await asyncio.gather(*lanes):
                await lane.wait()
    assert log == ["mail by worker"]


@pytest.mark.parametrize("intent", ["do refund", "do delegate"])
async def test_an_answer_in_the_store_starts_the_workflow_again(
    pool, worker, workflow, log, intent
):
    async with worker():
        lane = await (await pool.submit(intent, "o://shop")).wait()
        assert ((await workflow(lane).result())["status"], log) == ("waiting", [])
        await lane.approve()
        assert ((await lane.wait()).status, log) == ("completed", ["refund by worker"])


async def test_temporal_s_timer_wakes_a_lane(pool, worker, workflow, monkeypatch):
    monkeypatch.setattr("olane_temporal._sweep._WINDOW", 0)
    async with worker():
        lane = await pool.submit("do nap", "o://shop")
        assert (await workflow(lane).result())["status"] == "completed"
    assert await has_timer(workflow(lane))


async def test_a_signal_cuts_a_long_timer_short(host, pool, worker, workflow):
    async with worker():
        lane = await pool.submit("do sleep", "o://shop")
        await until(lambda: has_timer(workflow(lane)))
        await host.store.signal(lane.id, Signal("cancel", "true"))
        assert (await workflow(lane).result())["status"] == "cancelled"


@pytest.mark.parametrize("intent", ["do hang", "do sleep"])
async def test_cancelling_the_workflow_cancels_the_lane(pool, worker, workflow, log, intent):
    async with worker():
        lane = await pool.submit(intent, "o://shop")
        running = intent == "do hang"
        await (
            until_logged(log, "hang by worker")
            if running
            else until(lambda: has_timer(workflow(lane)))
        )
        await workflow(lane).cancel()
        with pytest.raises(WorkflowFailureError):
            await workflow(lane).result()
        assert (await lane.wait()).status == "cancelled"


async def test_a_worker_that_stops_leaves_its_lane_to_the_next(pool, worker, log):
    async with worker():
        lane = await pool.submit("do mail, do hang", "o://shop")
        await until_logged(log, "hang by worker")
    async with worker("next"):
        assert (await lane.wait()).status == "completed"
    assert log == ["mail by worker", "hang by worker", "hang by next"]


async def test_a_lane_that_another_host_runs_is_left_to_it_until_that_one_stops(
    member, worker, client, queue, log
):
    async with member("worker") as (host, pool):
        lane = await host.lanes.submit("do hang", "o://shop", id=queue)
        await until_logged(log, "hang by worker")
        await pool.submit("do hang", "o://shop", id=queue)
        handle = client.get_workflow_handle(f"olane:{lane.id}")

        async def advancing():
            pending = (await handle.describe()).raw_description.pending_activities
            return pending and pending[0].last_worker_identity

        async with worker("next"):
            await until(advancing)
            assert log == ["hang by worker"]
            await host.stop(host.nodes["o://shop"])
            assert (await handle.result())["status"] == "completed"
    assert log == ["hang by worker", "hang by next"]


async def test_a_lane_that_a_worker_cannot_resume_is_tried_until_one_can(
    pool, worker, workflow, caplog, log
):
    async def last_failure():
        pending = (await workflow(lane).describe()).raw_description.pending_activities
        return pending and pending[0].last_failure.application_failure_info.type

    lane = await pool.submit("do mail", "o://shop")
    async with worker(model="other"):
        await until(last_failure)
        assert await last_failure() == "NOT_CONFIGURED"
    assert "cannot resume here" in caplog.text
    async with worker():
        assert ((await lane.wait()).status, log) == ("completed", ["mail by worker"])


async def test_a_lane_that_is_submitted_while_temporal_refuses_is_not_lost(
    host, pool, worker, temporal, caplog, log
):
    refusing = await Client.connect(temporal, namespace="missing")
    lane = await Pool(host, refusing).submit("do mail", "o://shop")
    assert "is stored, and waits for Temporal" in caplog.text
    async with worker():
        assert ((await lane.wait()).status, log) == ("completed", ["mail by worker"])


async def test_a_failed_lane_is_not_tried_again(pool, worker, workflow, log):
    async with worker():
        lane = await pool.submit("do mail, do mail", "o://shop", max_cycles=2)
        assert (await workflow(lane).result())["status"] == "failed"
    assert log == ["mail by worker"]


async def test_a_schedule_starts_lanes_whose_intent_stays_in_the_store(host, pool, worker, queue):
    async def two_ended():
        return len(await host.lanes.list(status="completed")) >= 2

    await pool.schedule(queue, ScheduleSpec(), "The first plan", "o://shop")
    handle = await pool.schedule(queue, EVERY_SECOND, "A private wish", "o://shop", scope="private")
    async with worker():
        await until(two_ended)
    assert b"private" not in (await handle.describe()).raw_description.SerializeToString()
    for info in await host.lanes.list():
        assert re.fullmatch(rf"{queue}-\d{{4}}-.*Z", info.id)
        assert (info.intent, from_json(info.scope)) == ("A private wish", "private")
    for _ in range(2):
        await pool.unschedule(queue)
    assert (await host.store.usage())["values"] == 0


async def is_paused(handle):
    return (await handle.describe()).schedule.state.paused


async def has_values(host, count):
    return (await host.store.usage())["values"] == count


async def fire(client, handle):
    """Have a schedule fire once, and return what its workflow does."""
    return await (await trigger(client, handle)).result()


async def trigger(client, handle):
    """Have a schedule start its workflow, which needs no worker yet."""

    async def actions():
        return (await handle.describe()).info.recent_actions

    await handle.trigger()
    await until(actions)
    return client.get_workflow_handle((await actions())[-1].action.workflow_id)


async def test_a_schedule_is_erased_with_its_scope_and_can_be_made_again(
    host, pool, worker, client, queue
):
    kept = await pool.schedule(f"{queue}-kept", ScheduleSpec(), "A wish", "o://shop", scope="bob")
    handle = await pool.schedule(queue, ScheduleSpec(), "A private wish", "o://shop", scope="ann")
    await erase_scope(host, "ann")
    # A worker pauses it as it starts, and a trigger at that moment can be lost.
    firing = await trigger(client, handle)
    async with worker():
        with pytest.raises(WorkflowFailureError):
            await firing.result()
        await until(lambda: has_values(host, 2))  # the other's plan and pointer
        await until(lambda: is_paused(handle))
        assert await host.lanes.list() == []
        assert (await fire(client, kept))["status"] == "completed"
        await pool.schedule(queue, EVERY_SECOND, "Another wish", "o://shop", scope="ann")
        await until(lambda: host.lanes.list(scope="ann"))
    await pool.unschedule(queue)


async def test_a_firing_that_an_erase_overtakes_leaves_no_lane(
    host, pool, member, client, queue, log, monkeypatch
):
    handle = await pool.schedule(queue, ScheduleSpec(), "do mail", "o://shop", scope="ann")
    async with member("worker") as (late, its_pool), its_pool.worker():
        append = late.store.append

        async def append_after_an_erase(batch):
            monkeypatch.setattr(late.store, "append", append)
            await erase_scope(host, "ann")
            await append(batch)

        monkeypatch.setattr(late.store, "append", append_after_an_erase)
        with pytest.raises(WorkflowFailureError):
            await fire(client, handle)
    assert (await host.lanes.list(), log) == ([], [])


async def test_a_scheduled_lane_that_ran_and_is_gone_is_not_made_again(
    host, pool, worker, client, queue, log
):
    handle = await pool.schedule(queue, ScheduleSpec(), "do mail, do hang", "o://shop")
    async with worker():
        firing = asyncio.create_task(fire(client, handle))
        await until_logged(log, "hang by worker")
    (info,) = await host.lanes.list()
    await (await host.lanes.load(info.id)).cancel()
    await host.lanes.erase([info.id])
    async with worker("next"):
        with pytest.raises(WorkflowFailureError):
            await firing
    assert (await host.lanes.list(), log) == ([], ["mail by worker", "hang by worker"])


async def test_workers_start_the_lanes_of_a_model_s_schedule(store, client, queue):
    model = ScriptedModel([[("schedule", {"intent": "Report.", "every_seconds": 60})], "Done."])
    async with Host(store=store, model=model, adopt=False) as host:
        pool = Pool(host, client, queue)
        lane = await pool.submit("Go.", await host.start(LaneNode("o://a")), offer=["schedule"])
        nodes = set(host.nodes)

        async def has_reported():
            return "Report." in [info.intent for info in await host.lanes.list(status="completed")]

        async with pool.worker(), asyncio.timeout(30):
            await (await lane.wait()).approve()
            await until(has_reported)
        assert set(host.nodes) == nodes


async def test_a_schedule_that_moves_to_another_scope_leaves_nothing_in_the_first(
    host, pool, worker, client, queue
):
    await pool.schedule(queue, ScheduleSpec(), "Hers", "o://shop", scope="ann")
    handle = await pool.schedule(queue, ScheduleSpec(), "His", "o://shop", scope="bob")
    assert await host.store.keys(scope_text("ann"), "") == []
    async with worker():
        await fire(client, handle)
    assert [info.intent for info in await host.lanes.list(scope="bob")] == ["His"]


async def test_a_schedule_of_0_1_0_fires_and_moves_into_its_scope(
    host, pool, worker, client, queue
):
    handle = await pool.schedule(queue, ScheduleSpec(), "To make it in Temporal", "o://shop")
    await Plans(host.store).remove(queue)
    outside = scope_text({"olane-temporal": "schedules"})
    for name in (queue, "idle"):
        await host.store.put(outside, name, to_json(["Old", "o://shop", {"scope": "ann"}]))
    async with worker():
        assert (await fire(client, handle))["status"] == "completed"
        await until(lambda: has_values(host, 4))
    assert await host.store.keys(outside, "") == []
    await erase_scope(host, "ann")
    assert [await Plans(host.store).read(name) for name in (queue, "idle")] == [None, None]


async def test_a_worker_follows_another_hosts_lane_through_the_shared_poll(
    member, queue, log, monkeypatch
):
    async with member("worker") as (owner, pool), member("next") as (host, next_pool):
        await owner.lanes.submit("do hang", "o://shop", id=queue)
        await until_logged(log, "hang by worker")
        await pool.submit("do hang", "o://shop", id=queue)
        progress = host.store.progress

        async def noting_progress(lanes):
            log.extend(f"polled {lane}" for lane in lanes)
            return await progress(lanes)

        monkeypatch.setattr(host.store, "progress", noting_progress)
        async with next_pool.worker(), asyncio.timeout(20):
            await until_logged(log, f"polled {queue}")


async def test_what_no_worker_could_run_is_refused_at_once(host, pool):
    for words, attempt in (
        ("cannot be stored or sent", pool.submit("do mail", "o://shop", on_chunk=print)),
        ("Did you mean o://shop", pool.submit("do mail", "o://shpo")),
        ("Did you mean o://shop", pool.schedule("a", EVERY_SECOND, "do mail", "o://shpo")),
        ("cannot name a schedule", pool.schedule("a b", EVERY_SECOND, "do mail", "o://shop")),
        ("needs an intent", pool.schedule("a", EVERY_SECOND, " ", "o://shop")),
        ("nonesuch", pool.schedule("a", EVERY_SECOND, "do mail", "o://shop", model="nonesuch")),
        ("max_cycles", pool.schedule("a", EVERY_SECOND, "do mail", "o://shop", max_cycles=0)),
    ):
        with pytest.raises(OlaneError, match=words):
            await attempt
    assert (await host.lanes.list(), (await host.store.usage())["values"]) == ([], 0)


def test_the_readme_runs(store, temporal, monkeypatch):
    monkeypatch.setenv("OLANE_STORE", store)
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.S)
    command = [sys.executable, "-c", example.replace("localhost:7233", temporal)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "It is 3.\n", done.stderr


def test_the_command_says_why_it_cannot_use_temporal(tmp_path, temporal, monkeypatch):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "missing")
    (tmp_path / "tools.py").write_text("import olane\nnode = olane.LaneNode('o://n')")
    for address, words in (("127.0.0.1:port", "invalid port"), (temporal, "missing is not found")):
        command = f"-m olane.plugins.cli temporal-worker tools.py --temporal {address} --json"
        done = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
        assert (done.returncode, words in json.loads(done.stdout)["error"]) == (1, True)
