"""Running synchronous tools, which cannot be stopped, on threads."""

import asyncio
import concurrent.futures.thread
import contextvars
import inspect
import os
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any

from olane._nodes.call import Call
from olane._nodes.tool import Tool
from olane._values import world
from olane._values.errors import ErrorCode, OlaneError
from olane._values.secrets import redacted_message

# asyncio's own pool is so small that a few blocked tools would stall every other lane.
_MOST_THREADS = 1024

# In Python 3.11, a process forked from a pool's thread tries to join that thread as it exits,
# and so fails with status 1. This is the line that later versions have.
_pool_threads: Any = getattr(concurrent.futures.thread, "_threads_queues", None)
if _pool_threads is not None and hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool_threads.clear)


class Threads:
    """A caller reserves a thread before it records a call, so one that queues has not started."""

    def __init__(self) -> None:
        self._pool: Executor | None = None
        self._free = asyncio.Semaphore(_MOST_THREADS)
        self._abandoned: dict[str, Future[Any]] = {}  # still running, by idempotency key
        self._passed_on = 0  # reservations that those now hold

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._pool = None

    async def reserve(self, tool: Tool) -> None:
        """Follow it with `release`."""
        if not (self._free.locked() and tool.timeout):
            await self._free.acquire()
            return
        try:
            await asyncio.wait_for(self._free.acquire(), tool.timeout)
        except TimeoutError:
            raise OlaneError(
                f"{tool.name}() did not run: all {_MOST_THREADS:,} threads for synchronous tools "
                f"stayed busy for {tool.timeout:g} s.",
                ErrorCode.CONNECTION_LIMIT_REACHED,
            ) from None

    def release(self) -> None:
        if self._passed_on:
            self._passed_on -= 1
        else:
            self._free.release()

    async def run(self, tool: Tool, keywords: dict[str, Any], call: Call) -> Any:
        """A repeat of a call whose thread still runs waits for that, and does not run beside it."""
        earlier = self._abandoned.get(call.idempotency_key) if self._abandoned else None
        if earlier and not tool.read_only:
            value = await asyncio.wrap_future(earlier)
        else:
            self._pool = self._pool or world.current.thread_pool()
            context = contextvars.copy_context()
            running = self._pool.submit(context.run, _call_sync, tool.function, keywords)
            try:
                value = await asyncio.wrap_future(running)
            except asyncio.CancelledError:
                self._abandon(running, call.idempotency_key)
                raise
        return await value if inspect.isawaitable(value) else value

    def _abandon(self, running: Future[Any], key: str) -> None:
        loop = asyncio.get_running_loop()

        def forget() -> None:
            if self._abandoned.get(key) is running:
                del self._abandoned[key]
            self._free.release()

        def ended(_: Future[Any]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(forget)

        self._abandoned[key] = running
        self._passed_on += 1
        running.add_done_callback(ended)


def _call_sync(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    try:
        return function(**keywords)
    except StopIteration as error:  # a future cannot carry it, and would never finish
        raise OlaneError(redacted_message(error), ErrorCode.UNKNOWN) from error
