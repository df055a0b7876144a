"""A lane's three budgets: cycles, tokens and time."""

import asyncio
import time
from collections.abc import Callable

from olane._journal.state import LaneState
from olane._values.errors import ErrorCode
from olane._values.status import LaneStatus
from olane.records import Status


class Budgets:
    """Ends a lane, through `stop`, when one is used up."""

    def __init__(self, state: LaneState, stop: Callable[[Status], None]) -> None:
        self._state, self._start, self._stop = state, state.start, stop
        self._since: float | None = None
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def running_ms(self) -> int:
        so_far = time.monotonic() - self._since if self._since else 0
        return self._state.running_ms + int(so_far * 1000)

    def start_clock(self) -> None:
        self._since = time.monotonic()
        if allowed := self._start.time_budget_ms:
            left = (allowed - self._state.running_ms) / 1000
            self._deadline = asyncio.get_running_loop().call_later(left, self._out_of_time)

    def stop_clock(self) -> None:
        if self._deadline:
            self._deadline.cancel()

    def check(self) -> None:
        """Before each cycle."""
        start, state = self._start, self._state
        if start.token_budget and (used := state.usage.total_tokens) >= start.token_budget:
            self._fail(
                "budget", f"used {used:,} tokens, and its token_budget is {start.token_budget:,}"
            )
        if start.time_budget_ms and self.running_ms >= start.time_budget_ms:
            self._out_of_time()
        if len(state.steps) >= start.max_cycles:
            self._fail(
                "max_cycles",
                f"reached max iterations ({start.max_cycles} cycles). Raise max_cycles",
            )

    def _out_of_time(self) -> None:
        seconds = (self._start.time_budget_ms or 0) / 1000
        self._fail("budget", f"ran for its whole time_budget of {seconds:g} s", ErrorCode.TIMEOUT)

    def _fail(self, reason: str, what: str, code: ErrorCode = ErrorCode.INVALID_STATE) -> None:
        self._stop(Status(LaneStatus.FAILED, reason, f"The lane {what}.", int(code)))
