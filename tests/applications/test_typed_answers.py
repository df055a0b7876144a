from dataclasses import dataclass

import pytest
from applications_support import running

from helpers import answers
from olane import LaneFailedError, LaneNode, Middleware, OlaneError
from olane.testing import ScriptedModel


@dataclass
class Offer:
    words: str
    cents: int


class WithinLimit(Middleware):
    async def tool(self, call, proceed):
        if call.method == "final_answer" and call.arguments["cents"] > call.deps:
            raise OlaneError(f"Offer at most {call.deps} cents.")
        return await proceed()


async def limit(scope):
    return 100


def offering(*amounts):
    return ScriptedModel([[("final_answer", {"words": "a b c", "cents": n})] for n in amounts])


async def test_a_typed_answer_streams_as_it_grows(host):
    node = await host.start(LaneNode("o://desk", model=offering(5), output=Offer))
    lane = await node.submit("Offer.")
    assert [event.data.output async for event in lane if event.type == "delta"] == [
        {"words": "a"},
        {"words": "a b"},
        {"words": "a b c", "cents": 5},
    ]


async def test_a_validator_uses_deps_and_sends_the_model_back(store_url):
    node = LaneNode("o://desk", output=Offer, middleware=[WithinLimit()])
    async with running(store_url, node, deps=limit):
        lane = await node.submit("Offer.", model=offering(500, 90))
        resets = [event async for event in lane if event.type == "delta" and event.data.reset]
        assert (lane.result.cents, len(resets)) == (90, 1)
        assert answers(lane)[0] == "Offer at most 100 cents."
        with pytest.raises(LaneFailedError, match="Offer at most"):
            await node.run("Offer.", model=offering(500, 500, 500))
