"""What the tests of a lane's rules share: hosts that restart, a shop, and a model to watch."""

import asyncio
import os
import subprocess
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from olane import Call, Host, LaneNode, OlaneError, tool
from olane.records import Notice, Reply
from olane.testing import FunctionModel
from terminal import COMMAND

ASK = [("ask", {})]
LOOK = [("look", {})]
REFUND = [("refund", {"cents": 5})]
WIPE = [("wipe", {})]


@asynccontextmanager
async def running(*nodes, **options):
    """A host with these nodes. Each `async with` is one life of an application."""
    options.setdefault("adopt", False)
    async with Host(**options) as host:
        for node in nodes:
            await host.start(node)
        yield host


class Shop:
    """Tools that outlive a host, and the list of what they did."""

    def __init__(self):
        self.done = []

    def node(self, address="o://shop", **defaults):
        @tool(requires_approval=True)
        async def refund(cents: int) -> str:
            self.done.append(f"refund {cents}")
            return "refunded"

        @tool
        async def wipe() -> str:
            self.done.append("wipe")
            return "wiped"

        return LaneNode(address, tools=[ask, delegate, look, refund, wipe], **defaults)


@tool(read_only=True)
async def look() -> str:
    return "card 4242"


@tool(read_only=True)
async def ask(call: Call) -> str:
    return await call.ask("Go on?")


@tool(idempotent=True)
async def delegate(intent: str, call: Call, node: str | None = None) -> str:
    child = await call.spawn(intent, node)
    return child.error or str(child.result)


def delegating(intent, node=None):
    return [("delegate", {"intent": intent, "node": node})]


@dataclass
class Request:
    intent: str
    system: str
    tools: list[str]
    text: str


class Watched(FunctionModel):
    """Plays the script that the last word of the latest intent names, and keeps its requests.

    After its script, or without one, it answers with its own name.
    """

    def __init__(self, name="watched", /, **scripts):
        super().__init__(self._turn, name=name)
        self._scripts = scripts
        self.requests = []

    def _turn(self, conversation):
        intent = ""
        played = 0
        for message in conversation.messages:
            if isinstance(message, Notice):
                intent = message.text.split()[-1]
                played = 0
            played += isinstance(message, Reply)
        tools = [spec.name for spec in conversation.tools]
        text = repr(conversation.messages)
        self.requests.append(Request(intent, conversation.system, tools, text))
        script = self._scripts.get(intent, [])
        return script[played] if played < len(script) else self.name

    @property
    def last(self):
        return self.requests[-1]

    def asked(self, intent):
        """The latest request for this intent."""
        return [request for request in self.requests if request.intent == intent][-1]


async def say_yes(lane_id, **options):
    """Answer all of a lane's waits, from a host that cannot run it."""
    async with Host(adopt=False, **options) as host:
        lane = await host.lanes.load(lane_id)
        for owner, wait in await lane.open_waits():
            if wait.kind == "approval":
                await owner.approve(wait.call)
            else:
                await owner.answer("Yes.", wait.call)


async def refusal(awaitable):
    """The message of the error that it raises. Empty if it raises none."""
    try:
        await awaitable
    except OlaneError as error:
        return str(error)
    return ""


async def until_ended(host, lane_id):
    """Unlike `wait`, this leaves it to the host whether to run the lane."""
    async with asyncio.timeout(20):
        while True:
            info = await host.store.info(lane_id)
            if info and info.status.ended:
                return await host.lanes.load(lane_id)
            await asyncio.sleep(0.005)


def process(*words):
    """Run a program that can import this module."""
    here = Path(__file__).parent
    paths = filter(None, [str(here), str(here.parent), os.environ.get("PYTHONPATH")])
    done = subprocess.run(
        [str(word) for word in words],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def command(*words):
    return process(*COMMAND, *words)


def lay_out_plugin(site, files):
    """As pip would: a distribution whose entry point `acme` is the module `acme_plugin`."""
    files = files | {
        "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1\n",
        "acme-1.dist-info/entry_points.txt": "[olane]\nacme = acme_plugin\n",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
