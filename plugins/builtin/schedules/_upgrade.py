"""Moving the schedules that Olane 0.1.0 stored outside any scope into their scopes."""

from olane.kit import Store, from_json, now_ms
from olane.plugins.schedules import _history, _storage
from olane.plugins.schedules._history import History
from olane.plugins.schedules._schedule import Schedule, latest_in_pattern, scope_of
from olane.plugins.schedules._storage import Place

_SCHEDULES = "olane.schedules"
_LAST_RUNS = "olane.schedules.last"


async def upgrade(store: Store) -> None:
    """It can be cut off anywhere, and run again."""
    for name in await store.keys(_SCHEDULES, ""):
        if text := await store.get(_SCHEDULES, name):
            schedule = _storage.parse(text)
            await _move_last_run(store, name, schedule)
            place = _storage.place_of(schedule)
            # Another host may have moved it, and then replaced or removed it.
            moved = await _storage.read(store, place)
            if await store.get(_SCHEDULES, name):
                await _storage.write(store, moved or schedule)
                await store.put(_SCHEDULES, name, None)
    for name in await store.keys(_LAST_RUNS, ""):
        await _move_last_run(store, name, None)  # its schedule was removed


async def _move_last_run(store: Store, name: str, schedule: Schedule | None) -> None:
    number, created = from_json(await store.get(_LAST_RUNS, name) or "[0, 0]")
    last = await store.info(f"{name}:{number}")
    scope = scope_of(schedule) if schedule else last.scope if last else "null"
    if (await _history.read(store, scope, name)).spans == ():
        # That release noted a run after it had started the lane, so its note can lag.
        while later := await store.info(f"{name}:{number + 1}"):
            number += 1
            if later.scope == scope:
                created = later.created
        latest = schedule and latest_in_pattern(schedule, created)
        spans = ((0, min(created, now_ms())), (latest or created, created))
        history = History(name, number, created, spans=spans)
        await _history.write(store, Place.of(scope, name), history)
    await store.put(_LAST_RUNS, name, None)
