"""Deleting one lane, and pruning old ones."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from olane import ErrorCode, Host, OlaneError
from olane.kit import ANY_SCOPE, LaneInfo, LaneQuery, now_ms, scope_text
from olane.plugins.rerun import is_rerun
from olane.plugins.retention._groups import (
    Group,
    cids_of,
    erase_groups,
    groups_of,
    needs_among,
    refusal,
)


async def delete(
    host: Host, ref: str, *, cascade: bool = False, scope: Any = ANY_SCOPE
) -> Sequence[str]:
    """Erase a lane, its sub-lanes, its reruns and, with `cascade`, its follow-ups.

    Returns their ids. If this is cut off, call it again: that finishes the work, even if it then
    raises `NOT_FOUND`.
    """
    try:
        first = await host.lanes.info(ref, scope=scope)
    except OlaneError as error:
        if error.code is ErrorCode.NOT_FOUND:
            await host.store.purge()
        raise
    doomed, queue, continued = {first.id: first}, [first], {}
    for info in queue:
        if _is_live(info):
            raise refusal(f"Lane {info.id} is {info.status}. Cancel it first.")
        related = [*await host.store.lanes(LaneQuery(parent=info.id, scope=info.scope))]
        for follower in await host.store.lanes(LaneQuery(previous=info.cid)):
            if cascade or is_rerun(follower):
                related.append(follower)
            else:
                continued[follower.id] = info.id
        queue += [doomed.setdefault(each.id, each) for each in related if each.id not in doomed]
    for info in doomed.values():
        parent = info.parent and info.parent not in doomed and await host.store.info(info.parent)
        if parent and parent.scope == info.scope:
            raise refusal(f"Lane {info.id} is a part of {parent.id}. Delete that one.")
    for later, earlier in continued.items():
        if later not in doomed:
            raise refusal(f"Lane {later} continues {earlier}. To delete both, use --cascade.")
    await host.lanes.erase(cids_of(doomed.values()))
    return list(doomed)


async def prune(
    host: Host, older_than: timedelta, *, scope: Any = ANY_SCOPE, dry_run: bool = False
) -> Sequence[str]:
    """Erase the lanes that ended longer ago than this. Returns their ids.

    It keeps lanes marked `rerun_on_start`, and all that a kept lane links to or is a part of.
    """
    if not isinstance(older_than, timedelta):
        raise OlaneError(
            f"older_than must be a timedelta, such as timedelta(days=30), got {older_than!r:.80}.",
            ErrorCode.INVALID_PARAMETERS,
        )
    if older_than < timedelta(0):
        raise OlaneError("older_than must not be negative.", ErrorCode.INVALID_PARAMETERS)
    cutoff = now_ms() - older_than.total_seconds() * 1000
    lanes = await host.store.lanes(
        LaneQuery(scope=None if scope is ANY_SCOPE else scope_text(scope))
    )
    old = _old_groups(lanes, cutoff)
    if dry_run:
        return [info.id for group in old for info in group]
    erased = await erase_groups(host, old)
    await host.store.purge()  # even with none, to finish one that was cut short
    return erased


def _old_groups(lanes: Sequence[LaneInfo], cutoff: float) -> list[Group]:
    needs = needs_among(lanes)
    kept = [
        info.id
        for info in lanes
        if info.updated > cutoff
        or not info.status.ended
        or (info.rerun_on_start and not is_rerun(info))
    ]
    while kept:
        kept += needs.pop(kept.pop(), ())
    return groups_of([info for info in lanes if info.id in needs])


def _is_live(info: LaneInfo) -> bool:
    return not (info.status.ended or info.held)
