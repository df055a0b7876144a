"""The one workflow. It holds nothing of a lane but its id, which is in the workflow's own."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import is_cancelled_exception

PREFIX = "olane:"
ADVANCE, CANCEL = "olane.advance", "olane.cancel"
HEARTBEAT = timedelta(seconds=15)
_RETRY = RetryPolicy(maximum_interval=timedelta(seconds=30))


@dataclass(frozen=True)
class Progress:
    """Where a lane stopped. `due` is in ms, and is set if it waits for a time."""

    status: str
    cid: str
    due: int | None = None


@workflow.defn(name="olane.lane")
class LaneWorkflow:
    """It ends when its lane ends or needs an answer. The answer starts it again."""

    def __init__(self) -> None:
        self._woken = False

    @workflow.signal
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, schedule: str | None) -> Progress:
        try:
            return await self._drive(schedule)
        except BaseException as error:
            if is_cancelled_exception(error):
                await self._do(CANCEL)
            raise

    async def _drive(self, schedule: str | None) -> Progress:
        while True:
            self._woken = False
            progress = await self._do(ADVANCE, schedule)
            is_only_stored = schedule and progress.status in ("pending", "running")
            schedule = None
            if is_only_stored:
                continue
            if progress.status != "waiting" or not (progress.due or self._woken):
                return progress
            if progress.due:
                # A worker's clock may be behind Temporal's, and must not be asked without pause.
                seconds = max(progress.due / 1000 - workflow.time(), 0.5)
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=seconds)
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(args=[None])

    async def _do(self, activity: str, *arguments: str | None) -> Progress:
        progress: Progress = await workflow.execute_activity(
            activity,
            args=[workflow.info().workflow_id.removeprefix(PREFIX), *arguments],
            result_type=Progress,
            start_to_close_timeout=timedelta(days=365),  # a lane has budgets of its own
            heartbeat_timeout=HEARTBEAT,
            retry_policy=_RETRY,
        )
        return progress
