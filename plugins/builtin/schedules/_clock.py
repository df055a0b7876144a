"""Watching the time, and the store, for schedules that need attention."""

import asyncio
import math
from collections import deque
from collections.abc import Sequence

from attrs import define

from olane import Host, Node
from olane.kit import logger, now_ms, one_line, redacted_message
from olane.plugins.prompts import JinjaPromptLoader
from olane.plugins.schedules import _storage
from olane.plugins.schedules._occurrences import Occurrences
from olane.plugins.schedules._schedule import SCHEDULER, Schedule, next_time, scope_of
from olane.plugins.schedules._upgrade import upgrade

_TICK_SECONDS = 0.25
_POLL_SECONDS = 1
# A writer can die before it announces its change, and a scope is erased with no announcement.
_LIST_SECONDS = 60
_SPOT_CHECK_SECONDS = 5
_FOLLOW_UP_MS = 2000
_TRIES_WITH_LAST_RESULT = 3  # a damaged journal must not stop its schedule
_AT_ONCE = 32


@define
class _Watched:
    """A schedule needs no attention while the clock is within `[since, until)`."""

    pointer: str
    since: float = 0
    until: float = 0
    failures: int = 0
    lacks_node: bool = False


class Scheduler(Node):
    """Starts the scheduled lanes of this host's nodes."""

    system_node = True

    def __init__(self, host: Host) -> None:
        super().__init__(SCHEDULER)
        self._host = host
        self._prompts = JinjaPromptLoader()
        self._watched: dict[str, _Watched] = {}
        self._all = _Watched("")  # so that an idle tick costs the same for any number of them
        self._to_spot_check: deque[_Watched] = deque()
        self._nodes: dict[str, Node] = {}
        self._last_change: str | None = None
        # These three are by the event loop's clock.
        self._poll_at = 0.0
        self._list_at = 0.0
        self._spot_check_at = 0.0

    async def on_start(self) -> None:
        self._task = asyncio.create_task(self._keep_time())

    async def on_stop(self) -> None:
        self._task.cancel()

    async def _keep_time(self) -> None:
        is_failing = False
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                await self._tick()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    logger.warning("The schedules could not be read: %s", redacted_message(error))
                is_failing = True

    async def _tick(self) -> None:
        if not self._host.settled:
            return
        loop_time = asyncio.get_running_loop().time()
        if loop_time >= self._poll_at:
            await self._poll(loop_time)
            self._poll_at = loop_time + _POLL_SECONDS
        if loop_time >= self._spot_check_at:
            self._spot_check()
            self._spot_check_at = loop_time + _SPOT_CHECK_SECONDS
        if self._nodes != self._host.nodes:
            self._nodes = dict(self._host.nodes)
            self._wake([each for each in self._watched.values() if each.lacks_node])
        if not self._all.since <= now_ms() < self._all.until:
            await self._attend_to_all()

    async def _poll(self, loop_time: float) -> None:
        store = self._host.store
        must_list = loop_time >= self._list_at
        if must_list:
            await upgrade(store)
        last_change = await _storage.last_change(store)
        if must_list or last_change != self._last_change:
            known = self._watched
            pointers = await _storage.pointers(store)
            self._watched = {each: known.get(each) or _Watched(each) for each in pointers}
            self._all.until = 0
            self._last_change = last_change
            self._list_at = loop_time + _LIST_SECONDS

    def _spot_check(self) -> None:
        """Each schedule in turn, which finds those that were erased with their scope."""
        if not self._to_spot_check:
            self._to_spot_check.extend(self._watched.values())
        if self._to_spot_check:
            self._wake([self._to_spot_check.popleft()])

    def _wake(self, schedules: Sequence[_Watched]) -> None:
        for each in schedules:
            each.until = 0
            self._all.until = 0

    async def _attend_to_all(self) -> None:
        now = now_ms()
        woken = deque(each for each in self._watched.values() if not each.since <= now < each.until)

        async def work() -> None:
            while woken:
                await self._attend_to(woken.popleft())

        await asyncio.gather(*(work() for _ in range(min(len(woken), _AT_ONCE))))
        self._all.since = max((each.since for each in self._watched.values()), default=0)
        self._all.until = min((each.until for each in self._watched.values()), default=math.inf)

    async def _attend_to(self, watched: _Watched) -> None:
        watched.since = now = now_ms()
        schedule = None
        try:
            schedule = await _storage.follow(self._host.store, watched.pointer)
            watched.until = await self._start_if_due(watched, schedule, now)
            watched.failures = 0
        except Exception as error:
            if not watched.failures:
                logger.warning("%s: %s", _what_failed(schedule), redacted_message(error))
            watched.until = now + min(250 * watched.failures, _FOLLOW_UP_MS)
            watched.failures += 1
        if now_ms() < now:  # the clock went back meanwhile, so an occurrence may have been unseen
            watched.until = 0

    async def _start_if_due(self, watched: _Watched, schedule: Schedule | None, now: int) -> float:
        """Returns when to look again."""
        host = self._host
        if schedule is None:
            self._watched.pop(watched.pointer, None)
            return math.inf
        watched.lacks_node = not host.lanes.is_own(schedule.node, schedule.program)
        if watched.lacks_node:
            return math.inf
        is_settled = await Occurrences(host, schedule).start_if_due(
            self._prompts, needs_last_result=watched.failures < _TRIES_WITH_LAST_RESULT
        )
        coming = next_time(schedule, now) or math.inf
        return coming if is_settled else min(coming, now + _FOLLOW_UP_MS)


def _what_failed(schedule: Schedule | None) -> str:
    if schedule is None:
        return "A schedule could not be read"
    scope = "" if schedule.scope is None else f" of the scope {one_line(scope_of(schedule), 100)}"
    return f"The schedule {schedule.name!r}{scope} did not start its lane"
