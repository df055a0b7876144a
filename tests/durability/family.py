"""Lanes that between them hold every kind of record."""

from olane import Call, LaneNode, tool
from olane.records import Reply, ToolCall, Usage
from olane.testing import FunctionModel

TURNS = {
    "Refund A17.": [
        Reply("", stop="end"),
        Reply("Looking.", (ToolCall("t1", "order", '{"order_id":"A17"}'),), usage=Usage(90, 9, 5)),
        [("refund", {"cents": 2**70}), ("refund", {"cents": 500})],
        [("confirm", {}), ("delegate", {})],
        "Refunded é \U0001f600.",
    ],
    "Tell the warehouse.": [[("order", {"order_id": "none"})], [("notify", {})], "Told."],
    "And B42?": [[("order", {"order_id": "B42"})], "It is a lamp."],
}


def next_turn(conversation):
    played = 0
    for message in reversed(conversation.messages):
        played += isinstance(message, Reply)
        for intent, turns in TURNS.items():
            if intent in getattr(message, "text", ""):
                return turns[played]
    raise AssertionError(conversation)


class Shop(LaneNode):
    def __init__(self):
        super().__init__("o://shop")
        self.items = {"A17": "teapot", "B42": "lamp"}
        self.done = []

    @tool(read_only=True)
    async def order(self, order_id: str) -> dict[str, str]:
        return {"item": self.items[order_id]}

    @tool(requires_approval=True)
    async def refund(self, cents: int) -> str:
        self.done.append(cents)
        return "refunded"

    @tool(requires_approval=True)
    async def notify(self) -> str:
        self.done.append("notify")
        return "notified"

    @tool(read_only=True)
    async def confirm(self, call: Call) -> str:
        return await call.ask("To which card?")

    @tool(idempotent=True)
    async def delegate(self, call: Call) -> str:
        return (await call.spawn("Tell the warehouse.")).result


async def run_family(host, shop=None):
    """A follow-up of a lane with a denial, an approval, an answer and a sub-lane that waits."""
    shop = await host.start(shop or Shop())
    lane = await shop.run("Refund A17.", model=FunctionModel(next_turn), scope={"tenant": 1})
    await lane.deny("3.1", reason="Too much.")
    await lane.approve("3.2")
    await (await lane.wait()).answer("The old one.")
    await (await lane.wait()).approve()
    await lane.wait()
    return await lane.follow_up("And B42?")
