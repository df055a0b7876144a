"""Becoming the owner of a stored lane, if this host can go on with it."""

from typing import TYPE_CHECKING, Any

from olane._engine import resuming
from olane._engine.equipment import Equipment, MissingError, is_its_model
from olane._journal.holds import why_held
from olane._journal.signals import CANCEL, wake_signal
from olane._journal.store import LaneQuery
from olane._lanes.model_change import change_the_model_below, model_of
from olane._lanes.tracked import TrackedLane
from olane._values import world
from olane._values.model import Model
from olane.records import LaneStatus, Status

if TYPE_CHECKING:
    from olane._lanes.supervisor import Supervisor

_CRASH_LOOP = 2
_STORE_TROUBLE_SECONDS = 600


async def claim(supervisor: "Supervisor", lane: TrackedLane, **how: Any) -> bool:
    """Start a stored lane here. False if another host has it, or it is quarantined.

    Raises `MissingError`, and leaves the journal as it is, if this host lacks what the lane needs.
    `how` is as for `Claim`.
    """
    return await supervisor.to_the_end(Claim(supervisor, lane, **how).make())


def is_quarantined(supervisor: "Supervisor", lane: TrackedLane) -> bool:
    """Crash-looping lanes run one at a time, or one that kills its host would fail the others."""
    owned = supervisor.owned
    return (
        lane.state.crashes >= _CRASH_LOOP
        and lane.state.start.parent not in owned
        and any(each.state.crashes > _CRASH_LOOP for each in owned.values())
    )


class Claim:
    def __init__(
        self,
        supervisor: "Supervisor",
        lane: TrackedLane,
        *,
        to_cancel: bool = False,
        any_program: bool = False,
        objects: dict[str, Any] | None = None,
        model: Model | None = None,
    ) -> None:
        """`objects` are kept for the lane if it resumes. Another `model` is a recorded change."""
        self._supervisor = supervisor
        self._store = supervisor.store
        self._lane = lane
        self._to_cancel = to_cancel
        self._any_program = any_program
        self._objects = objects or {}
        self._model = model

    async def make(self) -> bool:
        lane = self._lane
        supervisor = self._supervisor
        async with supervisor.cache.lock(lane.id):
            await lane.until_its_stop_is_stored()
            if lane.run or lane.state.status.ended:
                return True
            if lane.id in supervisor.owned:
                # This copy was read while the lane's start was being stored, and another runs.
                # The store would grant the claim, since both are this host's.
                return False
            await supervisor.save_unsaved(lane.id)
            may_own_it = True  # even if the claim raises, since only its answer may be lost
            try:
                may_own_it = not self._must_wait() and await self._store.claim(lane.id)
                return may_own_it and await self._start()
            finally:
                if may_own_it and not lane.run:
                    await lane.journal.until_no_write_is_under_way()  # if this was cancelled
                    lane.journal.rewind()
                    await supervisor.disown(lane.id)

    async def _start(self) -> bool:
        lane = self._lane
        await lane.journal.refresh()
        if lane.state.status.ended or self._must_wait():
            return lane.state.status.ended
        equipment = None if self._to_cancel else await self._equip()
        await self._wake_its_ancestors()
        crash_was_in_child = await self._crash_was_in_child()
        if equipment and self._must_wait():  # another may have started meanwhile
            return False
        self._record_why_it_had_no_owner(crash_was_in_child)
        self._supervisor.register(lane, equipment, resumed=True)
        self._supervisor.start(lane)
        return True

    def _must_wait(self) -> bool:
        return not self._to_cancel and is_quarantined(self._supervisor, self._lane)

    async def _equip(self) -> Equipment | None:
        """None for a lane that cannot run here, but has been cancelled."""
        lane = self._lane
        services = self._supervisor.services
        objects = lane.objects | self._objects
        last_time = lane.journal.times[-1]  # so that the time without a host is not running time
        old_model = model_of(lane.state)
        if self._model and not is_its_model(lane.state, self._model):
            lane.journal.append(resuming.change_of_model(lane.state, self._model), last_time)
        # A sub-lane goes with its parent, whoever resumed that.
        is_with_its_parent = lane.state.start.parent in self._supervisor.owned
        any_program = self._any_program or lane.was_taken_over or is_with_its_parent
        hold = why_held(await self._store.signals(lane.id))
        try:
            if hold:
                raise MissingError(hold)
            equipment = await resuming.check_resumable(
                lane.state, objects, services, any_program=any_program
            )
        except MissingError as error:
            lane.journal.rewind()
            if CANCEL in await self._store.signals(lane.id):
                return None
            await self._note_what_is_missing(error)
            if hold:
                await self._wake_if_released()
            error.message = f"Lane {lane.id} cannot resume here, and is unchanged. {error}"
            error.args = (error.message,)
            raise
        if self._model and model_of(lane.state) != old_model:
            await change_the_model_below(self._supervisor, lane, old_model, self._model)
        lane.objects.update(objects)
        lane.was_taken_over |= self._any_program
        if change := resuming.upgrade(lane.state, equipment, services):
            lane.journal.append(change, last_time)
        return equipment

    async def _note_what_is_missing(self, error: MissingError) -> None:
        """In the index, where `olane lanes` shows it, and where it keeps the lane out of polls."""
        journal = self._lane.journal
        info = await self._store.info(journal.id)
        if info and not info.held and (info.blocked or info.can_go_on(world.now_ms())):
            journal.held = False  # as it may have been when this host first read it
            journal.blocked = error.message
            journal.reindex()
            await journal.commit(release=True)

    async def _wake_if_released(self) -> None:
        """A release that came just before the note did not clear it, and no host would look."""
        if not why_held(await self._store.signals(self._lane.id)):
            await self._store.signal(self._lane.id, wake_signal())

    async def _wake_its_ancestors(self) -> None:
        """A parent looks again when its sub-lane is answered or due. Here neither may be so.

        One that is running needs it too, since that branch of it may have stopped looking.
        """
        lane = self._lane
        if lane.state.start.parent:
            info = await self._store.info(lane.id)
            if info and (info.blocked or not (info.held or info.can_go_on(world.now_ms()))):
                await self._store.signal(lane.id, wake_signal())

    async def _crash_was_in_child(self) -> bool:
        """Then the crash is the sub-lane's to count, and that one's progress clears it."""
        state = self._lane.state
        if state.status is not LaneStatus.RUNNING:
            return False
        query = LaneQuery(parent=state.start.id, scope=state.start.scope)
        return any(child.updated >= state.status_since for child in await self._store.lanes(query))

    def _record_why_it_had_no_owner(self, crash_was_in_child: bool) -> None:
        journal = self._lane.journal
        status = journal.state.status
        failed_at = self._supervisor.store_failed_at
        # A host whose store is failing cannot tell a crash from an owner that could not write.
        store_is_failing = (
            failed_at is not None
            and self._supervisor.loop.time() - failed_at < _STORE_TROUBLE_SECONDS
        )
        if status is LaneStatus.WAITING:
            journal.append(Status(LaneStatus.PENDING, "woken"))
        elif status is LaneStatus.PENDING:
            journal.blocked = None
            journal.reindex()
        elif store_is_failing or crash_was_in_child:
            reason = "store" if store_is_failing else "orphaned"
            # Dated from its last record, so that the time without a host is not running time.
            journal.append(Status(LaneStatus.PENDING, reason), journal.times[-1])
        else:
            journal.append(Status(LaneStatus.PENDING, "crash"))
