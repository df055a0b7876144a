"""What the MCP tests share."""

import json
import sys
from pathlib import Path

import psutil

from olane.plugins.mcp import mcp_nodes

SECRET = 'hush"4f1c9e'
SCRIPTED = '''
import json
from olane import hookimpl
from olane.testing import FunctionModel

def play(conversation):
    """The intent is the script."""
    turns = [*json.loads(conversation.messages[0].text), "Done."]
    return turns[sum(type(message).__name__ == "Reply" for message in conversation.messages)]

@hookimpl
def olane_models():
    return {"script": lambda _: FunctionModel(play, name="script")}
'''


class Unruly:
    """`unruly_server.py`, from the outside."""

    def __init__(self, folder):
        self.folder = folder

    def config(self, *faults, **settings):
        for fault in faults:
            (self.folder / fault).touch()
        script = str(Path(__file__).with_name("unruly_server.py"))
        entry = {"command": sys.executable, "args": ["-S", script, str(self.folder)]}
        return {"mcpServers": {"s": entry | {"env": {"API_TOKEN": SECRET}} | settings}}

    def file(self, *faults):
        (path := self.folder / "my servers.json").write_text(json.dumps(self.config(*faults)))
        return path

    async def start(self, host, *faults, limits=None, **settings):
        return await host.start(*mcp_nodes(self.config(*faults, **settings), limits=limits))

    def _noted(self, name):
        return (self.folder / name).read_text().split() if (self.folder / name).exists() else []

    @property
    def calls(self):
        return self._noted("calls")

    @property
    def pids(self):
        return list(map(int, self._noted("pids")))

    @property
    def living(self):
        return list(filter(lives, self.pids))


def lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
