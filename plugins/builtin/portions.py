"""Doing the same work for many things, a portion at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


async def for_each(
    things: Sequence[T], work: Callable[[T], Awaitable[None]], *, at_once: int
) -> None:
    """Each portion runs side by side. Its first error is raised once all of it has ended."""
    for first in range(0, len(things), at_once):
        portion = things[first : first + at_once]
        for outcome in await asyncio.gather(*map(work, portion), return_exceptions=True):
            if outcome is not None:
                raise outcome
