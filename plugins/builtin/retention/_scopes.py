"""Erasing all that a scope has stored."""

from collections.abc import Sequence
from typing import Any

from attrs import frozen

from olane import ErrorCode, Host, OlaneError
from olane.kit import ANY_SCOPE, LaneQuery, scope_text
from olane.plugins.portions import for_each
from olane.plugins.retention._cancelling import cancel_unfinished, unless_gone
from olane.plugins.retention._groups import (
    AT_ONCE,
    cids_of,
    erase_groups,
    groups_of,
    refusal,
)
from olane.plugins.schedules import schedules, unschedule

_MOST_PASSES = 10  # over a scope in which new things keep coming


@frozen(slots=False)  # so that a web framework can turn it into JSON
class Erased:
    """The ids of a scope's lanes, the names of its schedules and the keys of its values."""

    lanes: Sequence[str]
    schedules: Sequence[str]
    values: Sequence[str]


async def erase_scope(host: Host, scope: Any, *, dry_run: bool = False) -> Erased:
    """Erase a scope's schedules, lanes, values and remembered settings.

    Its unfinished lanes are cancelled first, wherever they run. If this raises or is cut off, call
    it again.
    """
    if scope is ANY_SCOPE:
        raise OlaneError("Name the one scope to erase.", ErrorCode.INVALID_PARAMETERS)
    query = LaneQuery(scope=(text := scope_text(scope)))
    lane_ids: set[str] = set()
    names: set[str] = set()
    keys: set[str] = set()
    for _ in range(_MOST_PASSES):
        timed = [each.name for each in await schedules(host, scope=scope)]
        lanes = await host.store.lanes(query)
        values = await host.store.keys(text, "")
        lane_ids.update(info.id for info in lanes)
        names.update(timed)
        keys.update(key for key in values if key.isprintable())  # the others are plugins' own
        if dry_run or not (timed or lanes or values):
            if not dry_run:
                await host.store.purge()
            return Erased(sorted(lane_ids), sorted(names), sorted(keys))
        # In this order, since a schedule starts lanes and a lane keeps values.
        for name in timed:
            with unless_gone():
                await unschedule(host, name, scope=scope)
        await cancel_unfinished(host, lanes)
        await erase_groups(host, groups_of(await host.store.lanes(query)))
        await _remove_values(host, text, values)
    await host.store.purge()
    await host.lanes.erase(cids_of(await host.store.lanes(query)))  # whose refusal names the cause
    raise refusal("The scope is still in use. Stop what writes to it, and erase it again.")


async def _remove_values(host: Host, scope: str, keys: Sequence[str]) -> None:
    # Together, they share a sync.
    await for_each(keys, lambda key: host.store.put(scope, key, None), at_once=AT_ONCE)
