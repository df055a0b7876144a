"""The one-line way in."""

import asyncio
import contextvars
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Unpack

from olane._engine.options import LaneOptions, Output
from olane._host.host import Host
from olane._journal.store import Store
from olane._lanes.lane import Lane
from olane._lanes.lane_node import LaneNode
from olane._nodes.node import Node


def run(
    intent: str,
    *,
    tools: Iterable[Callable[..., Any] | Node] = (),
    store: str | Store | None = None,
    **options: Unpack[LaneOptions[Output]],
) -> Lane[Output]:
    """Run one lane over some functions and nodes, in a host of its own, and return it.

    It blocks, and works from any thread and inside a running event loop, as in a notebook.
    """
    given = list(tools)
    nodes = [each for each in given if isinstance(each, Node)]
    agent = LaneNode("o://agent", tools=[each for each in given if not isinstance(each, Node)])

    async def main() -> Lane:
        # It must not adopt: it ends with its lane, and would leave the others half way.
        async with Host(model=options.get("model"), store=store, adopt=False) as host:
            for node in (agent, *nodes):
                await host.start(node)
            if options.get("reach") is None and not options.get("previous"):
                options["reach"] = [a for a, node in host.nodes.items() if not node.system_node]
            return await agent.run(intent, **options)

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _on_another_thread(main)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(main())


def _on_another_thread(main: Callable[[], Any]) -> Lane:
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    task: asyncio.Task[Lane] = loop.create_task(main(), context=contextvars.copy_context())

    def drive() -> Lane:
        with runner:
            return loop.run_until_complete(task)

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(drive).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
