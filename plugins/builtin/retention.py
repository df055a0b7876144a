"""Deleting lanes, without breaking the ones that stay."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

from olane import ErrorCode, Host, OlaneError, StoreError
from olane.kit import ANY_SCOPE, LaneInfo, LaneQuery, now_ms, scope_text
from olane.plugins.rerun import is_rerun

__all__ = ["delete", "prune"]

Group: TypeAlias = list[LaneInfo]

_LANES_AT_ONCE = 100  # other writers wait for each such transaction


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
    await host.lanes.erase(_cids(doomed.values()))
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
    old = _old_groups(lanes, cutoff)
    if dry_run:
        return [info.id for group in old for info in group]
    return [lane for groups in _in_portions(old) for lane in await _erase_unneeded(host, groups)]


def _old_groups(lanes: Sequence[LaneInfo], cutoff: float) -> list[Group]:
    needs = _needs(lanes)
    kept = [
        info.id
        for info in lanes
        if info.updated > cutoff
        or not info.status.ended
        or (info.rerun_on_start and not is_rerun(info))
    ]
    while kept:
        kept += needs.pop(kept.pop(), ())
    return _groups([info for info in lanes if info.id in needs])


def _needs(lanes: Sequence[LaneInfo]) -> dict[str, list[str]]:
    """For each lane, those among them that must stay for as long as it does."""
    by_cid = {info.cid: info.id for info in lanes}
    scopes = {info.id: info.scope for info in lanes}
    needs: dict[str, list[str]] = {info.id: [] for info in lanes}
    for info in lanes:
        if info.previous in by_cid:
            needs[info.id].append(by_cid[info.previous])
        if info.parent and scopes.get(info.parent) == info.scope:
            needs[info.id].append(info.parent)
            needs[info.parent].append(info.id)
    return needs


def _groups(lanes: Sequence[LaneInfo]) -> list[Group]:
    """Such that no lane needs one of another group."""
    linked: dict[str, list[str]] = {info.id: [] for info in lanes}
    for lane, needed in _needs(lanes).items():
        for other in needed:
            linked[lane].append(other)
            linked[other].append(lane)
    left = {info.id: info for info in lanes}
    groups = []
    for first in lanes:
        if first.id in left:
            group = [left.pop(first.id)]
            for info in group:
                group += [left.pop(other) for other in linked[info.id] if other in left]
            groups.append(group)
    return groups


def _in_portions(groups: Sequence[Group]) -> Iterator[list[Group]]:
    portion: list[Group] = []
    for group in groups:
        portion.append(group)
        if sum(map(len, portion)) >= _LANES_AT_ONCE:
            yield portion
            portion = []
    if portion:
        yield portion


async def _erase_unneeded(host: Host, groups: Sequence[Group]) -> list[str]:
    """The store refuses a group that was continued or changed after it was listed."""
    cids = _cids(info for group in groups for info in group)
    try:
        await host.lanes.erase(cids)
    except StoreError as error:
        if error.code is not ErrorCode.INVALID_STATE:
            raise
        if len(groups) == 1:
            await host.store.info(groups[0][0].id)  # raises if the cause was a closed store
            return []
        return [lane for group in groups for lane in await _erase_unneeded(host, [group])]
    return list(cids)


def _cids(lanes: Iterable[LaneInfo]) -> dict[str, str]:
    return {info.id: info.cid for info in lanes}


def _is_live(info: LaneInfo) -> bool:
    return not (info.status.ended or info.held)


def _refusal(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.INVALID_STATE)
