"""What the tests of workflows, conversations, files and forks share."""

from contextlib import asynccontextmanager

from olane import Host, tool
from olane.records import Notice, Reply
from olane.testing import FunctionModel

PNG = b"\x89PNG\r\n\x1a\n" + b"pixels"
PDF = b"%PDF-1.7\n/Type /Page\n"


@asynccontextmanager
async def running(store, *nodes, **options):
    """A host with these nodes. Each `async with` is one life of an application."""
    options.setdefault("adopt", False)
    async with Host(store=store, **options) as host:
        for node in nodes:
            await host.start(node)
        yield host


class Bank:
    """Tools that outlive a host, and what they did."""

    def __init__(self):
        self.paid = []

        @tool(requires_approval=True)
        async def refund(cents: int) -> str:
            self.paid.append(cents)
            return f"refunded {cents}"

        @tool
        async def pay(cents: int) -> str:
            self.paid.append(cents)
            return f"paid {cents}"

        self.refund = refund
        self.pay = pay
        self.tools = [refund, pay]


class Parrot(FunctionModel):
    """Plays the script that the last word of the latest intent names, then repeats that word."""

    def __init__(self, name="parrot", /, **scripts):
        super().__init__(self._turn, name=name)
        self._scripts = scripts
        self.requests = []
        self.systems = []

    def _turn(self, conversation):
        if conversation.aside:
            return "A summary."
        self.requests.append(list(conversation.messages))
        self.systems.append(conversation.system)
        played = 0
        for message in reversed(conversation.messages):
            if isinstance(message, Notice):
                break
            played += isinstance(message, Reply)
        word = message.text.split()[-1]
        script = self._scripts.get(word, [])
        return script[played] if played < len(script) else f"{self.name}: {word}"

    @property
    def seen(self):
        """The texts of its last request."""
        return texts(self.requests[-1])


def texts(messages):
    found = []
    for message in messages:
        if isinstance(message, tuple):
            found += [answer.text for answer in message]
        else:
            found.append(message.text or message.calls[0].name)
    return found


async def said(host, thread, **options):
    return [each["content"] for each in await host.lanes.messages(thread, **options)]
