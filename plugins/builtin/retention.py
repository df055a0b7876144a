"""Deleting lanes, without breaking the ones that stay."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from olane import ErrorCode, Host, OlaneError
from olane.kit import ANY_SCOPE, LaneInfo, LaneQuery, now_ms, scope_text
from olane.plugins.rerun import is_rerun

__all__ = ["delete", "prune"]


async def delete(
    host: Host, ref: str, *, cascade: bool = False, scope: Any = ANY_SCOPE
) -> Sequence[str]:
    """Erase a lane, its sub-lanes, its reruns and, with `cascade`, its follow-ups.

    Returns their ids.
    """
    first = await host.lanes.info(ref, scope=scope)
    doomed, queue, continued = {first.id: first}, [first], {}
    for info in queue:
        if _is_live(info):
            raise _refusal(f"Lane {info.id} is {info.status}. Cancel it first.")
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
            raise _refusal(f"Lane {info.id} is a part of {parent.id}. Delete that one.")
    for later, earlier in continued.items():
        if later not in doomed:
            raise _refusal(f"Lane {later} continues {earlier}. To delete both, use --cascade.")
    await host.lanes.erase(doomed)
    return list(doomed)


async def prune(
    host: Host, older_than: timedelta, *, scope: Any = ANY_SCOPE, dry_run: bool = False
) -> Sequence[str]:
    """Erase the lanes that ended longer ago than this. Returns their ids.

    It keeps lanes marked `rerun_on_start`, and all that a kept lane links to or is a part of.
    """
    if older_than < timedelta(0):
        raise OlaneError("older_than must not be negative.", ErrorCode.INVALID_PARAMETERS)
    cutoff = now_ms() - older_than.total_seconds() * 1000
    lanes = await host.store.lanes(
        LaneQuery(scope=None if scope is ANY_SCOPE else scope_text(scope))
    )
    by_cid = {info.cid: info.id for info in lanes}
    scopes = {info.id: info.scope for info in lanes}
    needs: dict[str, list[str]] = {info.id: [] for info in lanes}
    for info in lanes:
        if info.previous in by_cid:
            needs[info.id].append(by_cid[info.previous])
        if info.parent and scopes.get(info.parent) == info.scope:
            needs[info.id].append(info.parent)
            needs[info.parent].append(info.id)
    kept = [
        info.id
        for info in lanes
        if info.updated > cutoff
        or not info.status.ended
        or (info.rerun_on_start and not is_rerun(info))
    ]
    while kept:
        kept += needs.pop(kept.pop(), ())
    if needs and not dry_run:
        await host.lanes.erase(needs)
    return list(needs)


def _is_live(info: LaneInfo) -> bool:
    return not (info.status.ended or info.held)


def _refusal(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.INVALID_STATE)
