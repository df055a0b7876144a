"""A list of models: who gets a turn, what each is shown, and what a restart recognises."""

import asyncio
import copy
from datetime import timedelta
from types import SimpleNamespace

import pytest
from attrs import evolve
from money_support import Vendor, models_of, overloaded, running

import olane
from helpers import add, adding, until
from olane import (
    Call,
    Conversation,
    Delta,
    ErrorCode,
    File,
    LaneFailedError,
    LaneNode,
    Middleware,
    Model,
    ModelError,
    OlaneError,
    hookimpl,
    tool,
)
from olane.plugins import schedules
from olane.plugins.transports.zeromq.leader import Leader
from olane.records import Notice, Reply

PDF = File(b"%PDF-1.7\n", "a.pdf")
PAY = [[("pay", {})]]


@tool(requires_approval=True)
async def pay() -> str:
    return "paid"


def offering(*models):
    factories = {each.name: lambda _, model=each: model for each in models}
    return SimpleNamespace(olane_models=hookimpl(lambda: factories))


def impatient(monkeypatch):
    """`run` returns a lane that waits for its model at once."""
    monkeypatch.setattr("olane._lanes.following.Follower._sit_out_trouble", never)


async def never(*_):
    return False


@pytest.fixture
def a():
    return Vendor("a", add=adding(2), pay=PAY)


@pytest.fixture
def b():
    return Vendor("b", add=adding(2), pay=PAY)


@pytest.fixture
async def shop(a, b):
    node = LaneNode("o://shop", tools=[add, pay], model=[a, b])
    async with running(node):
        yield node


async def test_the_first_model_takes_every_turn_while_it_is_up(shop, b):
    lane = await shop.run("add")
    assert (models_of(lane), lane.state.model, b.seen) == (["a"] * 3, "a | b", [])


@pytest.mark.parametrize(
    "error",
    [
        overloaded(),
        ConnectionResetError(),
        ModelError("No such key.", ErrorCode.INVALID_CREDENTIALS),
        ModelError("No credit.", ErrorCode.NOT_AUTHORIZED),
        ModelError("Retired.", ErrorCode.NOT_FOUND),
    ],
)
async def test_a_model_that_is_down_is_asked_once_and_then_passed_over(shop, a, error, caplog):
    a.trouble = error
    lanes = [await shop.run("add") for _ in range(3)]
    assert [models_of(lane) for lane in lanes] == [["b"] * 3] * 3
    assert len(a.seen) == caplog.text.count("The model a is passed over for 5 s.") == 1


@pytest.mark.parametrize(
    "trouble", [ModelError("A bad request."), Reply("No.", stop="refused"), KeyError("bug")]
)
async def test_what_is_wrong_with_one_request_does_not_fall_through(shop, a, b, trouble):
    a.trouble = trouble
    with pytest.raises(LaneFailedError):
        await shop.run("add")
    a.trouble = None
    assert ((await shop.run("Hi.")).result, b.seen) == ("From a.", [])


async def test_one_lane_probes_and_the_others_keep_away_until_it_succeeds(shop, a, clock):
    a.trouble = overloaded()
    await shop.run("Hi.")
    clock.skip(5)
    answered = asyncio.Event()

    async def slowly(_emit):
        await answered.wait()

    a.trouble = slowly
    probe = await shop.submit("Hi.")
    await until(lambda: len(a.seen) == 2)
    others = await asyncio.gather(*(shop.run("Hi.") for _ in range(20)))
    assert {lane.result for lane in others} == {"From b."}
    answered.set()
    assert (await probe.wait()).result == (await shop.run("Hi.")).result == "From a."


async def test_a_probe_that_is_cancelled_leaves_the_way_free_for_another(shop, a, clock):
    a.trouble = overloaded()
    await shop.run("Hi.")
    clock.skip(5)
    a.trouble = lambda _: asyncio.Event().wait()
    probe = await shop.submit("Hi.")
    await until(lambda: len(a.seen) == 2)
    await probe.cancel()
    a.trouble = None
    assert (await shop.run("Hi.")).result == "From a."


async def test_the_pause_doubles_with_each_probe_and_not_with_each_lane(shop, a, clock):
    async def together(_emit):
        await until(lambda: len(a.seen) >= 10)
        return overloaded()

    a.trouble = together
    await asyncio.gather(*(shop.run("Hi.") for _ in range(10)))
    probed_at = []
    for second in range(1, 40):
        clock.skip(1)
        before = len(a.seen)
        await shop.run("Hi.")
        probed_at += [second] * (len(a.seen) - before)
    assert probed_at == [5, 15, 35]


async def test_a_model_is_left_alone_for_as_long_as_it_asks(shop, a, clock):
    a.trouble = overloaded(retry_after=90)
    await shop.run("Hi.")
    a.trouble = None
    clock.skip(89)
    assert (await shop.run("Hi.")).result == "From b."
    clock.skip(1)
    assert (await shop.run("Hi.")).result == "From a."


async def test_a_clock_that_is_set_back_does_not_lengthen_the_pause(shop, a, clock):
    a.trouble = overloaded()
    await shop.run("Hi.")
    a.trouble = None
    clock.skip(-3600)
    assert (await shop.run("Hi.")).result == "From a."


async def test_if_all_are_down_the_lane_waits_for_the_first_to_return(
    shop, a, b, clock, monkeypatch
):
    impatient(monkeypatch)
    a.trouble = ModelError("No credit.", ErrorCode.NOT_AUTHORIZED)
    b.trouble = overloaded(retry_after=30)
    lanes = [await shop.run("Hi.") for _ in range(3)]
    (wait,) = lanes[-1].waiting_on
    assert (wait.kind, wait.until, len(a.seen), len(b.seen)) == ("model", clock.now + 30_000, 1, 1)
    assert "a: No credit. b: Overloaded." in wait.question
    b.trouble = None
    clock.skip(30)
    assert (await shop.olane_host.lanes.resume(lanes[0].id)).result == "From b."


async def test_a_new_lane_fails_at_once_if_no_key_works(shop, a, b):
    a.trouble = b.trouble = ModelError("No such key.", ErrorCode.INVALID_CREDENTIALS)
    for _ in range(2):
        with pytest.raises(LaneFailedError, match=r"a: No such key\. b: No such key\."):
            await shop.run("Hi.")


async def test_text_that_broke_off_is_reset_before_the_next_model_speaks(shop, a):
    def break_off(emit):
        emit(Delta("Half a"))
        return overloaded()

    a.trouble = break_off
    deltas = []
    await shop.run("Hi.", on_chunk=lambda event: deltas.append(event.data))
    deltas = [each for each in deltas if isinstance(each, Delta)]
    assert deltas == [Delta("Half a"), Delta(reset=True), Delta("From b.")]


async def test_each_model_gets_its_own_native_forms_back_and_no_others(shop, a, b, clock):
    a.trouble = lambda _: overloaded() if len(a.seen) == 2 else None
    lane = await shop.run("add")
    clock.skip(5)
    later = await lane.follow_up("And now?")

    def natives(messages):
        return [(each.model, bool(each.native)) for each in messages if isinstance(each, Reply)]

    assert (models_of(lane), models_of(later)) == (["a", "b", "b"], ["a"])
    assert natives(b.seen[-1]) == [("a", False), ("b", True)]
    assert natives(a.seen[-1]) == [("a", True), ("b", False), ("b", False)]


async def test_a_file_goes_only_to_a_model_that_takes_it(a, monkeypatch):
    impatient(monkeypatch)
    reader = Vendor("reader", takes=["application/pdf"])
    node = LaneNode("o://shop", model=[a, reader])
    async with running(node):
        assert (await node.run("Read.", files=[PDF])).result == "From reader."
        reader.trouble = overloaded()
        assert (await node.run("Read.", files=[PDF])).waiting_on[0].kind == "model"
        with pytest.raises(OlaneError, match=r"'a' cannot take .* 'reader' cannot take"):
            await node.run("Look.", files=[File(b"GIF89a\1\0\1\0", "a.gif")])
    assert a.seen == []


@pytest.mark.parametrize("says_so_itself", [False, True])
async def test_a_spare_whose_window_is_too_small_is_passed_over(a, b, says_so_itself, monkeypatch):
    impatient(monkeypatch)
    small = Vendor("small", window=2000)
    small.trouble = Reply(stop="overflow")
    a.trouble = overloaded()
    intent = "Hi." if says_so_itself else "word " * 3000
    node = LaneNode("o://shop")
    async with running(node):
        assert (await node.run(intent, model=[a, small, b])).result == "From b."
        assert len(small.seen) == says_so_itself
        assert (await node.run(intent, model=[a, small])).waiting_on[0].kind == "model"


async def test_middleware_sees_each_model_that_is_tried(shop, a):
    tried = []

    class Watch(Middleware):
        async def model(self, request, proceed):
            tried.append(request.model.name)
            return await proceed(request)

    a.trouble = overloaded()
    await shop.run("Hi.", middleware=[Watch()])
    assert tried == ["a", "b"]


async def test_an_error_of_one_lanes_middleware_marks_no_model_as_down(shop):
    class Quota(Middleware):
        async def model(self, request, proceed):
            raise ModelError("This tenant has no credit.", ErrorCode.NOT_AUTHORIZED)

    with pytest.raises(LaneFailedError, match="This tenant"):
        await shop.run("Hi.", middleware=[Quota()])
    assert (await shop.run("Hi.")).result == "From a."


async def test_one_tenants_model_being_down_says_nothing_of_its_namesake(a, b):
    a.trouble = overloaded()
    node = LaneNode("o://shop")
    async with running(node):
        assert (await node.run("Hi.", model=[a, b])).result == "From b."
        assert (await node.run("Hi.", model=[Vendor("a"), b])).result == "From a."


@pytest.mark.parametrize("place", ["host", "node", "names", "variable", "run"])
async def test_a_restart_recognises_the_list_wherever_it_was_given(place, tmp_path, monkeypatch):
    def application(where="here"):
        models = [Vendor("a", pay=PAY), Vendor("b", pay=PAY, where=where)]
        node = LaneNode("o://shop", tools=[pay], model=models if place == "node" else None)
        options = {"model": models} if place == "host" else {}
        if place in ("names", "variable"):
            options["plugins"] = [offering(*models)]
        store = f"sqlite:///{tmp_path}/lanes.db"
        return running(node, store=store, adopt=False, **options), models

    if place == "variable":
        monkeypatch.setenv("OLANE_MODEL", "a | b")
    started, models = application()
    async with started as host:
        model = {"names": ["a", "b"], "run": models}.get(place)
        lane = await host.lanes.run("pay", "o://shop", model=model)
        await lane.approve()
    async with application("elsewhere")[0] as host:
        with pytest.raises(OlaneError, match="It needs the model 'b'" if place != "run" else "'a'"):
            await host.lanes.resume(lane.id)
    restarted, models = application()
    models[0].trouble = overloaded()
    async with restarted as host:
        lane = await host.lanes.resume(lane.id, model=models if place == "run" else None)
    assert (models_of(lane), lane.state.model_was_changed) == (["a", "b"], False)


async def test_a_resume_a_fork_a_follow_up_and_a_sub_lane_take_a_list(b):
    async def delegate(call: Call) -> str:
        return (await call.spawn("Hi.")).result

    a = Vendor("a", pay=[*PAY, [("delegate", {})]])
    spare = Vendor("spare", pay=[*PAY, [("delegate", {})]])
    node = LaneNode("o://shop", tools=[pay, delegate], model=a)
    async with running(node, adopt=False) as host:
        lane = await node.run("pay")
        await lane.approve()
        a.trouble = overloaded(retry_after=3600)
        lane = await host.lanes.resume(lane.id, model=["a", spare])
        assert models_of(lane) == ["a", "spare", "spare"]
        assert lane.sequence[-2].result == ["From spare."]
        assert (await lane.follow_up("More.")).result == "From spare."
        assert (await lane.fork(model=[a, b])).result == "From b."


async def test_a_schedule_and_another_process_take_a_list_of_names(a, b, monkeypatch):
    monkeypatch.setattr("olane.plugins.transports.zeromq.leader._SETTLING_SECONDS", 0)
    a.trouble = overloaded()
    worker = running(LaneNode("o://shop"), plugins=[offering(a, b)], transport="ipc")
    async with Leader(), worker as host, running(transport="ipc") as client:
        assert (await client.lanes.run("Hi.", "o://shop", model=["a", "b"])).result == "From b."
        with pytest.raises(OlaneError, match="give its name"):
            await client.lanes.run("Hi.", "o://shop", model=["a", b])
        await schedules.schedule(
            host, "daily", "Go.", "o://shop", every=timedelta(days=1), model=["a", "b"]
        )
        await until(lambda: len(b.seen) == 2)


def test_run_takes_a_list(a, b):
    a.trouble = overloaded()
    assert olane.run("Hi.", model=[a, b], store="memory:").result == "From b."


@pytest.mark.parametrize("wrong", [[], ["a", None], ["a", ""], [3]])
async def test_a_list_that_holds_no_models_is_refused(shop, wrong):
    with pytest.raises(OlaneError, match="one or more names or Models"):
        await shop.run("Hi.", model=wrong)


class Wrapper(Model):
    name = "wrapper"

    def __init__(self, inner):
        self._inner = inner

    async def reply(self, conversation, emit):
        reply = await self._inner.reply(evolve(conversation, system="Other words."), emit)
        return Reply(reply.text, reply.calls, native=reply.native, model="inner")


async def test_a_model_can_wrap_a_list(shop, a, b):
    a.trouble = overloaded()
    lane = await shop.run("add", model=Wrapper(shop.olane_host.model([a, b])))
    assert (lane.result, len(a.seen)) == ("From b.", 1)


async def test_a_wrapper_that_takes_over_keeps_the_native_forms_of_its_own_turns(shop):
    inner = Vendor("inner", pay=[*PAY, *adding(1)])
    lane = await shop.run("pay")
    await shop.olane_host.lanes.take_over(lane.id, model=Wrapper(inner))
    await lane.approve()
    await lane.wait()
    assert [bool(each.native) for each in inner.seen[-1] if isinstance(each, Reply)] == [
        False,
        True,
    ]


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, evolve])
def test_no_copy_of_a_conversation_shares_its_cache(copier):
    original = Conversation("", (), [Notice("Hi.")])
    original.cache["model"] = "the encoded request"
    assert (copier(original), copier(original).cache) == (original, {})
