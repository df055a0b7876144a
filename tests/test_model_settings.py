"""Settings after a model's name: keyword arguments, from which a later host makes it again."""

from datetime import timedelta

import pytest

from fake_anthropic import failure, text, turn, use
from helpers import add
from olane import Host, LaneNode, OlaneError, hookimpl, tool
from olane.kit import model_text
from olane.plugins.archive import export_lane
from olane.plugins.schedules import schedule, schedules
from olane.testing import FunctionModel, check_recording

DONE = turn(text("Done."))


class Echo:
    @hookimpl
    def olane_models(self):
        def make(rest, **settings):
            return FunctionModel(lambda _: repr(settings), name=f"echo:{rest}")

        return {"echo": make, "plain": lambda _: FunctionModel(str, name="plain")}


@pytest.fixture
async def host():
    async with Host(store="memory:", plugins=[Echo()]) as host:
        yield host


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        ("a=1 b=0.5  c=true d=null e=False", {"a": 1, "b": 0.5, "c": True, "d": None, "e": False}),
        ("ttl=1h effort=low x=NaN", {"ttl": "1h", "effort": "low", "x": "NaN"}),
        ("a.b=1 a.c.d=x", {"a": {"b": 1, "c": {"d": "x"}}}),
        ('a="one b=2" c=[1, {"d": "\\u007c"}]', {"a": "one b=2", "c": [1, {"d": "|"}]}),
        ('a="x \\u007c y"', {"a": "x | y"}),
    ],
)
async def test_they_reach_any_provider_as_keywords(host, given, settings):
    node = await host.start(LaneNode("o://agent"))
    lane = await node.run("Go.", model=f"echo:/My Models/m@http://localhost/?v=1 {given}")

    assert lane.result == repr(settings)
    assert lane.state.model == "echo:/My Models/m@http://localhost/?v=1"
    model = host.model(f"echo:m {given}")
    assert host.model(model_text(model)) is model
    assert host.model("echo:m") is not model


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("echo a=1 a=2", "a is given twice"),
        ("echo a=1 a.b=2", "a.b is given twice"),
        ("echo a= b=1", "a has no value"),
        ("echo a={b:9876543210}", "not valid JSON"),
        ("echo a=b 9876543210", "not NAME=VALUE"),
        ("echo api_key=9876543210x", "looks like a secret"),
        ("echo headers.Authorization=x9876543210", "looks like a secret"),
        ("echo url=https://me:9876543210@localhost", "looks like a secret"),
        ("plain a=1", "does not take these settings.*'a'"),
        ("anthropic client=x", "async clients"),
        ("anthropic temperature=0", "temperature is not a setting"),
    ],
)
async def test_a_mistake_is_named_and_no_value_is_quoted(host, given, said):
    with pytest.raises(OlaneError, match=said) as caught:
        host.model(given)
    assert "9876543210" not in str(caught.value)


async def test_a_later_host_resumes_forks_and_follows_with_each_models_own(api, tmp_path):
    def script(request):
        if request["max_tokens"] == 100:
            return failure(529, "overloaded_error", retry_after="600")
        return DONE if len(request["messages"]) > 1 else turn(use("add", {"a": 1, "b": 2}))

    api.script = script
    store = f"sqlite:///{tmp_path}/lanes.db"
    tools = [tool(add, requires_approval=True)]
    order = ["anthropic max_tokens=100", "anthropic max_tokens=200 thinking.type=adaptive"]
    async with Host(store=store) as host:
        lane = await (await host.start(LaneNode("o://agent", tools=tools))).run("Go.", model=order)

    async def resume(lane):
        await lane.approve()
        return await host.lanes.resume(lane.id)

    for go_on in (resume, lambda lane: lane.fork(), lambda lane: lane.follow_up("More.")):
        api.requests.clear()
        async with Host(store=store, adopt=False) as host:
            await host.start(LaneNode("o://agent", tools=tools))
            assert (await go_on(await host.lanes.load(lane.id))).result == "Done."
        sent = [(request["max_tokens"], request.get("thinking")) for request in api.requests]
        assert sent == [(100, None), (200, {"type": "adaptive"})]


async def test_a_host_that_cannot_make_the_model_says_why(tmp_path):
    store = f"sqlite:///{tmp_path}/lanes.db"
    async with Host(store=store, plugins=[Echo()]) as host:
        lane = await (await host.start(LaneNode("o://agent"))).run("Go.", model="echo:m a=1")
    async with Host(store=store) as host:
        await host.start(LaneNode("o://agent"))
        with pytest.raises(OlaneError, match="No plugin has the model 'echo'"):
            await (await host.lanes.load(lane.id)).follow_up("More.")


async def test_a_schedule_that_a_lane_makes_keeps_them(api):
    api.script = [turn(use("schedule", {"intent": "Report.", "every_seconds": 86400})), DONE]
    api.script += [DONE]  # in case its first occurrence comes at once
    async with Host(store="memory:", adopt=False) as host:
        node = await host.start(LaneNode("o://agent", offer=["schedule"]))
        lane = await node.run("Report daily.", model="anthropic max_tokens=100")
        await lane.approve()
        await lane.wait()
        (made,) = await schedules(host)
    assert made.options["model"] == "anthropic:claude-sonnet-5-6 max_tokens=100"


async def test_a_recording_stands_in_for_a_nodes_model_that_has_them(api, tmp_path):
    def node():
        return LaneNode("o://agent", model="anthropic max_tokens=100")

    api.script = [DONE]
    async with Host(store="memory:") as host:
        lane = await (await host.start(node())).run("Go.")
        await export_lane(host, lane.id, tmp_path / "lane.car")
    assert (await check_recording(tmp_path / "lane.car", tools=[node()])).result == "Done."


async def test_a_schedule_for_a_node_elsewhere_keeps_no_key(host):
    with pytest.raises(OlaneError, match="looks like a secret"):
        await schedule(
            host, "daily", "Go.", node="o://away", every=timedelta(days=1), model="echo api_key=abc"
        )
