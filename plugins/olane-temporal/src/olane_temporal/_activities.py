"""What a worker does for Temporal. Each activity is safe to repeat, and to run twice at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from olane import ErrorCode, Host, OlaneError, OwnershipError
from olane.kit import LaneInfo, from_json, logger, now_ms, redacted_message, scope_text
from olane_temporal._workflow import ADVANCE, CANCEL, HEARTBEAT, Progress

SCHEDULES = scope_text({"olane-temporal": "schedules"})


class Activities:
    def __init__(self, host: Host) -> None:
        self._host = host

    @activity.defn(name=ADVANCE)
    async def advance(self, lane_id: str, schedule: str | None) -> Progress:
        """Run the lane until it ends or waits. If another host has it, wait for that one."""
        async with _reporting(lane_id):
            if schedule and not await self._host.store.info(lane_id):
                await self._enqueue(lane_id, schedule)
            while (info := await self._info(lane_id)).can_go_on(now_ms()):
                lane = await self._host.lanes.load(lane_id)
                try:
                    await self._host.lanes.take_over(lane_id)
                    await lane.wait()
                except OwnershipError:
                    await self._host.store.changed()
            return _progress(info)

    @activity.defn(name=CANCEL)
    async def cancel(self, lane_id: str) -> Progress:
        async with _reporting(lane_id):
            await self._info(lane_id)
            await (await self._host.lanes.load(lane_id)).cancel()
            return _progress(await self._info(lane_id))

    async def _info(self, lane_id: str) -> LaneInfo:
        if info := await self._host.store.info(lane_id):
            return info
        raise _NotStored(f"Lane {lane_id} is not in this worker's store.")

    async def _enqueue(self, lane_id: str, schedule: str) -> None:
        if not (plan := await self._host.store.get(SCHEDULES, schedule)):
            raise _NotStored(f"The schedule {schedule} is not in this worker's store.")
        intent, node, options = from_json(plan)
        await self._host.lanes.enqueue(intent, node, **options, id=lane_id)


class _NotStored(OlaneError):
    code = ErrorCode.NOT_FOUND


def _progress(info: LaneInfo) -> Progress:
    return Progress(info.status.value, info.cid, None if info.held else info.due)


@asynccontextmanager
async def _reporting(lane_id: str) -> AsyncIterator[None]:
    """Tell Temporal that this worker lives, and of an error only its kind."""
    beating = asyncio.create_task(_beat())
    try:
        yield
    except Exception as error:
        logger.warning("Lane %s did not advance: %s", lane_id, redacted_message(error))
        raise ApplicationError(
            "The lane did not advance. The worker's log says why.",
            type=error.code.name if isinstance(error, OlaneError) else type(error).__name__,
            non_retryable=isinstance(error, _NotStored),
            category=ApplicationErrorCategory.BENIGN,  # or the SDK would log it again
        ) from None
    finally:
        beating.cancel()


async def _beat() -> None:
    while True:
        await asyncio.sleep(HEARTBEAT.total_seconds() / 5)
        activity.heartbeat()
