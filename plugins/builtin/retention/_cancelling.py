"""Stopping lanes that are to be erased, wherever they run."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from olane import ErrorCode, Host, OlaneError, StoreError
from olane.kit import CANCEL, LaneInfo
from olane.plugins.portions import for_each
from olane.plugins.retention._groups import AT_ONCE, refusal

_CANCEL_SECONDS = 60


async def cancel_unfinished(host: Host, lanes: Sequence[LaneInfo]) -> None:
    unfinished = {info.id: info for info in lanes if not info.status.ended}
    # A parent takes its sub-lanes with it. Cancelled first, they would wake it.
    parents = [info.id for info in unfinished.values() if info.parent not in unfinished]
    await for_each(parents, partial(_cancel, host), at_once=AT_ONCE)


async def _cancel(host: Host, lane_id: str) -> None:
    with unless_gone():
        await host.store.signal(lane_id, CANCEL)
        try:
            lane = await host.lanes.load(lane_id)
        except StoreError:
            return  # it is damaged, so it can only be deleted
        try:
            async with asyncio.timeout(_CANCEL_SECONDS):
                await lane.cancel()
        except TimeoutError:
            raise refusal(
                f"The host that runs lane {lane_id} has not stopped it in {_CANCEL_SECONDS} s. "
                "End that host's process, and try again."
            ) from None


@contextmanager
def unless_gone() -> Iterator[None]:
    """Someone else may be erasing it too."""
    try:
        yield
    except OlaneError as error:
        if error.code is not ErrorCode.NOT_FOUND:
            raise
