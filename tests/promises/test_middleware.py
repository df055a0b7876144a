"""Where middleware comes from, in what order it runs, and that a lane never goes without it."""

import pytest
from rules_support import ASK, LOOK, Shop, Watched, delegating, refusal, running, say_yes

from helpers import answers, until
from olane import Host, LaneFailedError, Middleware, ModelError, OlaneError, hookimpl
from olane.records import Reply, Usage
from olane.testing import FunctionModel


class Noting(Middleware):
    def __init__(self, name, notes):
        self.name = name
        self._notes = notes

    async def model(self, request, proceed):
        self._notes.append(f"{self.name} asks")
        reply = await proceed(request)
        self._notes.append(f"{self.name} hears")
        return reply

    async def tool(self, call, proceed):
        return f"{self.name}({await proceed()})"


class Redact(Middleware):
    async def tool(self, call, proceed):
        return (await proceed()).replace("4242", "****")


class Supplying:
    def __init__(self, *middleware):
        self._middleware = middleware

    @hookimpl
    def olane_middleware(self):
        return self._middleware


@pytest.fixture
def model():
    return Watched(
        look=[LOOK],
        job=[ASK, LOOK],
        parent=[delegating("look")],
        waiting_parent=[delegating("job")],
        elsewhere=[delegating("look", "o://billing")],
    )


SOURCES = ["hook", "host", "node", "lane"]


def redacting(source, model):
    """A host, and the options of a lane, of which one has the middleware."""
    plugins = {"hook": [Supplying(Redact())], "host": [Redact()]}.get(source, [])
    node = Shop().node(middleware=[Redact()] if source == "node" else None)
    options = {"middleware": [Redact()]} if source == "lane" else {}
    return running(node, model=model, plugins=plugins), options


async def test_the_hosts_middleware_is_outermost_then_the_nodes_then_the_lanes(model):
    notes = []
    hook, of_host, node1, node2, of_lane = layers = [
        Noting(name, notes) for name in ("hook", "host", "node1", "node2", "lane")
    ]
    node = Shop().node(middleware=[node1, node2])
    async with running(node, model=model, plugins=[Supplying(hook), of_host], store="memory:"):
        lane = await node.run("look", middleware=[of_lane])
    assert answers(lane) == ["hook(host(node1(node2(lane(card 4242)))))"]
    inwards = [f"{layer.name} asks" for layer in layers]
    outwards = [f"{layer.name} hears" for layer in reversed(layers)]
    assert notes == (inwards + outwards) * 2


async def test_a_lane_cannot_take_off_the_middleware_of_its_node(model):
    node = Shop().node(middleware=[Redact()])
    async with running(node, model=model, store="memory:"):
        assert answers(await node.run("look", middleware=[])) == ["card ****"]


async def test_one_instance_that_is_given_twice_runs_once(model):
    layer = Noting("once", [])
    node = Shop().node(middleware=[layer])
    async with running(node, model=model, plugins=[layer], store="memory:"):
        assert answers(await node.run("look", middleware=[layer])) == ["once(card 4242)"]


@pytest.mark.parametrize("source", SOURCES)
async def test_a_changed_result_is_all_that_the_store_and_the_model_get(model, source, olane_home):
    opening, options = redacting(source, model)
    async with opening as host:
        lane = await host.lanes.run("look", "o://shop", **options)
        await lane.follow_up("look")
        await host.lanes.run("parent", "o://shop", **options)
    stored = b"".join(path.read_bytes() for path in olane_home.glob("lanes.db*") if path.is_file())
    told = "".join(request.text for request in model.requests)
    assert (b"card ****" in stored, b"card 4242" in stored) == (True, False)
    assert ("card ****" in told, "card 4242" in told) == (True, False)


async def test_the_hosts_middleware_covers_a_sub_lane_on_another_node(model):
    nodes = Shop().node(), Shop().node("o://billing")
    async with running(*nodes, model=model, plugins=[Redact()], store="memory:") as host:
        await host.lanes.run("elsewhere", "o://shop", reach=["o://billing/intent"])
    assert "card ****" in model.asked("look").text


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("intent", ["job", "waiting_parent"])
async def test_after_a_restart_a_lane_stays_as_it_is_until_its_middleware_is_back(
    model, source, intent
):
    opening, options = redacting(source, model)
    async with opening as host:
        await host.lanes.run(intent, "o://shop", id="job", **options)
    await say_yes("job")

    async with running(Shop().node(), model=model) as host:
        for info in await host.lanes.list():
            assert "middleware 'Redact' is missing" in await refusal(host.lanes.resume(info.id))
            assert (await host.lanes.info(info.id)).cid == info.cid

    opening, options = redacting(source, model)
    async with opening as host:
        lane = await host.lanes.resume("job", **options)
    assert lane.status == "completed"
    assert "card ****" in model.asked("job").text


async def test_a_host_does_not_adopt_a_lane_whose_middleware_it_lacks(model, caplog):
    async with running(Shop().node(), model=model, plugins=[Redact()]) as host:
        await host.lanes.enqueue("look", "o://shop", id="job")

    async with running(Shop().node(), model=model, adopt=True) as host:
        await until(lambda: model.requests or "'Redact' is missing" in caplog.text)
        assert model.requests == []
        assert "middleware=" in (await host.lanes.info("job")).blocked


async def test_middleware_that_a_host_gains_while_a_lane_waits_applies_to_it(model):
    async with running(Shop().node(), model=model) as host:
        await host.lanes.run("job", "o://shop", id="job")
    await say_yes("job")

    async with running(Shop().node(), model=model, plugins=[Redact()]) as host:
        assert answers(await host.lanes.resume("job"))[-1] == "card ****"


async def test_after_a_restart_a_follow_up_needs_its_callers_middleware_again(model):
    async with running(Shop().node(), model=model) as host:
        await host.lanes.run("Hello.", "o://shop", id="chat", middleware=[Redact()])

    async with running(Shop().node(), model=model) as host:
        lane = await host.lanes.load("chat")
        assert "Give middleware= again" in await refusal(lane.follow_up("look"))
        assert answers(await lane.follow_up("look", middleware=[Redact()])) == ["card ****"]


async def test_a_conversation_goes_on_after_its_hosts_middleware_is_retired(model):
    async with running(Shop().node(), model=model, plugins=[Redact()]) as host:
        await host.lanes.run("Hello.", "o://shop", id="chat")

    async with running(Shop().node(), model=model) as host:
        assert answers(await host.lanes.run("look", "o://shop", previous="chat")) == ["card 4242"]


class NotAsync(Middleware):
    def tool(self, call, proceed):
        return proceed()


@pytest.mark.parametrize(
    ("given", "message"), [(Redact, "not an instance of Middleware"), (NotAsync(), "must be async")]
)
async def test_what_cannot_work_as_middleware_is_refused_where_it_is_given(given, message):
    with pytest.raises(OlaneError, match=message):
        Shop().node(middleware=[given])
    with pytest.raises(OlaneError, match=message):
        async with Host(store="memory:", plugins=[Supplying(given)]):
            pass
    async with running(Shop().node(), model=Watched(), store="memory:") as host:
        assert message in await refusal(host.lanes.run("Hello.", "o://shop", middleware=[given]))


async def run_with(model, function, intent="look"):
    """A lane whose model calls go through `function(request, proceed)`."""

    class Around(Middleware):
        async def model(self, request, proceed):
            return await function(request, proceed)

    async with running(Shop().node(), model=model, store="memory:") as host:
        return await host.lanes.run(intent, "o://shop", middleware=[Around()])


async def test_a_changed_request_is_what_the_model_gets_and_the_journal_keeps_its_own(model):
    def hide(request, proceed):
        return proceed(request.map_text(lambda text: text.replace("4242", "****")))

    lane = await run_with(model, hide, "Card 4242. look")
    assert "4242" not in model.last.text
    assert model.last.text.count("****") == 2
    assert (lane.intent, answers(lane)) == ("Card 4242. look", ["card 4242"])


async def test_a_changed_reply_is_what_the_journal_gets(model):
    async def overrule(request, proceed):
        await proceed(request)
        return Reply("Overruled.")

    lane = await run_with(model, overrule)
    assert (lane.result, lane.cycles) == ("Overruled.", 1)


async def test_middleware_can_answer_or_refuse_without_asking_the_model(model):
    async def answer(request, proceed):
        return Reply("From the cache.")

    async def refuse(request, proceed):
        raise OlaneError("Not on Sundays.")

    assert (await run_with(model, answer)).result == "From the cache."
    with pytest.raises(LaneFailedError, match="Not on Sundays"):
        await run_with(model, refuse)
    assert model.requests == []


async def test_middleware_can_fall_back_to_another_model_and_the_reply_says_whose_it_is():
    async def fall_back(request, proceed):
        try:
            return await proceed(request)
        except ModelError:
            return await proceed(request.replace(model=Watched("spare")))

    lane = await run_with(FunctionModel(lambda _: ModelError("Down.")), fall_back)
    assert (lane.result, lane.state.reply.model) == ("spare", "spare")


async def test_a_reply_that_middleware_throws_away_still_counts():
    async def twice(request, proceed):
        await proceed(request)
        return await proceed(request)

    lane = await run_with(FunctionModel(lambda _: Reply("Hi.", usage=Usage(100, 10))), twice)
    assert lane.usage == Usage(200, 20)


async def test_middleware_that_returns_no_reply_is_named(model):
    async def forget_to_return(request, proceed):
        await proceed(request)

    with pytest.raises(LaneFailedError, match="'Around' returned a NoneType, not a Reply"):
        await run_with(model, forget_to_return)
