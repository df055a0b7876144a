"""Which lanes must go together, and erasing many without holding up other writers."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from olane import ErrorCode, Host, OlaneError, StoreError
from olane.kit import LaneInfo

Group: TypeAlias = list[LaneInfo]

AT_ONCE = 100  # lanes or values in one transaction, for which other writers wait
_PAUSE_SECONDS = 0.005  # between them, for other processes to write in


def needs_among(lanes: Sequence[LaneInfo]) -> dict[str, list[str]]:
    """For each lane, those among them that must stay for as long as it does."""
    by_ref = {ref: info.id for info in lanes for ref in (info.id, info.cid)}
    scopes = {info.id: info.scope for info in lanes}
    needs: dict[str, list[str]] = {info.id: [] for info in lanes}
    first_turns: dict[tuple[str, str], str] = {}
    for info in lanes:
        if info.previous in by_ref:
            needs[info.id].append(by_ref[info.previous])
        if info.thread:
            # A thread goes whole. Without its last turns, an earlier one would be its latest.
            first = first_turns.setdefault((info.scope, info.thread), info.id)
            needs[info.id].append(first)
            needs[first].append(info.id)
        if info.parent and scopes.get(info.parent) == info.scope:
            needs[info.id].append(info.parent)
            needs[info.parent].append(info.id)
    return needs


def groups_of(lanes: Sequence[LaneInfo]) -> list[Group]:
    """Such that no lane needs one of another group."""
    linked: dict[str, list[str]] = {info.id: [] for info in lanes}
    for lane, needed in needs_among(lanes).items():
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
        if sum(map(len, portion)) >= AT_ONCE:
            yield portion
            portion = []
    if portion:
        yield portion


async def erase_groups(host: Host, groups: Sequence[Group]) -> list[str]:
    """Returns the ids that went. The store refuses a group that has changed since it was listed."""
    erased: list[str] = []
    for portion in _in_portions(groups):
        if await _try_to_erase(host, portion):
            erased += [info.id for group in portion for info in group]
        else:
            for group in portion:
                if await _try_to_erase(host, [group]):
                    erased += [info.id for info in group]
        await asyncio.sleep(_PAUSE_SECONDS)
    return erased


async def _try_to_erase(host: Host, groups: Sequence[Group]) -> bool:
    try:
        await host.lanes.erase(cids_of(info for group in groups for info in group), purge=False)
    except StoreError as error:
        if error.code is not ErrorCode.INVALID_STATE:
            raise
        await host.store.info(groups[0][0].id)  # raises if the cause was a closed store
        return False
    return True


def cids_of(lanes: Iterable[LaneInfo]) -> dict[str, str]:
    return {info.id: info.cid for info in lanes}


def refusal(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.INVALID_STATE)
