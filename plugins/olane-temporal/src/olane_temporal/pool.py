"""A pool of workers on one store and one Temporal task queue."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Unpack

from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleHandle,
    ScheduleSpec,
    ScheduleState,
    ScheduleUpdate,
)
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from olane import Address, ErrorCode, Host, Lane, Node, OlaneError
from olane.kit import (
    LANE_ID,
    LaneInfo,
    LaneOptions,
    logger,
    no_node,
    now_ms,
    options_as_json,
    redacted_message,
    to_json,
)
from olane.plugins.schedules import SCHEDULER, Scheduler
from olane.plugins.schedules.checks import check_lane
from olane_temporal._activities import Activities
from olane_temporal._blocked import BlockedLanes
from olane_temporal._plans import Plans
from olane_temporal._sweep import Sweep
from olane_temporal._workflow import HEARTBEAT, PREFIX, LaneWorkflow

__all__ = ["Pool"]

_RPC_TIMEOUT = timedelta(seconds=10)
_NAME_LENGTH = 100  # so that with Temporal's timestamp it is still a lane's id
_TIDY_SECONDS = 30
_ERASED = "Olane paused it, since its scope was erased."


class Pool:
    """The host is open, has the lanes' nodes, and was made with `adopt=False`."""

    def __init__(self, host: Host, client: Client, task_queue: str = "olane") -> None:
        self._host, self._client, self._task_queue = host, client, task_queue

    async def submit(self, intent: str, node: Node | str, **options: Unpack[LaneOptions]) -> Lane:
        """Store a lane for a worker to run. Once it is stored, nothing can lose it."""
        options_as_json(options)  # which refuses the objects that no worker would have
        lane = await self._host.lanes.enqueue(intent, node, **options)
        try:
            await self._hand_over(lane.info)
        except RPCError as error:
            logger.warning(
                "Lane %s is stored, and waits for Temporal: %s", lane.id, redacted_message(error)
            )
        return lane

    async def schedule(
        self,
        name: str,
        when: ScheduleSpec,
        intent: str,
        node: Node | str,
        **options: Unpack[LaneOptions],
    ) -> ScheduleHandle:
        """Make or replace a schedule, whose lanes have the ids `NAME-TIME`."""
        _check_name(name)
        await Plans(self._host.store).write(name, self._plan(intent, node, options))
        action = ScheduleActionStartWorkflow(
            LaneWorkflow.run, name, id=PREFIX + name, task_queue=self._task_queue
        )
        try:
            return await self._client.create_schedule(PREFIX + name, Schedule(action, when))
        except ScheduleAlreadyRunningError:
            handle = self._client.get_schedule_handle(PREFIX + name)
            await handle.update(lambda old: _replaced(old.description.schedule, action, when))
            return handle

    def _plan(self, intent: str, node: Node | str, options: LaneOptions) -> str:
        address = str(node.address if isinstance(node, Node) else Address(node))
        if address not in self._host.nodes:
            raise no_node(address, self._host.nodes)
        if "id" in options or not (isinstance(intent, str) and intent.strip()):
            message = "A schedule needs an intent, and gives its lanes their ids itself."
            raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)
        stored = options_as_json(options)
        check_lane(self._host, intent, address, stored)
        return to_json([intent, address, stored])

    async def unschedule(self, name: str) -> None:
        """Remove a schedule, if there is one. The lanes that it has started go on."""
        _check_name(name)
        with _unless_gone():
            await self._client.get_schedule_handle(PREFIX + name).delete()
        await Plans(self._host.store).remove(name)

    async def _tidy_schedules(self) -> None:
        plans = Plans(self._host.store)
        while True:
            try:
                await plans.upgrade()
                async for name in plans.erased():
                    await self._pause_if_erased(name, plans)
                    await plans.forget(name)
            except Exception as error:
                logger.warning("Schedules could not be tidied: %s", redacted_message(error))
            await asyncio.sleep(_TIDY_SECONDS)

    async def _pause_if_erased(self, name: str, plans: Plans) -> None:
        """Not deleted, since that could not be undone if a client is just making it again."""
        if await plans.read(name):
            return
        handle = self._client.get_schedule_handle(PREFIX + name)
        with _unless_gone():
            await handle.pause(note=_ERASED, rpc_timeout=_RPC_TIMEOUT)
            if await plans.read(name):
                await handle.unpause(rpc_timeout=_RPC_TIMEOUT)

    @asynccontextmanager
    async def worker(self) -> AsyncIterator[None]:
        """Run the pool's lanes in this host, `max_lanes` at a time, until the block ends."""
        activities = Activities(self._host)
        worker = Worker(
            self._client,
            task_queue=self._task_queue,
            workflows=[LaneWorkflow],
            activities=[activities.advance, activities.cancel],
            workflow_runner=UnsandboxedWorkflowRunner(),  # it runs none of the application's code
            max_cached_workflows=0,  # histories are short, and no workflow waits for a dead worker
            max_concurrent_workflow_tasks=10,  # any more would time out in a worker that is behind
            max_concurrent_activities=self._host.lanes.max_lanes,
            max_heartbeat_throttle_interval=HEARTBEAT / 5,
        )
        async with worker, self._own_schedules():
            tasks = [
                asyncio.create_task(Sweep(self._host, self._hand_over_if_ours).run()),
                asyncio.create_task(BlockedLanes(self._host, self._is_ours).run()),
                asyncio.create_task(self._tidy_schedules()),
            ]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()

    @asynccontextmanager
    async def _own_schedules(self) -> AsyncIterator[None]:
        """Start Olane's own too, such as a model makes. No host of a pool does so by itself."""
        host = self._host
        has_the_plugin = any(each.name == "schedules" for each in host.plugins)
        if SCHEDULER in host.nodes or not has_the_plugin:
            yield
            return
        scheduler = await host.start(Scheduler(host), public=False)
        try:
            yield
        finally:
            await host.stop(scheduler)

    async def _is_ours(self, info: LaneInfo) -> bool:
        """On the default store, another program may have a node at the same address."""
        lanes = self._host.lanes
        if not lanes.program_of(info.node):
            return info.node in self._host.nodes
        return lanes.is_own(info.node, (await lanes.load(info.id)).state.definition.program)

    async def _hand_over_if_ours(self, info: LaneInfo) -> bool:
        return not await self._is_ours(info) or await self._hand_over(info)

    async def _hand_over(self, lane: LaneInfo) -> bool:
        """See that a lane which can go on has a workflow. False if it had one already."""
        try:
            if lane.can_go_on(now_ms()):
                await self._client.start_workflow(
                    LaneWorkflow.run,
                    None,
                    id=PREFIX + lane.id,
                    task_queue=self._task_queue,
                    start_signal="wake" if lane.signalled else None,
                    rpc_timeout=_RPC_TIMEOUT,
                )
        except WorkflowAlreadyStartedError:
            return False
        return True


def _replaced(
    old: Schedule, action: ScheduleActionStartWorkflow, when: ScheduleSpec
) -> ScheduleUpdate:
    """A pause stays if it is a person's."""
    state = ScheduleState() if old.state.note == _ERASED else old.state
    return ScheduleUpdate(replace(old, action=action, spec=when, state=state))


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise


def _check_name(name: str) -> None:
    if not LANE_ID.fullmatch(name) or len(name) > _NAME_LENGTH:
        raise OlaneError(
            f"{name!r:.80} cannot name a schedule. Use up to {_NAME_LENGTH} of A-Z a-z 0-9 _ . : -",
            ErrorCode.INVALID_PARAMETERS,
        )
