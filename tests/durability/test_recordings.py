"""An exported lane as a regression test."""

import itertools
from datetime import datetime, timedelta

import pytest
from family import Shop, run_family

from helpers import Gate, add, adding, types, until
from olane import Call, LaneFailedError, LaneNode, ModelError, OlaneError, hookimpl, tool
from olane.plugins.archive import export_lane
from olane.plugins.policy import PatternPolicy
from olane.testing import FunctionModel, ScriptedModel, check_recording


@pytest.fixture
def record(host, tmp_path):
    async def record(lane, source=host):
        await export_lane(source, lane.id, tmp_path / "lane.car")
        return tmp_path / "lane.car"

    return record


@pytest.fixture
async def family(host, record):
    return await record(await run_family(host))


async def test_unchanged_tools_pass_with_the_recorded_answers(family):
    shop = Shop()
    lane = await check_recording(family, tools=[shop])
    assert (lane.result, lane.scope) == ("It is a lamp.", {"tenant": 1})
    assert shop.done == [500, "notify"]


async def test_the_first_step_that_differs_is_named_and_no_later_turn_runs(family):
    shop = Shop()
    shop.items = {"A17": "kettle", "B42": "desk"}
    with pytest.raises(AssertionError) as failed:
        await check_recording(family, tools=[shop])
    assert str(failed.value) == (
        "Step 3 of the lane 'Refund A17.' differs: "
        'call 2.1, order(), gave {"item": "kettle"}, not {"item": "teapot"}.'
    )
    assert shop.done == []


class NewInFollowUp(Shop):
    async def order(self, order_id: str) -> dict[str, str]:
        return await super().order(order_id.replace("B42", "A17"))


class NewInSubLane(Shop):
    async def notify(self) -> str:
        raise RuntimeError("down")


class Ungated(Shop):
    @tool(requires_approval=False)
    async def refund(self, cents: int) -> str:
        return "refunded"


class Gated(Shop):
    @tool(requires_approval=True)
    async def order(self, order_id: str) -> dict[str, str]:
        return await super().order(order_id)


class OtherQuestion(Shop):
    async def confirm(self, call: Call) -> str:
        return await call.ask("Which account?")


class OtherSubLane(Shop):
    async def delegate(self, call: Call) -> str:
        return (await call.spawn("Tell nobody.")).result


class Removed(Shop):
    order = None


@pytest.mark.parametrize(
    ("shop", "message"),
    [
        (NewInFollowUp, "Step 2 of the lane 'And B42.'.*teapot"),
        (NewInSubLane, "Step 4 of the sub-lane .*notify.*gave the error .*down"),
        (Ungated, "Step 5 .*call 3.1, refund.., no longer waits for its approval"),
        (Gated, "Step 3 .*call 2.1 waits for its approval"),
        (OtherQuestion, "Step 7 .*waits for its answer, .Which account"),
        (OtherSubLane, "sub-lane 'Tell nobody.'"),
        (Removed, "Step 3 .*order.., gave the error"),
    ],
)
async def test_each_kind_of_change_is_found(family, shop, message):
    with pytest.raises(AssertionError, match=message):
        await check_recording(family, tools=[shop()])


async def test_normalise_hides_what_changes_from_run_to_run(play, record):
    clock = itertools.count()

    @tool(requires_approval=True)
    async def save(at: int) -> dict[str, int]:
        return {"at": at, "rows": 1}

    @tool(idempotent=True)
    async def stamp(call: Call) -> object:
        return await call.use(call.caller, "save", {"at": now})

    now = next(clock)
    lane = await play([[("stamp", {})], "Done."], [stamp, save])
    await lane.approve()
    path, now = await record(await lane.wait()), next(clock)
    with pytest.raises(AssertionError, match='"at": 1'):
        await check_recording(path, tools=[stamp, save])
    await check_recording(
        path,
        tools=[stamp, save],
        normalise=lambda value: value | {"at": 0} if isinstance(value, dict) else value,
    )


async def test_a_wait_for_a_time_is_skipped(play, record):
    pause = timedelta(seconds=0.1)

    @tool(idempotent=True)
    async def nap(call: Call) -> str:
        await call.wait_until(datetime.now() + pause)
        return "awake"

    lane = await play([[("nap", {})], "Done."], [nap])
    await until(lambda: lane.status.ended)
    pause = timedelta(days=1)
    assert (await check_recording(await record(lane), tools=[nap])).result == "Done."


async def test_a_specialist_and_a_named_model_get_the_recording(site, record):
    class Models:
        @hookimpl
        def olane_models(self):
            return {"paid": lambda _: FunctionModel(lambda _: "Three.", name="paid:big")}

    @tool(idempotent=True)
    async def consult(call: Call) -> object:
        await call.spawn("Think.", model="paid:big")
        return await call.use("o://expert", "intent", {"intent": "Think again."})

    def next_turn(conversation):
        first = len(conversation.messages) == 1 and "Go." in conversation.messages[0].text
        return [("consult", {})] if first else "Done."

    model = FunctionModel(next_turn)
    async with site.host(tools=[consult], plugins=[Models()], model=model) as host:
        await host.start(LaneNode("o://expert"))
        lane = await host.lanes.run("Go.", "o://shop", reach=["o://expert"])
        path = await record(lane, host)
    again = await check_recording(path, tools=[consult, LaneNode("o://expert")])
    assert len(again.state.children) == 2


async def test_a_recording_that_did_not_complete_is_checked_as_far_as_it_goes(play, record):
    gate, wrong = Gate(requires_approval=True), tool(lambda a, b: a - b, name="add")
    with pytest.raises(LaneFailedError) as failed:
        await play([*adding(1), ModelError("Overloaded.")], [add])
    waiting = await play([*adding(1), [("block", {})]], [add, gate.tool])
    for lane in (failed.value.lane, waiting):
        await check_recording(await record(lane), tools=[add, gate.tool])
        with pytest.raises(AssertionError, match=r"Step 2 .* gave -1, not 1"):
            await check_recording(await record(lane), tools=[wrong, gate.tool])
    assert gate.calls == 0


async def test_a_result_that_a_person_gave_is_not_held_against_the_tool(play, record):
    lane = await play([[("block", {})], "Done."], [Gate(timeout=0.01).tool])
    await lane.resolve(result="It worked, I checked.")
    path = await record(await lane.wait())
    await check_recording(path, tools=[Gate(timeout=0.01).tool])
    await check_recording(path, tools=[tool(lambda: "through", name="block")])


async def test_the_policy_and_the_deps_of_the_recording_are_needed(site, record):
    @tool(read_only=True)
    async def tenant(call: Call) -> str:
        return call.deps

    policy, gate = PatternPolicy(deny="*/block"), Gate()
    model, tools = ScriptedModel([[("block", {}), ("tenant", {})], "Done."]), [gate.tool, tenant]
    async with site.host(tools=tools, model=model, plugins=[policy], deps=str.upper) as host:
        path = await record(await host.lanes.run("Go.", "o://shop", scope="mine"), host)
    with pytest.raises(OlaneError, match="under the policy 'patterns'"):
        await check_recording(path, tools=tools, deps=str.upper)
    await check_recording(path, tools=tools, deps=str.upper, plugins=[policy])
    assert gate.calls == 0


@pytest.mark.parametrize("window", [3000, 200_000])
async def test_a_lane_that_was_summarized_is_checked_in_any_window(host, record, window):
    def read(page: int) -> str:
        return f"{page} " * 300

    model = ScriptedModel([*([("read", {"page": page})] for page in range(20)), "Done."])
    model.context_tokens = 3000
    node = await host.start(LaneNode("o://reader", tools=[read]))
    lane = await node.run("Read.", model=model, max_cycles=99)
    assert "summarize" in types(lane)
    again = await check_recording(await record(lane), tools=[read], context_tokens=window)
    assert again.result == "Done."
