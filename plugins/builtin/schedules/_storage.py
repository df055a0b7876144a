"""Schedules, as named values in the store.

A schedule is stored under its scope, so it is erased with that scope. A store cannot list its
scopes, so hosts find schedules through pointers. A pointer holds the scope and a few hashes.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from olane.kit import Schema, Store, from_json, now_ms, to_json
from olane.plugins.schedules._schedule import Schedule, scope_of

# These are not JSON, so they are no lane's scope, and `o://lane` cannot reach them.
_POINTERS = "olane.schedules.pointers"
_CHANGES = "olane.schedules.changes"


class Place(NamedTuple):
    """Where one schedule is stored."""

    scope: str
    name_hash: str

    @classmethod
    def of(cls, scope: str, name: str) -> "Place":
        return cls(scope, short_hash(name))

    @property
    def key(self) -> str:
        # `o://lane` takes only printable keys, so no lane can read or write this one.
        return f"\tschedule {self.name_hash}"

    @property
    def pointer_prefix(self) -> str:
        return f"{short_hash(self.scope)} {self.name_hash} "


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]


def place_of(schedule: Schedule) -> Place:
    return Place.of(scope_of(schedule), schedule.name)


def parse(text: str) -> Schedule:
    schedule: Schedule = Schema.of(Schedule).convert(from_json(text))
    return schedule


async def read(store: Store, place: Place) -> Schedule | None:
    text = await store.get(place.scope, place.key)
    return None if text is None else parse(text)


async def write(store: Store, schedule: Schedule) -> None:
    place = place_of(schedule)
    text = to_json(schedule)
    # Each version has a pointer of its own, so that dropping an old one never hides a new one.
    version = f"{place.pointer_prefix}{short_hash(text)} "
    older = await store.keys(_POINTERS, place.pointer_prefix)
    is_unchanged = await store.get(place.scope, place.key) == text
    if not (is_unchanged and any(each.startswith(version) for each in older)):
        pointer = f"{version}{now_ms()}"
        await store.put(place.scope, place.key, text)
        await store.put(_POINTERS, pointer, place.scope)
        for each in older:
            if each != pointer:
                await store.put(_POINTERS, each, None)
    await store.put(_CHANGES, "last", to_json(short_hash(f"{version}{now_ms()}")))


async def remove(store: Store, place: Place) -> None:
    await store.put(place.scope, place.key, None)
    for pointer in await store.keys(_POINTERS, place.pointer_prefix):
        await drop_pointer(store, pointer, place)


async def last_change(store: Store) -> str | None:
    """It differs after a schedule is made or replaced, so an idle host reads only this."""
    return await store.get(_CHANGES, "last")


async def pointers(store: Store, scope: str | None = None) -> Sequence[str]:
    return await store.keys(_POINTERS, "" if scope is None else short_hash(scope))


async def follow(store: Store, pointer: str) -> Schedule | None:
    """The schedule that it points to. If that is gone, the pointer is dropped."""
    scope = await store.get(_POINTERS, pointer)
    if scope is None:
        return None
    place = Place(scope, pointer.split()[1])
    return await read(store, place) or await drop_pointer(store, pointer, place)


async def drop_pointer(store: Store, pointer: str, place: Place) -> Schedule | None:
    """Returns the schedule, if it was made again meanwhile."""
    await store.put(_POINTERS, pointer, None)
    if made_again := await read(store, place):
        await store.put(_POINTERS, pointer, place.scope)
    return made_again
