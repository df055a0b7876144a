"""A file of tools and a store for the `olane` command, which runs as real processes."""

import json

import pytest

from terminal import olane

_TOOLS = '''
import asyncio, json, pathlib
from olane import Call, ModelError, hookimpl, tool
from olane.testing import FunctionModel

HERE = pathlib.Path(__file__).parent

def note(word):
    with (HERE / "effects").open("a") as file:
        print(word, file=file)

def play(conversation):
    """The intent is the script. The answer is what the last call gave."""
    turns = json.loads(conversation.messages[0].text)
    played = sum(type(message).__name__ == "Reply" for message in conversation.messages)
    return turns[played] if played < len(turns) else conversation.messages[-1][-1].text

def play_unless_down(conversation):
    if (HERE / "down").exists() and len(conversation.messages) > 1:
        raise ModelError("Overloaded.", retry_after=120)
    return play(conversation)

@hookimpl
def olane_models():
    return {
        "script": lambda _: FunctionModel(play_unless_down, name="script"),
        "spare": lambda _: FunctionModel(play, name="spare"),
    }

@tool(requires_approval=True)
async def refund(cents: int) -> str:
    note(cents)
    return "refunded"

@tool(idempotent=True)
async def charge() -> str:
    note("charge")
    return "charged"

@tool(read_only=True)
async def ask(question: str, call: Call) -> str:
    return await call.ask(question)

@tool(timeout=0.01)
async def stall() -> None:
    await asyncio.Event().wait()

@tool(idempotent=True)
async def delegate(scripts: list, call: Call) -> list:
    return [(await call.spawn(json.dumps(script))).result for script in scripts]
'''
WAITING = 3


class Shell:
    def __init__(self, folder):
        self.folder = folder
        self.tools = folder / "tools.py"
        self.tools.write_text(_TOOLS)
        self._effects = folder / "effects"
        self._effects.touch()

    @property
    def effects(self):
        return self._effects.read_text().split()

    def start(self, *turns, status=WAITING):
        """Run a lane that plays these turns. Returns what `--json` says of it."""
        words = "run", json.dumps(turns), "--tools", self.tools, "--model", "script", "--json"
        return json.loads(olane(*words, status=status).stdout)

    def resume(self, lane, *words, status=0):
        return olane("resume", lane["id"], "--tools", self.tools, *words, status=status)


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)
