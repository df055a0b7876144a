"""The node and the model of `interfaces.py`. An intent is `rounds N` or `words N`."""

from olane import LaneNode, hookimpl, tool
from olane.testing import FunctionModel


class Workshop(LaneNode):
    @tool(idempotent=True)
    def double(self, number: int) -> int:
        return 2 * number

    @tool(read_only=True)
    def rows(self, count: int) -> list[dict]:
        return [{"id": number, "text": "x" * 80} for number in range(count)]


def next_turn(conversation):
    kind, count = conversation.messages[0].text.split()[-2:]
    if kind == "words":
        return "word " * int(count)
    done = len(conversation.messages) // 2
    return [("double", {"number": done})] if done < int(count) else "Done."


MODEL, shop = FunctionModel(next_turn, name="workshop"), Workshop("o://workshop")


@hookimpl
def olane_models():
    return {"workshop": lambda _: MODEL}
