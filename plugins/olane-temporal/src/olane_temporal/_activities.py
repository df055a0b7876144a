"""What a worker does for Temporal. Each activity is safe to repeat, and to run twice at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from olane import ErrorCode, Host, LaneStatus, OlaneError, OwnershipError
from olane.kit import LaneInfo, from_json, logger, now_ms, redacted_message
from olane_temporal._plans import Plans
from olane_temporal._workflow import ADVANCE, CANCEL, HEARTBEAT, Progress

_FOLLOW_SECONDS = 5


class Activities:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._plans = Plans(host.store)

    @activity.defn(name=ADVANCE)
    async def advance(self, lane_id: str, schedule: str | None) -> Progress:
        """Run the lane until it ends or waits. If another host has it, wait for that one.

        Given a schedule, only store the lane. So Temporal knows that it was stored before it does
        anything, and no retry makes it anew after a delete or a restore.
        """
        async with _reporting(lane_id):
            if schedule:
                await self._enqueue(lane_id, schedule)
                return _progress(await self._info(lane_id))
            while (info := await self._info(lane_id)).can_go_on(now_ms()):
                try:
                    await self._run_or_follow(lane_id)
                except OwnershipError:  # this host has lost it
                    await self._host.store.changed()
            return _progress(info)

    async def _run_or_follow(self, lane_id: str) -> None:
        lane = await self._host.lanes.load(lane_id)
        try:
            await self._host.lanes.take_over(lane_id)
        except OwnershipError:
            # This shares the host's one poll, and resumes the lane if its owner goes. It is cut
            # short since it leaves some lanes to others, such as one that this host enqueued.
            with suppress(TimeoutError):
                async with asyncio.timeout(_FOLLOW_SECONDS):
                    await lane.wait()
        else:
            await lane.wait()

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
        if not await self._host.store.info(lane_id) and (plan := await self._plans.read(schedule)):
            intent, node, options = from_json(plan)
            await self._host.lanes.enqueue(intent, node, **options, id=lane_id)
        # Again, since an erase of its scope may have ended before the lane was stored.
        if await self._plans.read(schedule):
            return
        info = await self._host.store.info(lane_id)
        if info and info.status is not LaneStatus.PENDING:
            return  # an earlier try has started it
        if info:
            await self._host.lanes.erase({info.id: info.cid})
        raise _NotStored(f"The schedule {schedule} is not in this worker's store.")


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
