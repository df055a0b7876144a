"""Models that charge, go down and come back."""

import inspect
from contextlib import asynccontextmanager

from olane import Delta, Host, Model, ModelError, Price
from olane.kit import to_json
from olane.records import Reply, ToolCall, Usage

A_DOLLAR = Price(input=1000, output=0)  # for one turn of a `Vendor`
TURN = Usage(1000, 0)


class Vendor(Model):
    """Plays the script that the last word of its lane's intent names, or else answers at once.

    `trouble` is an error to raise, a reply to give, or a function that may be either.
    """

    def __init__(self, name, price=A_DOLLAR, *, window=200_000, takes=(), where="here", **scripts):
        self.name = name
        self.price = price
        self.context_tokens = window
        self.trouble = None
        self.seen = []
        self._takes = takes
        self._where = where
        self._scripts = scripts

    def identity(self):
        return {"endpoint": self._where}

    def check_file(self, file):
        if file.media_type not in self._takes:
            raise ModelError(f"It takes no {file.media_type}.")

    async def reply(self, conversation, emit):
        self.seen.append(list(conversation.messages))
        trouble = self.trouble(emit) if callable(self.trouble) else self.trouble
        if inspect.isawaitable(trouble):
            trouble = await trouble
        if isinstance(trouble, Exception):
            raise trouble
        if trouble:
            return trouble
        script = self._scripts.get(conversation.messages[0].text.split()[-1], [])
        played = sum(isinstance(each, Reply) for each in conversation.messages)
        native = to_json({"of": self.name})
        if conversation.aside or played >= len(script):
            emit(Delta(f"From {self.name}."))
            return Reply(f"From {self.name}.", usage=TURN, native=native)
        calls = [
            ToolCall(f"c{played}_{number}", name, to_json(arguments))
            for number, (name, arguments) in enumerate(script[played])
        ]
        return Reply(calls=tuple(calls), usage=TURN, native=native)


def overloaded(retry_after=0):
    return ModelError("Overloaded.", retry_after=retry_after)


def models_of(lane):
    return [step.reply.model for step in lane.sequence if step.reply]


@asynccontextmanager
async def running(*nodes, **options):
    options.setdefault("store", "memory:")
    async with Host(**options) as host:
        for node in nodes:
            await host.start(node)
        yield host
