"""After a restore: an occurrence that is due may have run since the backup."""

from collections.abc import Sequence
from datetime import datetime

from olane import Host
from olane.kit import now_ms
from olane.plugins.schedules import _history, _storage
from olane.plugins.schedules._api import schedules
from olane.plugins.schedules._schedule import Schedule, as_datetime, due_time, scope_of

__all__ = ["skip_due_occurrences"]


async def skip_due_occurrences(host: Host) -> Sequence[tuple[Schedule, datetime]]:
    """Count as run each occurrence that a host would start now. Returns them, with their times."""
    skipped = []
    now = now_ms()
    for schedule in await schedules(host):
        history = await _history.read(host.store, scope_of(schedule), schedule.name)
        time = due_time(schedule, now)
        if time is not None and not history.has_run(time):
            spans = history.with_run(schedule, time, history.number, now).spans
            place = _storage.place_of(schedule)
            await _history.write(host.store, place, history._replace(spans=spans))
            skipped.append((schedule, as_datetime(time)))
    return skipped
