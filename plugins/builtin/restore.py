"""After a restore: holding the unfinished lanes of a backup until a person has looked at each."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from attrs import evolve

from olane import ErrorCode, Host, LaneStatus, OlaneError, OwnershipError, StoreError
from olane.kit import (
    ANY_SCOPE,
    Journal,
    LaneInfo,
    LaneQuery,
    Store,
    hold_signal,
    logger,
    now_ms,
    release_signal,
    scope_text,
    why_held,
)
from olane.plugins.portions import for_each
from olane.plugins.schedules.skipping import skip_due_occurrences

__all__ = ["held", "hold", "release", "release_all"]

_AT_ONCE = 200  # their writes share a sync


async def hold(host: Host, *, by: str = "") -> Sequence[str]:
    """Hold every unfinished lane of a restored store, before any other host opens it.

    It also skips the scheduled occurrences that are due, with a warning for each.
    Returns the lanes' ids. If it is interrupted, call it again.
    """
    _check_by(by)
    if host.adopts:
        message = "This host would resume the lanes first. Hold them with Host(adopt=False)."
        raise OlaneError(message, ErrorCode.INVALID_STATE)
    store = host.store
    usage = await store.usage()
    if not (usage["lanes"] or usage["values"]):
        message = "The store is empty. Restore the backup first, and give that store's URL."
        raise OlaneError(message, ErrorCode.NOT_FOUND)
    why = (
        f"It is held since a restore from a backup, at {_now():%Y-%m-%d %H:%M} UTC, and may have "
        "done more than its journal shows. Check that, and then use `olane release` or "
        "`olane cancel`."
    )
    running_here = {lane.id for lane in host.lanes.active_lanes}
    running = []

    async def hold_one(info: LaneInfo) -> None:
        await store.signal(info.id, hold_signal(await store.signals(info.id), why, by))
        if info.id in running_here or not await _show_as_blocked(store, info.id):
            running.append(info.id)

    unfinished = await _unfinished(store)
    await for_each(unfinished, hold_one, at_once=_AT_ONCE)
    for schedule, time in await skip_due_occurrences(host):
        message = "The schedule %r skips its occurrence of %s, which may have run since the backup."
        logger.warning(message, schedule.name, time.isoformat(timespec="seconds"))
    if running:
        raise OwnershipError(
            f"A host is already running lane {min(running)} ({len(running):,} in all), and may "
            "repeat its effects. Stop every host on this store, and hold the lanes again."
        )
    if await store.has_other_owners():
        raise OwnershipError(
            "The unfinished lanes are now held, but a host already runs on this store, and may "
            "have repeated effects. If this is the restored store, stop every host on it, and hold "
            "the lanes again. If it is not, undo the hold with `olane release --all --store URL`."
        )
    return [info.id for info in unfinished]


async def held(host: Host, *, scope: Any = ANY_SCOPE) -> Sequence[LaneInfo]:
    """The held lanes, newest first, each with the reason as its `blocked`."""
    found = []
    for info in await _unfinished(host.store):
        is_wanted = scope is ANY_SCOPE or info.scope == scope_text(scope)
        if is_wanted and (why := why_held(await host.store.signals(info.id))):
            found.append(evolve(info, blocked=why))
    return found


async def release(host: Host, ref: str, *, by: str = "", scope: Any = ANY_SCOPE) -> Sequence[str]:
    """Let a held lane and its sub-lanes go on from where the backup has them.

    Returns the ids of those that were held. Releasing a lane again does nothing.
    """
    _check_by(by)
    store = host.store
    info = await host.lanes.info(ref, scope=scope)
    parent = await store.info(info.parent) if info.parent else None
    if parent and parent.scope == info.scope and await _is_held(store, parent):
        message = f"Lane {info.id} is a part of {parent.id}, which is held. Release that one."
        raise OlaneError(message, ErrorCode.INVALID_STATE)
    family = {info.id: info}
    queue = [info]
    for each in queue:
        children = await store.lanes(LaneQuery(parent=each.id, scope=each.scope))
        queue += [child for child in children if child.id not in family]
        family |= {child.id: child for child in children}
    return await _release(store, queue[::-1], by)


async def release_all(host: Host, *, by: str = "") -> Sequence[str]:
    """Release every held lane, as for a backup that was taken after the last host stopped."""
    _check_by(by)
    return await _release(host.store, await _unfinished(host.store), by)


async def _release(store: Store, lanes: Sequence[LaneInfo], by: str) -> list[str]:
    released = []

    async def release_one(info: LaneInfo) -> None:
        signals = await store.signals(info.id)
        if why_held(signals) and not info.status.ended:
            await store.signal(info.id, release_signal(signals, by))
            released.append(info.id)

    await for_each(lanes, release_one, at_once=_AT_ONCE)
    return released


async def _show_as_blocked(store: Store, lane_id: str) -> bool:
    """So that lists give the reason, and polls leave the lane out. False if a host runs it."""
    if not await store.claim(lane_id):
        return False
    try:
        info = await store.info(lane_id)
        # A host tries each blocked lane, which one that was imported or never started must escape.
        if info and not (info.held or info.status.ended) and (journal := await _read(store, info)):
            journal.blocked = why_held(await store.signals(lane_id))
            journal.reindex()
            await journal.commit()
    finally:
        await store.release(lane_id)
    return True


async def _read(store: Store, info: LaneInfo) -> Journal | None:
    try:
        return await Journal.read(store, info)
    except StoreError as error:
        logger.warning("Lane %s is held, but cannot be read: %s", info.id, error)
        return None


async def _is_held(store: Store, info: LaneInfo) -> bool:
    return not info.status.ended and why_held(await store.signals(info.id)) is not None


async def _unfinished(store: Store) -> list[LaneInfo]:
    """Newest first, so sub-lanes come before their parents."""
    found: dict[str, LaneInfo] = {}
    for status in LaneStatus:
        if not status.ended:
            found |= {info.id: info for info in await store.lanes(LaneQuery(status=status))}
    return sorted(found.values(), key=lambda info: info.created, reverse=True)


def _now() -> datetime:
    return datetime.fromtimestamp(now_ms() / 1000, UTC)


def _check_by(by: object) -> None:
    if not isinstance(by, str):
        message = f"by must be text that says who does this, got {by!r:.80}."
        raise OlaneError(message, ErrorCode.INVALID_PARAMETERS)
