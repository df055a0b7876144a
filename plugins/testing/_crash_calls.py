"""What the failed calls of a crash test's run say of the test itself."""

from collections.abc import Sequence

from olane import ErrorCode, Host
from olane.kit import CallState, LaneQuery
from olane.testing._mortal_host import ToolRun

_ENGINE_SAYS_IT_CANNOT_WAIT = "inside a tool that is not safe to run again"
_BUGS = (AttributeError, NameError, TypeError)
_MOST_SHOWN = 5


async def calls_of(host: Host) -> list[CallState]:
    """Those of all its lanes."""
    calls: list[CallState] = []
    for info in reversed(await host.store.lanes(LaneQuery())):
        calls += (await host.lanes.replay(info.id)).state.calls.values()
    return calls


def why_untested(calls: Sequence[CallState], runs: Sequence[ToolRun]) -> str | None:
    """Why a check that passes proves nothing. A denial and a tool's own refusal are outcomes."""
    if not calls:
        return "The model called no tool, so nothing was tested."
    started = {call.name for call in calls if call.starts}
    for call in calls:
        if not (call.result and call.result.error):
            continue
        was_denied = call.result.code == ErrorCode.NOT_AUTHORIZED
        if call.request and not (was_denied or call.name in started):
            return f"{call.name}() never ran, so it was not tested. Correct the model's call."
    for run in runs:
        if run.error and _ENGINE_SAYS_IT_CANNOT_WAIT in str(run.error):
            return f"{run.tool.name}() stopped at its wait, so the rest of it was not tested."
        if run.error and isinstance(run.error.__cause__, _BUGS):
            return f"{run.tool.name}() broke off, so the rest of it was not tested."
    return None


def failures(calls: Sequence[CallState], runs: Sequence[ToolRun]) -> list[str]:
    """A line for each error, which only the model has seen so far."""
    errors = (
        f"{f'{call.name}()' if call.name else f'The call {call.key}'} failed: {call.result.error}"
        for call in calls
        if call.result and call.result.error
    )
    lines = list(dict.fromkeys(errors))[:_MOST_SHOWN]
    if any(not run.has_deps and "'NoneType'" in str(run.error) for run in runs):
        lines.append('call.deps is None. To set it, give host_options=lambda state: {"deps": ...}.')
    return lines
