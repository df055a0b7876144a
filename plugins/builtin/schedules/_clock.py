"""Starting the occurrences that are due."""

import asyncio
from datetime import UTC, datetime
from typing import Any

from olane import Host, LaneContext, Node, OlaneError, StoreError
from olane.kit import LaneInfo, from_json, logger, redacted_message, scope_text, to_json
from olane.plugins.prompts import JinjaPromptLoader
from olane.plugins.schedules._storage import LAST_RUNS, SCHEDULER, SCHEDULES, Schedule, read

_TICK_SECONDS = 0.25
_REREAD_TICKS = 40


class Scheduler(Node):
    """Starts the scheduled lanes of this host's nodes."""

    system_node = True

    def __init__(self, host: Host) -> None:
        super().__init__(SCHEDULER)
        self._host = host
        self._schedules: dict[str, Schedule] = {}
        self._handled: dict[str, datetime] = {}
        self._prompts = JinjaPromptLoader()

    async def on_start(self) -> None:
        self._task = asyncio.create_task(self._keep_time())

    async def on_stop(self) -> None:
        self._task.cancel()

    async def _keep_time(self) -> None:
        ticks = 0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                if not ticks % 4:
                    await self._read_schedules(again=not ticks % _REREAD_TICKS)
                for known in self._schedules.values() if self._host.settled else ():
                    await self._start_if_due(known)
            except Exception as error:
                logger.warning("A scheduled lane was not started: %s", redacted_message(error))
            ticks += 1

    async def _read_schedules(self, *, again: bool) -> None:
        old, names = {} if again else self._schedules, await self._host.store.keys(SCHEDULES, "")
        found = [old.get(name) or await read(self._host, name) for name in names]
        self._schedules = {each.name: each for each in found if each}
        self._handled = {
            name: time for name, time in self._handled.items() if name in self._schedules
        }

    async def _start_if_due(self, known: Schedule) -> None:
        now = datetime.now(UTC)
        host = self._host
        is_due = known.latest(now) not in (None, self._handled.get(known.name))
        if not (is_due and host.lanes.is_own(known.node, known.program)):
            return
        self._handled[known.name] = known.latest(now) or now
        try:
            await self._start(known, now)
        except StoreError:
            del self._handled[known.name]  # it is still due when the store is back
            raise

    async def _start(self, known: Schedule, now: datetime) -> None:
        host = self._host
        # Read again, since it may have been changed or removed a moment ago.
        if not (due := await read(host, known.name)) or not (time := due.latest(now)):
            return
        if missing := due.what_is_missing(host):
            raise OlaneError(f"This host lacks {missing} that {due.name!r} was scheduled under.")
        number, started, last = await self._last_occurrence(due)
        if started >= time.timestamp() * 1000 or (last and not last.status.ended):
            return
        # Hosts that race agree on this id, whatever their clocks say, and so start one lane.
        options: Any = due.options | {"id": f"{due.name}:{number + 1}", "caller": SCHEDULER}
        if last:
            before = await host.lanes.load(last.id)
            # As data, since its validators may no longer accept it.
            outcome = str(before.as_json()["result"] or before.error)
            told = await self._prompts.load_message("last_occurrence", {"result": outcome[:4000]})
            context = LaneContext(options.get("context", ()))
            context.add(told or "")
            options["context"] = context
        lane = await host.lanes.submit(due.intent, due.node, **options)
        await host.store.put(LAST_RUNS, due.name, to_json([number + 1, lane.state.created]))

    async def _last_occurrence(self, due: Schedule) -> tuple[int, int, LaneInfo | None]:
        """Its number, its start and its lane, unless that is deleted or another's."""
        store = self._host.store
        number, started = from_json(await store.get(LAST_RUNS, due.name) or "[0, 0]")
        last = await store.info(f"{due.name}:{number}")
        # The note is written after the lane, so it can lag.
        while later := await store.info(f"{due.name}:{number + 1}"):
            number, last = number + 1, later
        if last and last.scope == scope_text(due.options.get("scope")):
            return number, max(started, last.created), last
        return number, started, None
