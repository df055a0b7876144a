"""`learned_paths`: a new lane is shown the shortest path that worked for a similar intent.

Nothing is stored for it. It reads finished lanes, so deleting one unlearns it.
"""

import asyncio
import math
import re
from bisect import insort_left
from collections.abc import Iterable
from operator import attrgetter
from weakref import WeakKeyDictionary

from attrs import define

from olane import Capability, LaneStatus, OlaneError, hookimpl
from olane.kit import CAPABILITIES, Draft, LaneCall, LaneQuery, LaneState, LaneView, Runner
from olane.plugins.capabilities._loaders import prompts_of
from olane.plugins.capabilities._words import words

Path = tuple[tuple[str, str], ...]
Kind = frozenset[str]
_cycles = attrgetter("cycles")

_LANES_READ = 500
_REREAD_SECONDS = 10
_SIMILAR = 0.6
_CANDIDATES, _LANES_OF_A_KIND = 5, 20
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


def _kind(intent: str) -> Kind:
    return frozenset(words(_ARGUMENT.sub(" ", intent[:200])))


def _worked(state: LaneState) -> Path:
    last = next((call.result for call in reversed(state.calls.values()) if call.request), None)
    # A lane whose last call failed has most likely explained why it gave up.
    return () if last and last.error else path_of(state)


@define
class _Finished:
    cid: str
    cycles: int
    path: Path | None = None  # read when it is first needed


class _Memory:
    """The finished lanes of one node and scope, by their kind of intent."""

    def __init__(self) -> None:
        self._kinds: dict[Kind, list[_Finished]] = {}
        self._paused: WeakKeyDictionary[LaneView, Kind] = WeakKeyDictionary()
        self._read_at = -math.inf
        self._reading = asyncio.Lock()

    def _add(self, kind: Kind, lane: _Finished) -> None:
        same = self._kinds[kind] = self._kinds.pop(kind, [])
        insort_left(same, lane, key=_cycles)
        del same[_LANES_OF_A_KIND:]
        if len(self._kinds) > _LANES_READ:
            del self._kinds[next(iter(self._kinds))]

    def note(self, kind: Kind, lane: LaneView) -> None:
        if lane.status is LaneStatus.COMPLETED:
            self._add(kind, _Finished(lane.cid, lane.cycles, _worked(lane.state)))
        elif not lane.status.ended:
            self._paused[lane] = kind

    async def refresh(self, runner: Runner) -> None:
        """The store is read only now and then, for the lanes that ended in other hosts."""
        for paused in [each for each in self._paused if each.status.ended]:
            self.note(self._paused.pop(paused), paused)
        async with self._reading:
            if asyncio.get_running_loop().time() - self._read_at < _REREAD_SECONDS:
                return
            old = {lane.cid: lane for same in self._kinds.values() for lane in same}
            self._kinds = {}
            start = runner.state.start
            query = LaneQuery(
                node=start.node, scope=start.scope, status=LaneStatus.COMPLETED, limit=_LANES_READ
            )
            found = await runner.services.store.lanes(query)
            self._read_at = asyncio.get_running_loop().time()
            for info in reversed(found):
                # An import is a stranger's, and a follow-up only a part.
                if not (info.held or info.previous):
                    lane = old.get(info.cid) or _Finished(info.cid, info.cycles)
                    self._add(_kind(info.intent), lane)

    def most_like(self, kind: Kind) -> list[_Finished]:
        scores = {other: len(kind & other) / (len(kind | other) or 1) for other in self._kinds}
        # Only the most similar compete, or a shorter path to a different goal would win.
        bar = max(_SIMILAR, max(scores.values(), default=0) - 0.05)
        similar = (lane for other in scores if scores[other] >= bar for lane in self._kinds[other])
        return sorted(similar, key=_cycles)[:_LANES_OF_A_KIND]


class LearnedPaths(Capability):
    type = "learned_paths"

    def __init__(self) -> None:
        self._memories: dict[tuple[str, ...], _Memory] = {}

    async def prepare(self, call: LaneCall, draft: Draft) -> bool:
        runner = call.runner
        start, lane = runner.state.start, runner.lane
        if len(draft.tools) < 2 or runner.state.previous or start.handoff:
            return False
        memory, kind = self._memory_of(start.node, start.scope), _kind(start.intent)
        if running := asyncio.current_task():
            running.add_done_callback(lambda _: memory.note(kind, lane))
        await memory.refresh(runner)
        if path := await _shortest(runner, memory.most_like(kind), draft):
            draft.at_hand.update(path)
            draft.notes.append(await prompts_of(runner).message("learned_path", path=path))
        return False

    def _memory_of(self, *key: str) -> _Memory:
        memory = self._memories.pop(key) if key in self._memories else _Memory()
        self._memories[key] = memory  # last, as the most recently used
        if len(self._memories) > 100:
            del self._memories[next(iter(self._memories))]
        return memory


async def _shortest(runner: Runner, similar: list[_Finished], draft: Draft) -> Path | None:
    """Of the first few whose tools are all within reach."""
    usable = []
    for lane in similar:
        if lane.path is None:
            try:
                lane.path = _worked((await runner.other_lanes.load(lane.cid)).state)
            except OlaneError:
                lane.path = ()
        if 0 < len(lane.path) <= _LONGEST_PATH and all(key in draft.tools for key in lane.path):
            usable.append((lane.path, lane))
        if len(usable) == _CANDIDATES:
            break
    if not usable:
        return None
    path, best = min(usable, key=lambda each: len(each[0]))
    if not await runner.other_lanes.is_stored(best.cid):  # it was deleted
        best.path = ()
        return await _shortest(runner, similar, draft)
    return path


@hookimpl
def olane_capabilities() -> Iterable[Capability]:
    return [LearnedPaths()]
