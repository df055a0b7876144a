"""Small things that many tests need."""

import asyncio

from olane import tool
from olane.records import Reply
from olane.testing import FunctionModel


@tool(read_only=True)
async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def adding(rounds):
    return [[("add", {"a": number, "b": 1})] for number in range(rounds)]


def by_intent(latency=0, **scripts):
    """A model that plays the script that the last word of its lane's intent names."""

    async def turn(conversation):
        await asyncio.sleep(latency)
        played = sum(isinstance(message, Reply) for message in conversation.messages)
        return [*scripts[conversation.messages[0].text.split()[-1]], "Done."][played]

    return FunctionModel(turn)


def types(lane):
    return [step.type for step in lane.sequence]


def answers(lane):
    """The texts that the model was given for its calls."""
    messages = lane.state.conversation.messages
    return [answer.text for message in messages if isinstance(message, tuple) for answer in message]


async def until(condition):
    """Wait for something that is certain to happen."""
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Gate:
    """A tool that has a side effect, and then blocks until it is opened."""

    def __init__(self, **flags):
        self.entered, self.opened = asyncio.Event(), asyncio.Event()
        self.calls = 0
        self.tool = tool(self._block, name="block", **flags)

    async def _block(self) -> str:
        self.calls += 1
        self.entered.set()
        await self.opened.wait()
        return "through"
