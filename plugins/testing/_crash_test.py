"""Running a user's lane with its host dying at each point in turn."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from attrs import frozen

from olane import Lane, Node
from olane.kit import LaneOptions, workflow_intent
from olane.records import Wait
from olane.testing._crash_arguments import Application
from olane.testing._crash_run import (
    CheckFailedError,
    Run,
    RunFailedError,
    UnresolvedError,
)
from olane.testing._mortal_host import Point, ToolRun

State = TypeVar("State")
_HostOptions = Mapping[str, Any]


class CrashTestError(AssertionError):
    """`point` is where the host died, or None if it did not. `tool` is the one at fault, if any."""

    def __init__(self, message: str, point: str | None = None, tool: str | None = None) -> None:
        super().__init__(message)
        self.point = point
        self.tool = tool


@frozen
class CrashReport:
    """The points at which a host died.

    After those in `checked`, the lane ended and the check passed. Those in `unresolved` cut a side
    effect off half way, so the lane rightly waits for a person, and `answer` did not resolve it.
    """

    checked: tuple[str, ...]
    unresolved: tuple[str, ...]


async def crash_test(
    intent: str | None = None,
    *,
    setup: Callable[[], State | Awaitable[State]],
    nodes: Callable[[State], Node | Sequence[Node] | Awaitable[Node | Sequence[Node]]],
    check: Callable[[State, Lane], object],
    answer: Callable[[State, Lane, Wait], object] | None = None,
    host_options: Callable[[State], _HostOptions | Awaitable[_HostOptions]] | None = None,
    timeout: float = 30,
    **options: Unpack[LaneOptions],
) -> CrashReport:
    """Run a lane once for each point at which its host can die, and resume it on a new host.

    Raises `CrashTestError` at the first run that goes wrong.

    Args:
        intent: May be left out for a workflow, which `workflow` and `params` name.
        setup: Makes the state that outlasts a crash, such as a fake bank, afresh for each run.
        nodes: Makes each host's nodes from that state. The first one takes the intent.
        check: Asserts on the state and the lane, when the lane has ended.
        answer: May answer a wait, with the lane's methods. If it does not, an approval is given,
            and an unknown outcome is resolved with what really happened.
        host_options: Gives arguments for each `Host`, such as `deps` and `plugins`.
        timeout: The seconds that one host may take.
        options: The lane's, such as `model` and `scope`.
    """
    __tracebackhide__ = True
    if intent is None:
        if not (name := options.get("workflow")):
            raise TypeError("crash_test needs an intent, or workflow=.")
        intent = workflow_intent(name, options.get("params"))
    application = Application(
        intent=intent,
        setup=setup,
        nodes=nodes,
        check=check,
        answer=answer,
        host_options=host_options,
        timeout=timeout,
        options={**options, "id": options.get("id") or "crash-test"},
    )
    undisturbed = Run(application)
    try:
        await undisturbed.make()
    except RunFailedError as failure:
        raise _error_without_a_crash(undisturbed, failure) from failure.__cause__
    checked = []
    unresolved = []
    # Tools first, since a point in a tool says more to its author than the number of a write.
    for point in sorted(undisturbed.points, key=lambda point: point.call is None):
        run = Run(application, point)
        try:
            await run.make()
        except UnresolvedError:
            unresolved.append(str(point))
        except RunFailedError as failure:
            raise await _error_after(point, application, run, failure) from failure.__cause__
        except Exception as error:
            error.add_note(f"In crash_test, in the run whose host dies {point}.")
            raise
        else:
            if run.has_crashed:  # with calls side by side, a run may not come to its point
                checked.append(str(point))
    return CrashReport(tuple(checked), tuple(unresolved))


def _error_without_a_crash(run: Run, failure: RunFailedError) -> CrashTestError:
    lines = ["It goes wrong even with no crash.", str(failure)]
    tool = failure.tool
    if isinstance(failure, CheckFailedError) and (repeated := run.repeated()):
        tool = repeated[0].tool.name if len(repeated) == 1 else None
        lines.append(f"After a wait, these ran again from the top: {_with_flags(repeated)}.")
    return CrashTestError("\n".join(lines), None, tool)


async def _error_after(
    point: Point, application: Application, run: Run, failure: RunFailedError
) -> CrashTestError:
    if not (run.has_crashed and await _passes(Run(application))):
        message = f"It goes wrong with no crash, though the first run did not.\n{failure}"
        advice = "`setup` must make all the state anew, and the model must keep none."
        return CrashTestError(f"{message}\n{advice}")
    lines = [f"The host died {point}.", str(failure)]
    tool = failure.tool
    if isinstance(failure, CheckFailedError):
        repeated = run.repeated()
        if culprit := await _culprit(point, application, repeated):
            tool = culprit.tool.name
            lines.insert(0, _accusation(culprit))
        elif repeated:
            lines.append(f"No one repeat explains it. These ran again: {_with_flags(repeated)}.")
        else:
            lines.append("No tool ran again. Look for state that only the dead host had.")
    return CrashTestError("\n".join(lines), str(point), tool)


async def _passes(run: Run) -> bool:
    try:
        await run.make()
    except (RunFailedError, UnresolvedError):
        return False
    return True


async def _culprit(
    point: Point, application: Application, repeated: Sequence[ToolRun]
) -> ToolRun | None:
    """The call without whose repeat the same crash does no harm."""
    for suspect in repeated:
        if await _passes(Run(application, point, spared={suspect.call: suspect.value})):
            return suspect
    # One that was cut off has work left, so the check may fail without its repeat too.
    was_cut_off = (each for each in repeated if not (each.has_returned or each.error))
    return next((each for each in was_cut_off if each.call == point.call), None)


def _accusation(culprit: ToolRun) -> str:
    name = culprit.tool.name
    if not culprit.tool.repeatable:
        return f"{name}() was retried by `answer`, and running it again does harm."
    if culprit.tool.workflow:
        return (
            f"{name}() is a workflow, and running it again does harm. "
            "Move what it does by itself into a tool, and call that with call.tool."
        )
    advice = "Remove the flag, or make it safe to repeat under call.idempotency_key."
    if culprit.tool.read_only:
        advice = "Remove the flag, or make its change through call.use."
    return f"{name}() is marked {_flag(culprit)}, but running it again does harm. {advice}"


def _flag(run: ToolRun) -> str:
    if run.tool.workflow:
        return "a workflow"
    return "read_only" if run.tool.read_only else "idempotent" if run.tool.idempotent else "no flag"


def _with_flags(runs: Sequence[ToolRun]) -> str:
    return ", ".join(f"{each.tool.name}() ({_flag(each)})" for each in runs)
