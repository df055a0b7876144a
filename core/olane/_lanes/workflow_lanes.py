"""A workflow that is called as a tool from outside any lane gets a lane of its own."""

from typing import Any

from olane._lanes.manager import LaneManager
from olane._nodes.arguments import BoundCall
from olane._nodes.call import Call
from olane._values.errors import ErrorCode, OlaneError, UnknownOutcomeError
from olane._values.files import with_files


async def run_as_a_lane(lanes: LaneManager, bound: BoundCall, call: Call) -> Any:
    """Without one, its calls would meet no approval and survive no crash."""
    name = bound.tool.name
    lane = await lanes.run_workflow(bound.address, name, bound.values, caller=call.caller)
    if not lane.status.ended:
        waits = ", ".join(sorted({wait.kind for _, wait in await lane.open_waits()}))
        raise UnknownOutcomeError(
            f"{name}() has started as lane {lane.id}, which is waiting ({waits or lane.blocked}). "
            "It goes on from there, so do not call it again.",
            ErrorCode.INVALID_STATE,
            {"lane": lane.id},
        )
    if lane.error:
        raise OlaneError(lane.error, ErrorCode.INVALID_STATE, {"lane": lane.id})
    result = lane.as_json()["result"]
    return with_files(result, await lane.files()) if lane.state.files else result
