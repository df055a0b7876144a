"""`learned_paths`: a new lane is shown the shortest path that worked for a similar intent.

Nothing is stored for it. It reads finished lanes, so deleting one unlearns it.
"""

import re
import time
from collections.abc import Iterable

from attrs import Factory, define

from olane import Call, Capability, OlaneError, hookimpl
from olane.kit import CAPABILITIES, Draft, LaneState, Runner
from olane.plugins.capabilities._words import words

Path = tuple[tuple[str, str], ...]

_LANES_READ = 500
_NEWEST = 8
_REREAD_SECONDS = 10
_SIMILAR = 0.6
_CANDIDATES = 5
_LONGEST_PATH = 20
# Numbers, ids, quotations, addresses and names are an intent's arguments, not its kind.
_ARGUMENT = re.compile(r"""\S*[\d@/]\S*|"[^"]*"|(?<!\w)'[^']*'|(?<=[a-z,:;] )(?:[A-Z]\w*\s*)+""")


def path_of(state: LaneState) -> Path:
    """The nodes' tools that the model called with success, in order, each run of one tool once."""
    path: list[tuple[str, str]] = []
    for call in state.calls.values():
        made = call.attempt
        worked = call.request and call.result and not call.result.error
        if (
            made
            and worked
            and made.address != CAPABILITIES
            and path[-1:] != [(made.address, made.method)]
        ):
            path.append((made.address, made.method))
    return tuple(path)


def _kind(intent: str) -> frozenset[str]:
    return frozenset(words(_ARGUMENT.sub(" ", intent[:200])))


@define
class _Finished:
    kind: frozenset[str]
    cycles: int
    path: Path | None = None  # read when it is first needed


@define
class _Memory:
    lanes: dict[str, _Finished] = Factory(dict)  # by CID
    read_at: float = -_REREAD_SECONDS


class LearnedPaths(Capability):
    type = "learned_paths"

    def __init__(self) -> None:
        self._memories: dict[tuple[str, str], _Memory] = {}

    async def prepare(self, call: Call, draft: Draft) -> bool:
        runner = call.runner
        if (
            len(draft.tools) > 1
            and not runner.state.start.previous
            and (path := await self._best(runner, draft))
        ):
            draft.at_hand.update(path)
            draft.notes.append(await runner.prompts.message("learned_path", path=path))
        return False

    async def _best(self, runner: Runner, draft: Draft) -> Path | None:
        known, kind = await self._finished(runner), _kind(runner.state.start.intent)
        scores = {
            cid: len(kind & each.kind) / (len(kind | each.kind) or 1) for cid, each in known.items()
        }
        # Only the most similar compete, or a shorter path to a different goal would win.
        bar = max(_SIMILAR, max(scores.values(), default=0) - 0.05)
        similar = sorted(
            (cid for cid in known if scores[cid] >= bar), key=lambda cid: known[cid].cycles
        )
        paths = []
        for cid in similar[: 4 * _CANDIDATES]:
            path = await _read(runner, cid, known)
            if 0 < len(path) <= _LONGEST_PATH and all(key in draft.tools for key in path):
                paths.append(path)
            if len(paths) == _CANDIDATES:
                break
        return min(paths, key=len, default=None)

    async def _finished(self, runner: Runner) -> dict[str, _Finished]:
        start = runner.state.start
        memory = self._memories.pop((start.node, start.scope), None) or _Memory()
        self._memories[start.node, start.scope] = memory
        if len(self._memories) > 100:
            del self._memories[next(iter(self._memories))]
        # Lanes finish out of order and are deleted, so now and then all are listed again.
        if whole := time.monotonic() - memory.read_at > _REREAD_SECONDS:
            memory.read_at = time.monotonic()
        limit = _LANES_READ if whole else _NEWEST
        found = await runner.manager.list(
            node=start.node, scope=runner.lane.scope, status="completed", limit=limit
        )
        old = memory.lanes
        newest = {
            info.cid: old.get(info.cid) or _Finished(_kind(info.intent), info.cycles)
            for info in found
            if not (info.held or info.previous)  # an import is a stranger's, and a follow-up a part
        }
        memory.lanes = newest if whole else dict([*(newest | old).items()][:_LANES_READ])
        return dict(memory.lanes)


async def _read(runner: Runner, cid: str, known: dict[str, _Finished]) -> Path:
    lane = known[cid]
    try:
        if lane.path is None:
            state = (await runner.manager.load(cid)).state
            last = next(
                (call.result for call in reversed(state.calls.values()) if call.request), None
            )
            # A lane whose last call failed has most likely explained why it gave up.
            lane.path = () if last and last.error else path_of(state)
        elif lane.path:
            await runner.manager.info(cid)
    except OlaneError:
        lane.path = ()
    return lane.path


@hookimpl
def olane_capabilities() -> Iterable[Capability]:
    return [LearnedPaths()]
