"""Real processes on one store, and a ledger of what they did to the world outside it."""

import asyncio
import logging
import multiprocessing
import os
import signal
import traceback
from contextlib import asynccontextmanager

from olane import Host, LaneNode
from olane.testing import ScriptedModel

# Forked from a server that has done the imports, a process starts in a tenth of the time.
_PRELOADED = [
    "jinja2",
    "jsonschema_rs",
    "docstring_parser",
    "olane._api",
    "olane.plugins.archive",
    "olane.plugins.capabilities.evaluate",
    "olane.plugins.capabilities.execute",
    "olane.plugins.stores.sqlite.store",
    "olane.testing",
    "pytest",
]
KILLED = -signal.SIGKILL


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Site:
    """A folder with a store and a ledger. Leaving it ends the processes that it started."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.path, self._ledger = folder, folder / "lanes.db", folder / "ledger"
        self.url = f"sqlite:///{self.path}"
        self._ledger.touch()
        self._processes = []

    def __getstate__(self):
        return vars(self) | {"_processes": []}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in list(self._processes):
            self.kill(process)

    def note(self, *words):
        with self._ledger.open("a") as file:
            file.write(" ".join(map(str, words)).replace("\n", " | ") + "\n")

    def noted(self, kind):
        lines = (line.partition(" ") for line in self._ledger.read_text().splitlines())
        return [rest for first, _, rest in lines if first == kind]

    def start(self, main, *arguments):
        """Run `async def main(site, *arguments)` in a new process."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        process = context.Process(target=_serve, args=(self, dict(os.environ), main, arguments))
        process.start()
        self._processes.append(process)
        return process

    def finish(self, process):
        process.join(120)
        status = self.kill(process)
        assert self.noted("raised") == []
        return status

    def kill(self, process):
        if process.exitcode is None:
            process.kill()
        process.join()
        status = process.exitcode
        self._processes.remove(process)
        process.close()
        return status

    async def run(self, main, *arguments):
        return await self.ended(self.start(main, *arguments))

    async def ended(self, process):
        return await asyncio.to_thread(self.finish, process)

    @asynccontextmanager
    async def host(self, turns=("Done.",), tools=None, **options):
        """A host on the store, with the tools, if any, at `o://shop`."""
        usual = {"store": self.url, "model": ScriptedModel(turns), "adopt": False}
        async with Host(**usual | options) as host:
            if tools is not None:
                await host.start(LaneNode("o://shop", tools=tools))
            yield host


def _serve(site, environment, main, arguments):
    os.environ.clear()
    os.environ.update(environment)
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: site.note("logged", handler.format(record))
    logging.getLogger().addHandler(handler)
    try:
        asyncio.run(main(site, *arguments))
    except BaseException:
        site.note("raised", traceback.format_exc())
        raise
