"""A lane's statuses, and the one table of moves between them."""

from enum import StrEnum
from types import MappingProxyType


class LaneStatus(StrEnum):
    PENDING = "pending"
    PREFLIGHT = "preflight"
    RUNNING = "running"
    WAITING = "waiting"
    POSTFLIGHT = "postflight"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    def __init__(self, value: str) -> None:
        self.ended = value in ("completed", "failed", "cancelled")


_S = LaneStatus
# A lane that loses its owner goes back to pending, so every start passes through preflight.
TRANSITIONS = MappingProxyType(
    {
        _S.PENDING: (_S.PREFLIGHT, _S.FAILED, _S.CANCELLED),
        _S.PREFLIGHT: (_S.RUNNING, _S.PENDING, _S.FAILED, _S.CANCELLED),
        _S.RUNNING: (_S.POSTFLIGHT, _S.WAITING, _S.PENDING, _S.FAILED, _S.CANCELLED),
        _S.WAITING: (_S.PENDING,),
        _S.POSTFLIGHT: (_S.COMPLETED,),
        _S.COMPLETED: (),
        _S.FAILED: (),
        _S.CANCELLED: (),
    }
)
