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
from olane.kit import LaneInfo, now_ms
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
        last = await self._last_lane(history)
        if held is None and self._is_due(history, last):
            self._check_rules()
            told = await self._tell_result(last, prompts, needs_last_result) if last else None
            held = await self._create(history, number, told)
        if held:
            return await self._record_and_start(number, held)
        if last and _is_held(last):
            await self._start(last)
        # Until it ends or waits, a power cut can still undo its start.
        return last is None or last.status.ended or last.status is LaneStatus.WAITING

    async def cancel_unstarted(self) -> None:
        history, _, held = await self._next_lane()
        for info in (held, await self._last_lane(history)):
            if info and _is_held(info):
                await self._cancel(info)

    async def _read_history(self) -> History:
        return await _history.read(self._store, self._scope, self._schedule.name)

    async def _next_lane(self) -> tuple[History, int, LaneInfo | None]:
        """The history, the number of the next lane, and that lane if it is stored already."""
        history = await self._read_history()
        number = history.number + 1
        while info := await self._store.info(history.lane_id(number)):
            if await self._is_held_occurrence(info):
                break
            # Another host has just started it, or else something else has taken the id.
            newest = await self._read_history()
            number = number + 1 if newest == history else newest.number + 1
            history = newest
        return history, number, info

    async def _is_held_occurrence(self, info: LaneInfo) -> bool:
        if not (_is_held(info) and info.scope == self._scope):
            return False
        return (await self._host.lanes.load(info.id)).state.start.caller == SCHEDULER

    async def _last_lane(self, history: History) -> LaneInfo | None:
        info = await self._store.info(history.lane_id(history.number)) if history.number else None
        is_ours = info and (info.created, info.scope) == (history.created, self._scope)
        return info if is_ours else None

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

    async def _create(self, history: History, number: int, told: str | None) -> LaneInfo:
        schedule = self._schedule
        options: Any = schedule.options | {"id": history.lane_id(number), "caller": SCHEDULER}
        if told:
            options["context"] = LaneContext(options.get("context", ()))
            options["context"].add(told)
        return (await self._host.lanes.create_lane(schedule.intent, schedule.node, **options)).info

    async def _record_and_start(self, number: int, lane: LaneInfo) -> bool:
        # This host may have been frozen since it last read these two.
        if await _storage.read(self._store, self._place) is None:
            await self._discard(lane)
            return True
        newest = await self._read_history()
        if newest.number < number:
            time = due_time(self._schedule, lane.created)
            if time is None or newest.has_run(time):  # the clock jumped, or the schedule changed
                await self._cancel(lane)
                return False
            newest = newest.with_run(self._schedule, time, number, lane.created)
            await _history.write(self._store, self._place, newest)
        if (newest.number, newest.created) == (number, lane.created):
            await self._start(lane)
        else:
            await self._discard(lane)  # it has the id of one that ran, and was deleted
        return False

    async def _is_still_held(self, info: LaneInfo) -> bool:
        current = await self._store.info(info.id)
        return current is not None and current.created == info.created and _is_held(current)

    async def _start(self, info: LaneInfo) -> None:
        if await self._is_still_held(info):
            with suppress(OwnershipError, TimeoutError):  # another host is starting it
                lane = await self._host.lanes.take_over(info.id)
                async with asyncio.timeout(0):
                    await lane.wait()  # which starts a lane that this host holds

    async def _cancel(self, info: LaneInfo) -> None:
        lane = await self._host.lanes.load(info.id)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                await lane.cancel()

    async def _discard(self, info: LaneInfo) -> None:
        if await self._is_still_held(info):
            await self._cancel(info)
            await self._host.lanes.erase([info.id])


def _is_held(info: LaneInfo) -> bool:
    return info.held and info.status is LaneStatus.PENDING and not info.cycles
