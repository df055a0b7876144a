"""A model that plays scripts, and the tools that they call."""

import asyncio
import re

from olane import Call, Delta, Model, ModelError, tool
from olane.kit import to_json
from olane.records import Notice, Reply, ToolCall

LOCATE = {"name": "locate", "description": "Where the user is."}
PNG = b"\x89PNG\r\n\x1a\n" + b"pixels"


def calls(text="", /, **named):
    return Reply(text, tuple(ToolCall(name, name, to_json(v)) for name, v in named.items()))


class Actor(Model):
    """Plays the script that the last word of the latest intent names, then repeats that word.

    A turn is a text, a reply, or an async function of `emit` that returns one.
    """

    def __init__(self, name="actor", /, **scripts):
        self.name = name
        self.scripts = scripts
        self.requests = []

    def check_file(self, file):
        if file.media_type != "image/png":
            raise ModelError("The endpoint at models.internal takes only PNG.")

    @property
    def seen(self):
        """The texts of its last request."""
        found = []
        for message in self.requests[-1].messages:
            each = message if isinstance(message, tuple) else [message]
            found += [part.text for part in each if part.text]
        return found

    async def reply(self, conversation, emit):
        self.requests.append(type(conversation)(conversation.system, conversation.tools, []))
        self.requests[-1].messages += conversation.messages
        played = 0
        for message in reversed(conversation.messages):
            if isinstance(message, Notice):
                break
            played += isinstance(message, Reply)
        word = message.text.split()[-1]
        script = self.scripts.get(word, [])
        turn = script[played] if played < len(script) else f"Done with {word}."
        if callable(turn):
            turn = await turn(emit)
            return Reply(turn) if isinstance(turn, str) else turn
        turn = Reply(turn) if isinstance(turn, str) else turn
        for piece in re.findall(r"\s*\S+", turn.text):
            await asyncio.sleep(0.002)
            emit(Delta(piece))
        return turn


class Shop:
    """Tools that outlive a host, and what they did."""

    def __init__(self):
        self.paid = []
        self.gate = asyncio.Event()

        @tool(requires_approval=True)
        async def refund(cents: int, currency: str = "EUR") -> str:
            self.paid.append(cents)
            return f"refunded {cents}"

        @tool
        async def pay(cents: int) -> dict[str, int]:
            self.paid.append(cents)
            return {"paid": cents}

        @tool(read_only=True)
        async def slow() -> str:
            await self.gate.wait()
            return "at last"

        @tool(read_only=True)
        async def broken() -> str:
            raise RuntimeError("db-7.internal refused the query")

        @tool(read_only=True)
        async def size(call: Call) -> str:
            return f"size {await call.ask('Which size?')}"

        self.tools = [refund, pay, slow, broken, size]
