"""A waiting lane costs its host no memory."""

import gc
import weakref
from dataclasses import dataclass

import pytest
from calls_support import calling, delegate, refunding
from calls_support import site as site

from helpers import until
from olane.records import Notice
from olane.testing import FunctionModel


@dataclass
class Verdict:
    refunded: bool


def turn(conversation):
    last = conversation.messages[-1]
    if not isinstance(last, Notice) or "Hello" in last.text:
        return "Done."
    if "Delegate" in last.text:
        return calling("delegate", intents=["Refund."])
    return calling("refund", cents=5)


def shop(site):
    return site.host(tools=[refunding([]), delegate], model=FunctionModel(turn))


async def waiting_lanes_in_memory(host, state_class):
    """Apart from the last hundred, which a host keeps on purpose."""
    stored = {info.id for info in await host.lanes.list(status="waiting")}
    assert stored
    host.lanes.clean_lanes()
    gc.collect()
    return stored & {each.start.id for each in gc.get_objects() if type(each) is state_class}


@pytest.mark.parametrize("kind", ["follow-up", "sub-lane", "output", "own model"])
async def test_a_waiting_lane_is_not_kept_in_memory(site, kind):
    async with shop(site) as host:
        greeting = await host.lanes.run("Hello.", "o://shop")
        options = {
            "follow-up": {"previous": greeting.id},
            "output": {"output": Verdict},
            "own model": {"model": FunctionModel(turn, name="own")},
        }.get(kind, {})
        for _ in range(5):
            intent = "Delegate." if kind == "sub-lane" else "Refund."
            await host.lanes.run(intent, "o://shop", **options)
        await host.lanes.run("Hello.", "o://shop")  # so that no pending callback holds the last
        assert await waiting_lanes_in_memory(host, type(greeting.state)) == set()


async def test_what_was_given_to_a_waiting_lane_is_let_go_once_another_host_has_ended_it(site):
    async with shop(site) as web, shop(site) as worker:
        model = FunctionModel(turn)
        given = weakref.ref(model)
        await web.lanes.run("Refund.", "o://shop", id="job", model=model)
        del model
        lane = await worker.lanes.load("job")
        await lane.approve()
        assert (await lane.wait()).result == "Done."
        web.lanes.clean_lanes()

        def is_let_go():
            gc.collect()
            return given() is None

        await until(is_let_go)
