"""A lane's three budgets: cycles, tokens and time."""

import asyncio
import time
from collections.abc import Callable

from olane._journal.state import LaneState
from olane._values.errors import ErrorCode
from olane._values.status import LaneStatus
from olane.records import Status


class Budgets:
    def __init__(self, state: LaneState) -> None:
        self._state, self._start = state, state.start
        self._since: float | None = None
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def running_ms(self) -> int:
        so_far = time.monotonic() - self._since if self._since else 0
        return self._state.running_ms + int(so_far * 1000)

    def start_clock(self, stop: Callable[[Status], None]) -> None:
        self._since = time.monotonic()
        if allowed := self._start.time_budget_ms:
            left = (allowed - self._state.running_ms) / 1000
            self._deadline = asyncio.get_running_loop().call_later(left, stop, self._out_of_time())

    def stop_clock(self) -> None:
        if self._deadline:
            self._deadline.cancel()

    def used_up(self) -> Status | None:
        """How the lane ends, if it may not begin another cycle."""
        start, state = self._start, self._state
        if start.token_budget and (used := state.usage.total_tokens) >= start.token_budget:
            allowed = f"its token_budget is {start.token_budget:,}"
            return _failure("budget", f"used {used:,} tokens, and {allowed}")
        if start.time_budget_ms and self.running_ms >= start.time_budget_ms:
            return self._out_of_time()
        if len(state.steps) >= start.max_cycles:
            what = f"reached max iterations ({start.max_cycles} cycles). Raise max_cycles"
            return _failure("max_cycles", what)
        return None

    def _out_of_time(self) -> Status:
        seconds = (self._start.time_budget_ms or 0) / 1000
        return _failure(
            "budget", f"ran for its whole time_budget of {seconds:g} s", ErrorCode.TIMEOUT
        )


def _failure(reason: str, what: str, code: ErrorCode = ErrorCode.INVALID_STATE) -> Status:
    return Status(LaneStatus.FAILED, reason, f"The lane {what}.", int(code))
