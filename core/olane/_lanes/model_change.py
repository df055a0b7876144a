"""When a lane's model is changed, the sub-lanes that took theirs from it change too."""

from typing import TYPE_CHECKING, TypeAlias

from olane._engine import resuming
from olane._engine.equipment import node_defaults
from olane._engine.sub_lanes import child_id
from olane._journal.signals import wake_signal
from olane._journal.state import LaneState
from olane._lanes.answers import load_child
from olane._lanes.tracked import TrackedLane
from olane._values.model import Model
from olane.records import Json

if TYPE_CHECKING:
    from olane._lanes.supervisor import Supervisor

_NameAndSettings: TypeAlias = tuple[str, Json]


def model_of(state: LaneState) -> _NameAndSettings:
    return state.model, state.definition.model_settings


async def change_the_model_below(
    supervisor: "Supervisor", lane: TrackedLane, old: _NameAndSettings, new: Model
) -> None:
    for key in list(lane.state.open_spawns):
        child = await load_child(supervisor, lane, child_id(lane.state, key))
        if child and model_of(child.state) == old and _inherits_its_model(supervisor, child, lane):
            await change_the_model_below(supervisor, child, old, new)
            await _change(supervisor, child, new)


def _inherits_its_model(supervisor: "Supervisor", child: TrackedLane, parent: TrackedLane) -> bool:
    state = child.state
    if "model" in state.definition.given and not state.model_was_changed:
        return False
    node = state.start.node
    if node == parent.state.start.node:
        return True
    return supervisor.has_node(node) and "model" not in node_defaults(node, supervisor.services)


async def _change(supervisor: "Supervisor", lane: TrackedLane, model: Model) -> None:
    """The sub-lane then goes on with its parent. One that is running is left alone."""
    store = supervisor.store
    journal = lane.journal
    async with supervisor.cache.lock(lane.id):
        if lane.run or not await store.claim(lane.id):
            return
        try:
            await journal.refresh()
            if not journal.state.status.ended:
                journal.append(resuming.change_of_model(journal.state, model), journal.times[-1])
                journal.reindex()
                await journal.commit(sync=True)
                await store.signal(lane.id, wake_signal())
                lane.objects["model"] = model
                supervisor.cache.keep_objects(lane)
        finally:
            if journal.failure:
                journal.rewind()
            await store.release(lane.id)
