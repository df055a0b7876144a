"""Starting each occurrence once, whichever hosts try, and wherever they die.

1. Its lane is stored, and held. Hosts that race agree on the id, so they store one lane.
2. The history records it.
3. The lane is started.

So no lane runs, or can be pruned, before the history has it. Any host can take steps 2 and 3.
"""

import asyncio
from contextlib import suppress
from typing import Any

from olane import Host, LaneContext, LaneStatus, OlaneError, OwnershipError, StoreError
from olane.kit import LaneInfo, LaneState, now_ms
from olane.plugins.prompts import JinjaPromptLoader
from olane.plugins.schedules import _history, _storage
from olane.plugins.schedules._history import History
from olane.plugins.schedules._schedule import (
    SCHEDULER,
    Schedule,
    due_time,
    scope_of,
    what_is_missing,
)

_CANCEL_SECONDS = 1  # the lane's owner may be frozen
_LONGEST_RESULT = 4000


class Occurrences:
    """Those of one schedule."""

    def __init__(self, host: Host, schedule: Schedule) -> None:
        self._host = host
        self._store = host.store
        self._schedule = schedule
        self._scope = scope_of(schedule)
        self._place = _storage.place_of(schedule)

    async def start_if_due(self, prompts: JinjaPromptLoader, *, needs_last_result: bool) -> bool:
        """False if a lane is on its way, so that this must be called again soon."""
        history, number, held = await self._next_lane()
        if held:
            await self._record_and_start(number, held)
            return False
        last = await self._store.info(history.lane_id(history.number)) if history.number else None
        if last and (held := await self._held_occurrence(last)):
            await self._record_and_start(history.number, held)
            return False
        if last and (last.created, last.scope) != (history.created, self._scope):
            last = None
        if self._is_due(history, last):
            self._check_rules()
            told = None
            if last and not self._schedule.options.get("workflow"):  # which has no model to tell
                told = await self._tell_result(last, prompts, needs_last_result)
            await self._record_and_start(number, await self._create(history, number, told))
            return False
        # Until it ends or waits, a power cut can still undo its start.
        return last is None or last.status.ended or last.status is LaneStatus.WAITING

    async def cancel_unstarted(self) -> None:
        history, number, _ = await self._next_lane()
        for each in (history.number, number):
            info = await self._store.info(history.lane_id(each))
            if info and await self._held_occurrence(info):
                await self._cancel(info.id)

    async def _read_history(self) -> History:
        return await _history.read(self._store, self._scope, self._schedule.name)

    async def _next_lane(self) -> tuple[History, int, LaneState | None]:
        """The history, the number of the next lane, and that lane if it is stored already."""
        history = await self._read_history()
        number = history.number + 1
        while info := await self._store.info(history.lane_id(number)):
            if held := await self._held_occurrence(info):
                return history, number, held
            # Another host has just started it, or else something else has taken the id.
            newest = await self._read_history()
            number = number + 1 if newest == history else newest.number + 1
            history = newest
        return history, number, None

    async def _held_occurrence(self, info: LaneInfo) -> LaneState | None:
        """The lane as it is stored, if it is an occurrence that has not been started."""
        is_held = info.held and info.status is LaneStatus.PENDING and not info.cycles
        if not (is_held and info.scope == self._scope):
            return None
        state = (await self._host.lanes.replay(info.id)).state
        return state if state.start.caller == SCHEDULER else None

    def _is_due(self, history: History, last: LaneInfo | None) -> bool:
        now = now_ms()
        time = due_time(self._schedule, now)
        if time is None or history.has_run(time):
            return False
        if last is None:
            return True
        was_running_then = last.created < time < last.updated <= now
        return last.status.ended and not was_running_then

    def _check_rules(self) -> None:
        if missing := what_is_missing(self._schedule, self._host):
            name = self._schedule.name
            raise OlaneError(f"This host lacks {missing} that {name!r} was scheduled under.")

    async def _tell_result(
        self, last: LaneInfo, prompts: JinjaPromptLoader, is_needed: bool
    ) -> str | None:
        try:
            lane = await self._host.lanes.load(last.id)
        except StoreError:
            if is_needed:
                raise
            return None
        # As data, since its validators may no longer accept it.
        result = lane.as_json()["result"]
        outcome = str(lane.error if result is None else result)[:_LONGEST_RESULT]
        return await prompts.load_message("last_occurrence", {"result": outcome})

    async def _create(self, history: History, number: int, told: str | None) -> LaneState:
        schedule = self._schedule
        options: Any = schedule.options | {"id": history.lane_id(number), "caller": SCHEDULER}
        if told:
            options["context"] = LaneContext(options.get("context", ()))
            options["context"].add(told)
        lane = await self._host.lanes.create_lane(schedule.intent, schedule.node, **options)
        return lane.state

    async def _record_and_start(self, number: int, lane: LaneState) -> None:
        # This host may have been frozen since it last read the schedule and its history.
        if await _storage.read(self._store, self._place) is None:
            await self._discard(lane)
            return
        history = await self._read_history()
        if history.number < number:
            time = due_time(self._schedule, lane.created)
            if time is None or history.has_run(time):  # the clock jumped, or the schedule changed
                await self._cancel(lane.start.id)
                return
            history = history.with_run(self._schedule, time, number, lane.created)
            history = history._replace(nonce=lane.start.nonce)
            await _history.write(self._store, self._place, history)
        if history.nonce == lane.start.nonce:
            await self._start(lane)
        else:
            await self._discard(lane)  # it has the id of one that ran, and was deleted

    async def _is_still_held(self, lane: LaneState) -> bool:
        info = await self._store.info(lane.start.id)
        held = await self._held_occurrence(info) if info else None
        return held is not None and held.start.nonce == lane.start.nonce

    async def _start(self, lane: LaneState) -> None:
        if await self._is_still_held(lane):
            with suppress(OwnershipError, TimeoutError):  # another host is starting it
                taken = await self._host.lanes.take_over(lane.start.id)
                async with asyncio.timeout(0):
                    await taken.wait()  # which starts a lane that this host holds

    async def _cancel(self, lane_id: str) -> None:
        lane = await self._host.lanes.load(lane_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                await lane.cancel()

    async def _discard(self, lane: LaneState) -> None:
        if await self._is_still_held(lane):
            await self._cancel(lane.start.id)
            await self._host.lanes.erase([lane.start.id])
