"""Deep arguments and odd plugins either work, or are refused as they load."""

import json
from types import SimpleNamespace
from typing import Any

import pytest
from calls_support import calling, stalling
from calls_support import site as site

from olane import Host, Limits, Observer, OlaneError, Policy, hookimpl, tool
from olane.records import Reply, ToolCall

DEEP = Limits(nesting=300)


def nested(depth=250):
    value = "leaf"
    for _ in range(depth):
        value = {"in": value}
    return value


class AskAlways(Policy):
    name = "ask-always"

    async def check(self, call):
        return "ask"


@pytest.mark.parametrize("gate", ["flag", "policy"])
async def test_a_gated_call_may_be_nested_as_deep_as_the_limit_allows(site, gate):
    saved = []

    @tool(requires_approval=gate == "flag")
    async def save(tree: Any) -> None:
        saved.append(tree)

    deep_call = ToolCall("deep", "save", json.dumps({"tree": nested()}))
    turns = [Reply(calls=(deep_call,)), "Done."]
    options = {"limits": DEEP, "plugins": [AskAlways()] if gate == "policy" else []}
    async with site.host(turns, [save], **options) as host:
        lane = await host.lanes.run("Save.", "o://shop")
        assert lane.as_json()["waiting_on"][0]["arguments"] == {"tree": nested()}
        await lane.approve()
    async with site.host(turns, [save], **options) as host:
        assert (await host.lanes.resume(lane.id)).result == "Done."
    assert saved == [nested()]


async def test_a_result_that_a_person_gives_may_be_nested_as_deep_as_the_limit_allows(site):
    async with site.host([calling("stall"), "Done."], [stalling([])], limits=DEEP) as host:
        lane = await host.lanes.run("Go.", "o://shop")
        await lane.resolve(result=nested())
        assert (await lane.wait()).result == "Done."
    assert json.loads(lane.state.calls["1.1"].result.value) == nested()


class OnlyNodes:
    async def on_node_started(self, node):
        pass


class NotAsync(Observer):
    def on_event(self, lane, event):
        pass


async def open_a_host_with(plugin):
    async with Host(store="memory:", plugins=[plugin]):
        pass


@pytest.mark.parametrize(
    ("observer", "cause"),
    [
        (OnlyNodes(), "not an instance of Observer"),
        (Observer, "not an instance of Observer"),
        (NotAsync(), "on_event must be async"),
    ],
    ids=["no on_event", "a class", "not async"],
)
async def test_an_observer_that_could_not_be_told_of_events_is_refused_as_it_loads(observer, cause):
    with pytest.raises(OlaneError, match=cause):
        await open_a_host_with(SimpleNamespace(olane_observer=hookimpl(lambda: observer)))


@pytest.mark.parametrize("style", ["wrapper", "hookwrapper"])
@pytest.mark.parametrize("hook", ["olane_capabilities", "olane_policy", "olane_models"])
async def test_a_hook_that_wraps_others_is_refused_with_the_way_to_wrap_calls(hook, style):
    def wrap():
        return (yield)

    plugin = SimpleNamespace(**{hook: hookimpl(**{style: True})(wrap)})
    with pytest.raises(OlaneError, match=rf"{hook} is a wrapper.*use olane\.Middleware"):
        await open_a_host_with(plugin)
