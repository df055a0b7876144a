"""From an id or a CID to a stored lane. Given a scope, a lane of any other is not found."""

from typing import TYPE_CHECKING, Any

from olane._engine.options import scope_text
from olane._journal.codec import cid_text
from olane._journal.store import LaneInfo, Store
from olane._lanes.tracked import TrackedLane
from olane._values.errors import ErrorCode, OlaneError
from olane.records import Json, Link

if TYPE_CHECKING:
    from olane._lanes.supervisor import Supervisor

ANY_SCOPE: Any = object()


async def info(store: Store, ref: str, scope: Any = ANY_SCOPE) -> LaneInfo:
    ref = str(ref)
    found = None
    if ref.isascii():
        found = await store.info(ref.lower() if ref.startswith("BAFY") else ref)
    if found is None or not _is_in(found.scope, scope):
        raise _no_lane(ref)
    return found


async def load(supervisor: "Supervisor", ref: str, scope: Any = ANY_SCOPE) -> TrackedLane:
    lane = supervisor.owned.get(ref)
    if lane is None:
        return await supervisor.cache.load(await info(supervisor.store, ref, scope))
    if not _is_in(lane.state.start.scope, scope):
        raise _no_lane(ref)
    return lane


async def relative(supervisor: "Supervisor", ref: str, scope: Json) -> TrackedLane:
    """One that a journal of this scope names. An imported journal can name any lane."""
    lane = await load(supervisor, ref)
    if lane.state.start.scope != scope:
        raise _no_lane(ref)
    return lane


async def linked(supervisor: "Supervisor", link: Link, scope: Json) -> TrackedLane:
    return await relative(supervisor, link.lane or cid_text(link.cid), scope)


def _is_in(found: str, scope: Any) -> bool:
    return scope is ANY_SCOPE or found == scope_text(scope)


def _no_lane(ref: str) -> OlaneError:
    return OlaneError(f"No lane {ref!r:.150}.", ErrorCode.NOT_FOUND)
