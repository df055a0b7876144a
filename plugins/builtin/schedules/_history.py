"""Which occurrences of a schedule have run. It outlasts their lanes, and `unschedule`."""

from typing import NamedTuple

from olane.kit import Schema, Store, from_json, to_json
from olane.plugins.schedules._schedule import LATENESS_MS, Schedule, next_time
from olane.plugins.schedules._storage import Place, short_hash

_MOST_SPANS = 64


class History(NamedTuple):
    """The last lane, and the spans of time whose occurrences are done.

    One time, "done up to here", would not do: a clock that was once ahead would move it past all
    the occurrences that are still to come.
    """

    id_prefix: str
    number: int = 0
    # An id can be used again after a delete, even by a lane that was made in the same millisecond.
    created: int = 0
    nonce: str = ""
    spans: tuple[tuple[int, int], ...] = ()

    def lane_id(self, number: int) -> str:
        return f"{self.id_prefix}:{number}"

    def has_run(self, time: int) -> bool:
        return any(start <= time <= end for start, end in self.spans)

    def with_run(self, schedule: Schedule, time: int, number: int, created: int) -> "History":
        spans = []
        new = (time, created)
        for start, end in self.spans:
            # A long gap stays open, since the schedule may be given other times within it.
            if 0 < time - end <= LATENESS_MS and next_time(schedule, end) == time:
                new = (min(start, new[0]), created)
            else:
                spans.append((start, end))
        spans = sorted([*spans, new])
        if len(spans) > _MOST_SPANS:
            if spans[1][0] <= time:
                spans[:2] = [(spans[0][0], max(spans[0][1], spans[1][1]))]
            else:  # nearly all of them are in the future
                spans.pop()
        return self._replace(number=number, created=created, spans=tuple(spans))


def _key_prefix(place: Place) -> str:
    return f"\tschedule history {place.name_hash} "


async def read(store: Store, scope: str, name: str) -> History:
    while keys := await store.keys(scope, _key_prefix(Place.of(scope, name))):
        if text := await store.get(scope, keys[-1]):  # or a newer one has just replaced it
            history: History = Schema.of(History).convert(from_json(text))
            return history
    # All scopes share the ids of lanes.
    return History(name if scope == "null" else f"{name}:{short_hash(scope)}")


async def write(store: Store, place: Place, history: History) -> None:
    """Each number has a key of its own, so a host that was frozen cannot put an old one back."""
    key = f"{_key_prefix(place)}{history.number:015}"
    await store.put(place.scope, key, to_json(history))
    for other in await store.keys(place.scope, _key_prefix(place)):
        if other < key:
            await store.put(place.scope, other, None)
