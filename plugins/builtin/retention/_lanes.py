"""Deleting one lane or one thread, and pruning old ones."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from olane import ErrorCode, Host, LaneStatus, OlaneError
from olane.kit import ANY_SCOPE, LaneInfo, LaneQuery, cid_text, now_ms, scope_text
from olane.plugins.rerun import is_rerun
from olane.plugins.retention._cancelling import cancel_unfinished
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
    """Erase a lane, its sub-lanes, its reruns and, with `cascade`, its follow-ups and forks.

    Returns their ids. If this is cut off, call it again: that finishes the work, even if it then
    raises `NOT_FOUND`.
    """
    try:
        first = await host.lanes.info(ref, scope=scope)
    except OlaneError as error:
        if error.code is ErrorCode.NOT_FOUND:
            await host.store.purge()
        raise
    _check_none_is_live([first])
    doomed = await _with_all_that_goes(host, [first], cascade)
    while hidden := await _turns_that_skipped_to(host, doomed):
        if not cascade:
            raise refusal(
                f"Lane {hidden[0].id} continues {first.id}. To delete both, use --cascade."
            )
        doomed = await _with_all_that_goes(host, [*doomed, *hidden], cascade)
    _check_none_is_live(doomed)
    await host.lanes.erase(cids_of(doomed))
    return [info.id for info in doomed]


async def delete_thread(
    host: Host, thread: str, *, scope: Any = None, cascade: bool = False
) -> Sequence[str]:
    """Erase every turn of a thread, as `delete` would. Unfinished ones are cancelled first.

    Returns the ids of all that went, which are none if the scope has no such thread.
    """
    if thread is None or scope is ANY_SCOPE:
        raise OlaneError("Name one thread, in one scope.", ErrorCode.INVALID_PARAMETERS)

    async def find() -> list[LaneInfo]:
        turns = await host.lanes.list(thread=thread, scope=scope, limit=None)
        return await _with_all_that_goes(host, turns, cascade)

    doomed = await find()  # first, so that a refusal cancels nothing
    _check_none_is_live([info for info in doomed if not (info.thread == thread or info.parent)])
    unfinished = [info for info in doomed if info.thread == thread and not info.status.ended]
    if unfinished:
        await cancel_unfinished(host, unfinished)
        doomed = await find()
    _check_none_is_live(doomed)
    await host.lanes.erase(cids_of(doomed))
    return [info.id for info in doomed]


async def _with_all_that_goes(
    host: Host, asked: Sequence[LaneInfo], cascade: bool
) -> list[LaneInfo]:
    """Raises if a lane that would stay needs one of them."""
    doomed = {info.id: info for info in asked}
    queue = list(asked)
    continued = {}
    for info in queue:
        related = [*await host.store.lanes(LaneQuery(parent=info.id, scope=info.scope))]
        for follower in await _followers(host, info):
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
    return queue


async def _followers(host: Host, info: LaneInfo) -> list[LaneInfo]:
    """A fork, and a turn that had to queue, name it by its id."""
    by_cid = await host.store.lanes(LaneQuery(previous=info.cid))
    by_id = await host.store.lanes(LaneQuery(previous=info.id))
    return [*by_cid, *by_id]


async def _turns_that_skipped_to(host: Host, lanes: Sequence[LaneInfo]) -> list[LaneInfo]:
    """Other turns that continue these, since the turn between was cancelled in the queue.

    The index has only the turn that each was queued behind.
    """
    ids = {info.id for info in lanes}
    cids = {info.cid for info in lanes}
    found = []
    for scope, thread in {(info.scope, info.thread) for info in lanes if info.thread}:
        turns = await host.store.lanes(LaneQuery(scope=scope, thread=thread))
        cancelled = {info.id for info in turns if info.status is LaneStatus.CANCELLED}
        for turn in turns:
            if turn.id not in ids and turn.previous in cancelled:
                link = (await host.lanes.load(turn.id)).state.previous
                if link and cid_text(link.cid) in cids:
                    found.append(turn)
    return found


def _check_none_is_live(lanes: Sequence[LaneInfo]) -> None:
    for info in lanes:
        if _is_live(info):
            raise refusal(f"Lane {info.id} is {info.status}. Cancel it first.")


async def prune(
    host: Host, older_than: timedelta, *, scope: Any = ANY_SCOPE, dry_run: bool = False
) -> Sequence[str]:
    """Erase the lanes that ended longer ago than this. Returns their ids.

    It keeps lanes marked `rerun_on_start`, and all that a kept lane links to or is a part of. So
    a thread goes whole, or stays whole.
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
