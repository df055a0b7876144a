"""Finding lanes, always within one scope."""

from typing import Any

from olane import ErrorCode, Host, Lane, OlaneError
from olane.kit import cid_text


async def load_or_none(host: Host, ref: str, scope: Any) -> Lane | None:
    try:
        return await host.lanes.load(ref, scope=scope)
    except OlaneError as error:
        if error.code is not ErrorCode.NOT_FOUND:
            raise
        return None


async def forked_from(host: Host, lane: Lane) -> list[tuple[Lane, int]]:
    """The lanes whose first records a fork keeps, and how many. The oldest is first."""
    sources: list[tuple[Lane, int]] = []
    while (link := lane.state.previous) and link.position:
        lane = await host.lanes.load(link.lane, scope=lane.scope)
        sources.insert(0, (lane, link.position))
    return sources


async def first_version(host: Host, lane: Lane) -> Lane:
    """The lane that was given the turn's message, before any regeneration."""
    sources = await forked_from(host, lane)
    return sources[0][0] if sources else lane


async def turn_before(host: Host, first: Lane) -> Lane | None:
    state = first.state
    if state.previous:
        ref = state.previous.lane or cid_text(state.previous.cid)
        return await load_or_none(host, ref, first.scope)
    if state.is_queued and not state.start.fork_of:
        return await load_or_none(host, state.start.after, first.scope)
    return None


async def stored_before(host: Host, lane: Lane) -> Lane | None:
    """The turn that its thread had before it, whatever conversation it carries on."""
    found = await host.lanes.list(thread=lane.thread, scope=lane.scope, before=lane.id, limit=1)
    return await load_or_none(host, found[0].id, lane.scope) if found else None
