"""The tokens that a run has paid for and not yet recorded."""

from collections.abc import Callable

from msgspec.structs import astuple

from olane._values.model import Delta
from olane.records import NO_USAGE, Spent, Usage


class Request:
    """One request to a model, whose `emit` notes how many tokens it has cost so far."""

    __slots__ = ("_emit", "usage")

    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self._emit = emit
        self.usage = NO_USAGE

    def emit(self, delta: Delta) -> None:
        if delta.usage is None:
            self._emit(delta)
        else:
            self.usage = delta.usage


def settle(requests: list[Request], recorded: Usage = NO_USAGE) -> Spent | None:
    """Empty the list. Returns what its requests cost beyond the usage that is being recorded."""
    if len(requests) == 1 and requests[0].usage is recorded:
        requests.clear()
        return None
    paid = sum((each.usage for each in requests if _is_sound(each.usage)), NO_USAGE)
    requests.clear()
    if not _is_sound(recorded) or paid.total_tokens <= recorded.total_tokens:
        return None
    pairs = zip(astuple(paid), astuple(recorded), strict=True)
    return Spent(Usage(*(max(0, total - known) for total, known in pairs)))


def _is_sound(usage: Usage) -> bool:
    return type(usage) is Usage and all(type(count) is int for count in astuple(usage))
