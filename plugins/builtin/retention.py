"""Deleting lanes, without breaking the ones that stay."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from olane import ErrorCode, Host, OlaneError
from olane.kit import ANY_SCOPE, LaneInfo, LaneQuery, now_ms, scope_text

__all__ = ["delete", "prune"]


async def delete(
    host: Host, ref: str, *, cascade: bool = False, scope: Any = ANY_SCOPE
) -> Sequence[str]:
    """Erase a lane with its sub-lanes and, with `cascade`, its follow-ups. Returns their ids."""
    lanes = [await host.lanes.info(ref, scope=scope)]
    for info in lanes:
        if _is_live(info):
            raise _refusal(f"Lane {info.id} is {info.status}. Cancel it first.")
        followers = await host.store.lanes(LaneQuery(previous=info.cid))
        children = await host.store.lanes(LaneQuery(parent=info.id))
        if followers and not cascade:
            raise _refusal(
                f"Lane {followers[0].id} continues {info.id}. To delete both, use --cascade."
            )
        lanes += [*children, *followers]
    ids = list(dict.fromkeys(info.id for info in lanes))
    for info in lanes:
        if info.parent and info.parent not in ids and await host.store.info(info.parent):
            raise _refusal(f"Lane {info.id} is a part of {info.parent}. Delete that one.")
    await host.lanes.erase(ids)
    return ids


async def prune(
    host: Host, older_than: timedelta, *, scope: Any = ANY_SCOPE, dry_run: bool = False
) -> Sequence[str]:
    """Erase the lanes that ended longer ago than this. Returns their ids.

    It keeps lanes marked `rerun_on_start`, and all that a kept lane links to or is a part of.
    """
    cutoff = now_ms() - older_than.total_seconds() * 1000
    lanes = await host.store.lanes(
        LaneQuery(scope=None if scope is ANY_SCOPE else scope_text(scope))
    )
    by_cid = {info.cid: info.id for info in lanes}
    needs: dict[str, list[str]] = {info.id: [] for info in lanes}
    for info in lanes:
        if info.previous in by_cid:
            needs[info.id].append(by_cid[info.previous])
        if info.parent in needs:
            needs[info.id].append(info.parent)
            needs[info.parent].append(info.id)
    kept = [
        info.id
        for info in lanes
        if info.updated > cutoff or not info.status.ended or info.rerun_on_start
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
