"""A lane's budgets: cycles, tokens, dollars and time."""

import asyncio
from collections.abc import Callable

from attrs import frozen

from olane._journal.state import LaneState
from olane._values.errors import ErrorCode
from olane._values.money import dollars_text, to_nanodollars
from olane.records import LaneStatus, Start, Status


@frozen
class SharedBudget:
    """A kind of budget that a lane's whole family draws on."""

    option: str
    limit: Callable[[Start], int | None]
    used: Callable[[LaneState], int]

    def left(self, state: LaneState) -> int | None:
        limit = self.limit(state.start)
        return None if limit is None else limit - self.used(state)


TOKENS = SharedBudget(
    "token_budget", lambda start: start.token_budget, lambda state: state.usage.total_tokens
)
DOLLARS = SharedBudget(  # counted in nanodollars
    "cost_budget",
    lambda start: to_nanodollars(start.cost_budget) if start.cost_budget else None,
    lambda state: state.spending.nanodollars,
)


class Budgets:
    def __init__(self, state: LaneState) -> None:
        self._state = state
        self._start = state.start
        self._loop = asyncio.get_running_loop()
        self._since: float | None = None
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def running_ms(self) -> int:
        so_far = 0 if self._since is None else self._loop.time() - self._since
        return self._state.running_ms + int(so_far * 1000)

    def start_clock(self, stop: Callable[[Status], None]) -> None:
        self._since = self._loop.time()
        if allowed := self._start.time_budget_ms:
            left = (allowed - self._state.running_ms) / 1000
            self._deadline = self._loop.call_later(left, stop, self._out_of_time())

    def stop_clock(self) -> None:
        if self._deadline:
            self._deadline.cancel()

    def used_up(self) -> Status | None:
        """How the lane ends, if it may not begin another cycle."""
        start = self._start
        state = self._state
        if start.token_budget and (used := state.usage.total_tokens) >= start.token_budget:
            allowed = f"its token_budget is {start.token_budget:,}"
            return _failure("budget", f"used {used:,} tokens, and {allowed}.")
        if start.cost_budget and (why := self._why_out_of_money()):
            return _failure("budget", why)
        if start.time_budget_ms and self.running_ms >= start.time_budget_ms:
            return self._out_of_time()
        if len(state.steps) >= start.max_cycles:
            return self._out_of_cycles()
        return None

    def _why_out_of_money(self) -> str | None:
        spending = self._state.spending
        if request := spending.unknown_price:
            return (
                f"cannot keep to its cost_budget, since it does not know what {request} "
                "cost. That reported no tokens, or used something that has no price."
            )
        if (DOLLARS.left(self._state) or 0) > 0:
            return None
        spent = dollars_text(spending.nanodollars)
        return f"spent ${spent}, and its cost_budget is ${self._start.cost_budget}."

    def shared(self) -> list[SharedBudget]:
        """Those that its parent and its parent's other sub-lanes may draw on too."""
        start = self._start
        return [each for each in (TOKENS, DOLLARS) if start.parent and each.limit(start)]

    def _out_of_cycles(self) -> Status:
        used = self._start.max_cycles
        in_its_thread = ", thread=lane.thread" if self._start.thread else ""
        return _failure(
            "max_cycles",
            f"reached max iterations ({used} cycles). To allow more, give the node or the run "
            f"max_cycles={used * 3} (--max-cycles {used * 3}). To go on from here: "
            f"await lane.fork(max_cycles={used * 3}{in_its_thread})",
        )

    def _out_of_time(self) -> Status:
        seconds = (self._start.time_budget_ms or 0) / 1000
        return _failure(
            "budget", f"ran for its whole time_budget of {seconds:g} s.", ErrorCode.TIMEOUT
        )


def _failure(reason: str, what: str, code: ErrorCode = ErrorCode.INVALID_STATE) -> Status:
    return Status(LaneStatus.FAILED, reason, f"The lane {what}", int(code))
