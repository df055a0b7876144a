"""The errors of a lane that failed."""

from typing import TYPE_CHECKING

from olane._values.errors import ErrorCode, OlaneError

if TYPE_CHECKING:
    from olane._lanes.lane import Lane


class LaneFailedError(OlaneError):
    """A lane ended as `failed`. Its history is on `lane`."""

    code = ErrorCode.INTERNAL_ERROR
    lane: "Lane"


class MaxCyclesError(LaneFailedError):
    """The lane used all its cycles."""


class BudgetError(LaneFailedError):
    """The lane used all its tokens, dollars or time."""


def failure_of(lane: "Lane") -> LaneFailedError:
    last = lane.state.last_status
    kind = {"max_cycles": MaxCyclesError, "budget": BudgetError}.get(last.reason or "")
    details = {"lane": lane.id, "reason": last.reason}
    error = (kind or LaneFailedError)(last.error or "", last.code, details)
    error.lane = lane
    return error
