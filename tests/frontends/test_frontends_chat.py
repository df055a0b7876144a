"""What a user sees. Each test runs with a small client, and under `outside` with the real one."""

import asyncio
from dataclasses import dataclass

import pytest
from frontends_support import LOCATE, PNG, Actor, calls

from helpers import until
from olane import Delta, LaneNode, Middleware, ModelError, OlaneError
from olane.records import Reply

pytestmark = pytest.mark.usefixtures("either_client")

REFUND = {"cents": 5, "currency": "EUR"}


async def test_text_and_calls_are_the_same_live_and_in_the_history(service):
    model = Actor(go=[calls("One moment.", pay={"cents": 1}), calls(broken={})])
    client = await service.start(model)
    await client.send("hello")
    assert await client.send("go") == [
        "> hello",
        "Done with hello.",
        "> go",
        "One moment.",
        ("pay", {"cents": 1}, {"paid": 1}),
        ("broken", {}, "The call failed."),
        "Done with go.",
    ]
    assert model.seen[:3] == ["hello", "Done with hello.", "go"]
    reloaded = await service.client()
    assert await reloaded.load() == client.shown
    assert [each["id"] for each in reloaded.messages] == [each["id"] for each in client.messages]


async def test_an_approval_shows_the_real_values_and_survives_a_restart(service):
    script = [calls("First this.", pay={"cents": 1}), calls("Now that.", refund={"cents": 5})]
    client = await service.start(Actor(go=script))
    before = ["> go", "First this.", ("pay", {"cents": 1}, {"paid": 1}), "Now that."]
    assert await client.send("go") == [*before, ("refund", REFUND, ...)]
    await service.restart()
    after = [*before, ("refund", REFUND, "refunded 5"), "Done with go."]
    assert await client.decide(approved=True) == after
    assert (await service.history(), service.shop.paid) == (after, [1, 5])
    signals = (await service.latest()).state.signals.values()
    assert [signal.by for signal in signals] == ["user-1's name"]


async def test_a_page_that_is_reloaded_can_deny_the_open_approvals(service):
    model = Actor(go=[Reply("", (*calls(refund={"cents": 5}).calls,) * 2)])
    await (await service.start(model)).send("go")
    client = await service.client()
    await client.load()
    await client.reconnect()
    denied = ("refund", REFUND, "The call was not approved.")
    shown = await client.decide(approved=False, reason="Too much.")
    assert shown == ["> go", denied, denied, "Done with go."] == await service.history()
    assert "Too much." in model.seen[-1]
    assert service.shop.paid == []


async def test_an_approval_can_edit_the_arguments(service, protocol):
    if protocol == "ai-sdk":
        pytest.skip("The protocol has no field for them.")
    client = await service.start(Actor(go=[calls(refund={"cents": 5})]))
    await client.send("go")
    await client.decide(approved=True, editedArgs={"cents": "many"})
    assert "'cents' must be an integer" in client.error
    await client.decide(approved=True, arguments={"cents": 3})
    assert "unknown field" in client.error
    shown = await client.decide(approved=True, editedArgs={"cents": 3})
    assert (shown[1], service.shop.paid) == (("refund", {"cents": 3}, "refunded 3"), [3])


async def test_a_new_message_ends_an_open_approval(service):
    client = await service.start(Actor(go=[calls(refund={"cents": 5})]))
    await client.send("go")
    assert (await client.send("never mind"))[-1] == "Done with mind."
    assert (await service.history())[1] == (
        "refund",
        REFUND,
        "The turn ended before this call did.",
    )
    assert service.shop.paid == []


async def test_a_question_is_answered(service):
    client = await service.start(Actor(go=[calls(size={})]))
    question = {"question": "Which size?"}
    assert await client.send("go") == ["> go", ("size", {}, ...), ("ask_user", question, ...)]
    after = ["> go", ("size", {}, "size XL"), ("ask_user", question, "XL"), "Done with go."]
    assert await client.answer("XL") == after == await service.history()
    assert client.ran_tools == ["ask_user"]


async def test_a_client_tool_runs_once_under_the_applications_definition(service):
    model = Actor(go=[calls(locate={}), calls(refund={"cents": 5})])
    client = await service.start(model, front={"client_tools": [LOCATE]})
    assert await client.send("go") == ["> go", ("locate", {}, ...)]
    await client.give_result("Oslo")
    shown = await client.decide(approved=True)
    assert shown[1:] == [("locate", {}, "Oslo"), ("refund", REFUND, "refunded 5"), "Done with go."]
    assert client.ran_tools == ["locate"]
    described = [spec.description for spec in model.requests[-1].tools if spec.name == "locate"]
    assert described == ["Where the user is."]


async def test_a_sub_lanes_calls_are_shown_and_approved_but_its_text_is_not(service):
    inner = Actor("inner", part=[calls("Private.", refund={"cents": 5})])
    billing = LaneNode("o://billing", tools=service.shop.tools, model=inner)
    model = Actor(go=[calls(intent={"intent": "do your part"})])
    client = await service.start(model, billing, reach=["o://billing/intent"])
    asked = {"intent": "do your part"}
    assert await client.send("go") == ["> go", ("intent", asked, ...), ("refund", REFUND, ...)]
    after = ["> go", ("intent", asked, None), ("refund", REFUND, "refunded 5"), "Done with go."]
    assert await client.decide(approved=True) == after == await service.history()


async def test_a_handoff_speaks_once(service):
    inner = Actor("inner", go=[calls("Billing here, at your service.", refund={"cents": 5})])
    billing = LaneNode("o://billing", tools=service.shop.tools, model=inner)
    model = Actor(go=[calls("Passing you on.", handoff={"to": "o://billing"})])
    client = await service.start(model, billing, reach=["o://billing/intent"], offer=["handoff"])
    await client.send("go")
    assert await client.decide(approved=True) == [
        "> go",
        "Passing you on.",
        ("handoff", {"to": "o://billing"}, "o://billing"),
        "Billing here, at your service.",
        ("refund", REFUND, "refunded 5"),
        "Done with go.",
    ]
    assert await service.history() == client.shown


@dataclass
class Verdict:
    reason: str
    cents: int


async def test_typed_output_grows_and_a_refused_one_is_replaced(service):
    async def halting(emit):
        await asyncio.sleep(0.05)
        emit(Delta(tool="final_answer", arguments='{"reason": "It was bro'))
        await service.shop.gate.wait()
        return calls(final_answer={"reason": "It was broken."})

    good = {"reason": "Late.", "cents": 5}
    client = await service.start(Actor(go=[halting, calls(final_answer=good)]), output=Verdict)
    assert await client.send("go", drop_at="bro") == ["> go", {"output": {"reason": "It was bro"}}]
    service.shop.gate.set()
    assert await client.reconnect() == ["> go", {"output": good}] == await service.history()


async def test_an_upload_reaches_the_model_and_comes_back_in_the_history(service):
    model = Actor()
    client = await service.start(model)
    await client.send("look", files=[("cat.png", "image/png", PNG)])
    assert [file.name for file in model.requests[-1].messages[0].files] == ["cat.png"]
    reloaded = await service.client()
    await reloaded.load()
    assert "iVBORw0KGgpwaXhlbHM=" in str(reloaded.messages[0])
    await reloaded.regenerate()
    assert (len(model.requests), len((await service.latest()).state.start.files)) == (2, 1)


async def test_regenerating_keeps_the_calls_and_does_not_make_them_again(service):
    model = Actor(go=[calls("Paying.", pay={"cents": 1}), "First try."])
    client = await service.start(model)
    await client.send("go")
    for words in ("Second try.", "Third try."):
        model.scripts["go"][1] = words
        after = ["> go", "Paying.", ("pay", {"cents": 1}, {"paid": 1}), words]
        assert await client.regenerate() == after == await service.history()
    await client.send("next")
    assert model.seen[-2:] == ["Third try.", "next"]
    assert service.shop.paid == [1]


@pytest.mark.parametrize("turn", [0, 1])
async def test_editing_a_message_drops_what_came_after_it(service, turn):
    model = Actor()
    client = await service.start(model)
    for word in ("one", "two", "three"):
        await client.send(word)
    kept = ["> one", "Done with one."][: 2 * turn]
    assert await client.edit(turn, "other") == [*kept, "> other", "Done with other."]
    assert await service.history() == client.shown
    assert model.seen == [*(text.removeprefix("> ") for text in kept), "other"]


async def test_the_text_of_a_model_call_that_broke_off_is_taken_back(service):
    tries = []

    async def flaky(emit):
        tries.append(1)
        await asyncio.sleep(0.05)
        emit(Delta("Broken o" if len(tries) == 1 else "Whole."))
        await asyncio.sleep(0.05)
        if len(tries) == 1:
            raise ModelError("Overloaded.", retry_after=0.01)
        return "Whole."

    client = await service.start(Actor(go=[calls("Paying.", pay={"cents": 1}), flaky]))
    await client.send("hello")
    turn = ["> go", "Paying.", ("pay", {"cents": 1}, {"paid": 1}), "Whole."]
    assert await client.send("go") == ["> hello", "Done with hello.", *turn]
    assert "Broken o" in getattr(client, "wire", "Broken o")


@pytest.mark.parametrize("meanwhile", ["nothing", "it ends", "a restart"])
async def test_a_client_that_drops_mid_sentence_gets_it_all_once(service, meanwhile):
    async def halting(emit):
        await asyncio.sleep(0.05)
        emit(Delta("Half a"))
        await service.shop.gate.wait()
        emit(Delta(" sentence."))
        return "Half a sentence."

    client = await service.start(Actor(go=[calls("Paying.", pay={"cents": 1}), halting]))
    start = ["> go", "Paying.", ("pay", {"cents": 1}, {"paid": 1})]
    assert await client.send("go", drop_at="Half a") == [*start, "Half a"]
    if meanwhile == "a restart":
        await service.restart()
    elif meanwhile == "it ends":
        service.shop.gate.set()
        await (await service.latest()).wait()
    asyncio.get_running_loop().call_later(0.3, service.shop.gate.set)
    assert await client.reconnect() == [*start, "Half a sentence."]
    assert (service.shop.paid, client.error) == ([1], None)


async def test_stop_cancels_the_turn_and_ends_its_calls(service):
    client = await service.start(Actor(go=[calls(slow={})]))
    await client.send("go", drop_at="slow")
    lane = await service.latest()
    assert lane.status == "running"
    reconnecting = asyncio.create_task(client.reconnect())
    async with service.http() as http:
        assert (await http.post("t/stop", json={})).status_code == 204
    assert await reconnecting == ["> go", ("slow", {}, "The turn ended before this call did.")]
    await until(lambda: lane.status == "cancelled")
    assert (await client.send("again"))[-1] == "Done with again."


class Guard(Middleware):
    async def model(self, request, proceed):
        if "forbidden" in request.lane.intent:
            raise OlaneError("Rule 7 of policy.internal matched.")
        return await proceed(request)


async def test_a_failure_and_a_refusal_say_nothing_of_their_cause(service):
    model = Actor()

    async def failing(emit):
        raise ModelError("The key for models.internal was revoked.")

    model.scripts["go"] = [failing]
    client = await service.start(model, middleware=[Guard()])
    await client.send("forbidden")
    assert client.error == "This request was refused."
    await client.send("go")
    assert client.error == "Something went wrong, and this request was not finished."
    model.scripts["go"] = []
    await client.regenerate()
    assert await service.history() == ["> go", "Done with go."] == client.shown[1:]
    assert ".internal" not in getattr(client, "wire", "")


async def test_output_that_broke_off_for_good_is_not_left_in_the_client(service):
    async def failing(emit):
        await asyncio.sleep(0.05)
        emit(Delta(tool="final_answer", arguments='{"reason": "It was bro'))
        await service.shop.gate.wait()
        raise ModelError("Gone.")

    client = await service.start(Actor(go=[failing]), output=Verdict)
    await client.send("go", drop_at="bro")
    service.shop.gate.set()
    await (await service.latest()).wait()
    assert await client.reconnect() in (["> go"], ["> go", {"output": None}])
    assert client.error


async def test_regenerating_a_turn_that_waits_asks_afresh(service):
    client = await service.start(Actor(go=[calls(refund={"cents": 5})]))
    await client.send("go")
    first = await service.latest()
    assert await client.regenerate() == ["> go", ("refund", REFUND, ...)]
    assert first.status == "cancelled"
    await client.decide(approved=True)
    assert (service.shop.paid, client.shown) == ([5], await service.history())


async def test_sub_lanes_side_by_side_each_get_their_approval(service):
    steps = [{"id": name, "intent": f"do {name}"} for name in ("left", "right")]

    class ByIntent(Actor):
        async def reply(self, conversation, emit):
            first, *later = conversation.messages
            if first.text == "go":
                return await super().reply(conversation, emit)
            return Reply("Paid.") if later else calls(refund={"cents": 5})

    model = ByIntent(go=[calls(multiple_step={"steps": steps})])
    client = await service.start(model, offer=["multiple_step"])
    assert (await client.send("go"))[2:] == [("refund", REFUND, ...)] * 2
    assert await client.decide(approved=True) == [
        "> go",
        ("multiple_step", {"steps": steps}, None),
        *[("refund", REFUND, "refunded 5")] * 2,
        "Done with go.",
    ]


async def test_after_a_refused_edit_the_turn_that_stands_is_shown_and_regenerated(service):
    model = Actor(go=[calls("Paying.", pay={"cents": 1}), "Paid."])
    client = await service.start(model, middleware=[Guard()])
    before = await client.send("go")
    await client.edit(0, "forbidden")
    assert client.error == "This request was refused."
    reloaded = await service.client()
    await reloaded.load()
    assert await reloaded.regenerate() == before == await service.history()
    assert service.shop.paid == [1]
