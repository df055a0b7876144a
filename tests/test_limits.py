"""The default limits, just below and just above, in a process whose memory is capped."""

import asyncio
import subprocess
import sys

import pytest

from olane import Call, Host, LaneNode, Limits, Node, OlaneError, tool
from olane.plugins.transports.zeromq.leader import Leader
from olane.testing import FunctionModel, ScriptedModel

CAP = 2**30
LIMITS = Limits()
MARGIN = 1000


def roomy(*turns):
    model = ScriptedModel([*turns, "Done."])
    model.context_tokens = 10**8
    return model


async def error_of(function, **arguments):
    """What a lane records as the error of one call, after it is read back from the store."""
    async with Host(model=roomy([("f", arguments)])) as host:
        lane = await (await host.start(LaneNode("o://a", tools=[tool(function, name="f")]))).run(
            "Go."
        )
    async with Host() as host:
        return (await host.lanes.load(lane.id)).state.calls["1.1"].result.error


async def input_bytes():
    async with Host(model=roomy()) as host:
        node = await host.start(LaneNode("o://a"))
        lane = await node.run("Go.", context="x" * (LIMITS.input_bytes - MARGIN))
        assert lane.result == "Done."
        with pytest.raises(OlaneError, match="input_bytes"):
            await node.run("Go.", context="x" * LIMITS.input_bytes)


async def result_bytes():
    assert await error_of(lambda: "x" * (LIMITS.result_bytes - MARGIN)) is None
    assert "result_bytes" in await error_of(lambda: "x" * LIMITS.result_bytes)


async def call_bytes():
    async with Leader(), Host(transport="ipc") as server, Host(transport="ipc") as client:
        await server.start(Node("o://a", tools=[tool(lambda text: len(text), name="measure")]))
        size = LIMITS.call_bytes - MARGIN
        assert await client.use("o://a", "measure", {"text": "x" * size}) == size
        with pytest.raises(OlaneError, match="call_bytes"):
            await client.use("o://a", "measure", {"text": "x" * LIMITS.call_bytes})


async def nesting():
    def nested(depth):
        value = 0
        for _ in range(depth):
            value = [value]
        return value

    assert await error_of(nested, depth=LIMITS.nesting) is None
    assert "nesting" in await error_of(nested, depth=LIMITS.nesting + 1)


async def lane_depth():
    @tool(read_only=True)
    async def deeper(call: Call):
        return (await call.spawn("Go.")).result

    def turn(talk):
        return talk.messages[-1][0].text if len(talk.messages) > 1 else [("deeper", {})]

    async with Host(model=FunctionModel(turn)) as host:
        lane = await (await host.start(LaneNode("o://a", tools=[deeper]))).run("Go.")
        assert "lane_depth" in lane.result
        assert len(await host.lanes.list()) == 1 + LIMITS.lane_depth


@pytest.mark.outside
@pytest.mark.parametrize(
    "limit", ["input_bytes", "result_bytes", "call_bytes", "nesting", "lane_depth"]
)
def test_a_limit_can_be_reached_and_not_passed(limit):
    done = subprocess.run([sys.executable, __file__, limit], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    asyncio.run(globals()[sys.argv[1]]())
