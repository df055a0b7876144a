"""Waiting for a task that goes on if its waiter is cancelled."""

import asyncio
from typing import TypeVar

T = TypeVar("T")


def shielded(task: asyncio.Task[T]) -> asyncio.Future[T]:
    """As `asyncio.shield`, but an error that nobody waits for any more is dropped.

    From Python 3.14 on, that one logs it, though here it may only mean that a lane must wait.
    """
    if task.done():
        return task
    waiter: asyncio.Future[T] = task.get_loop().create_future()

    def pass_on(_: asyncio.Task[T]) -> None:
        if task.cancelled():
            waiter.cancel()
            return
        error = task.exception()
        if waiter.cancelled():
            return
        if error is not None:
            waiter.set_exception(error)
        else:
            waiter.set_result(task.result())

    task.add_done_callback(pass_on)
    return waiter
