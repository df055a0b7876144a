"""What to do about a call whose fate is in question. These are pure functions of a lane's state.

A verdict is a `Result` to record, a `Wait` for a person to say how the call went, or None to run
the call again.
"""

from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

from attrs import frozen

from olane._engine.waits import new_wait
from olane._journal.keys import outer_key, outer_keys
from olane._journal.state import LaneState
from olane._journal.steps import CallState
from olane._schema.json import load_payload, to_json, to_jsonable
from olane._values.errors import ErrorCode, OlaneError, UnknownOutcomeError
from olane._values.secrets import redacted_message, without_secrets
from olane.records import Attempt, InnerCall, Json, Record, Result, Status, Wait

Verdict: TypeAlias = Result | Wait | None

# Errors that say nothing of an earlier try: the tool was not reached, or it raised unawares.
_INCONCLUSIVE = (
    ErrorCode.UNKNOWN,
    ErrorCode.NOT_FOUND,
    ErrorCode.FAILED_TO_DIAL_TARGET,
    ErrorCode.CONNECTION_LIMIT_REACHED,
    ErrorCode.SEND_FAILED,
    ErrorCode.TIMEOUT,
    ErrorCode.INTERNAL_ERROR,
)


@frozen
class Failure:
    """One try of a call that ended in an error."""

    error: OlaneError
    starts_before: int
    was_interrupted: bool  # whether an earlier try may have taken effect
    has_own_effects: bool
    is_a_workflow: bool


def after_restart(state: LaneState, key: str, *, is_repeatable: bool, may_suspend: bool) -> Verdict:
    """For a call that has an attempt and no result."""
    call = state.calls[key]
    assert call.attempt
    if call.outcome_wait:
        return _what_a_person_said(state, call.outcome_wait)
    if call.attempt.repeatable and is_repeatable:
        return None
    if not may_suspend and _is_inside_a_retry(state, key):
        return None
    if state.start.fork_of and not call.interrupted:
        return _outcome_wait(state, call, "It started before this fork, and left no result.")
    return _outcome_wait(state, call, "Its host stopped while it ran.")


def _what_a_person_said(state: LaneState, wait: Wait) -> Verdict:
    if wait.id not in state.signals:
        return wait
    answer = load_payload(state.signals[wait.id].value)
    if "result" in answer:
        return Result(wait.key, to_json(answer["result"]))
    if "failed" in answer:
        return Result(wait.key, error=answer["failed"], code=int(ErrorCode.UNKNOWN))
    return None


def _is_inside_a_retry(state: LaneState, key: str) -> bool:
    """Only a person makes a side effect run again, and that covers one more try of those inside."""
    for each in outer_keys(key):
        outer = state.calls.get(each)
        if outer and outer.attempt and not outer.attempt.repeatable:
            return outer.last_start > state.calls[key].last_start
    return False


def after_failure(state: LaneState, key: str, failure: Failure, deps: Any) -> Verdict:
    message = redacted_message(failure.error, deps) or failure.error.code.name
    if not outcome_is_unknown(state, key, failure):
        return error_result(key, failure.error, deps)
    call = state.calls[key]
    assert call.attempt
    if call.starts == failure.starts_before:
        return _outcome_wait(state, call, f"It had started, and cannot run again. {message}")
    if call.attempt.repeatable and not failure.was_interrupted:
        return None
    return _outcome_wait(state, call, message)


def outcome_is_unknown(state: LaneState, key: str, failure: Failure) -> bool:
    """Whether a failed call may have had an effect that its error does not own up to."""
    call = state.calls.get(key)
    if not (call and call.attempt):
        return False
    if has_an_unsettled_call(state, key):
        return True
    inner_effects = list(_effects_inside(state, call.key))
    error = failure.error
    is_lost = isinstance(error, UnknownOutcomeError)
    was_refused = call.starts == failure.starts_before
    if is_lost or was_refused:
        return not call.attempt.read_only or bool(inner_effects)
    # A workflow has no timeout, so that is only the error of one of its calls.
    if error.code is ErrorCode.TIMEOUT and inner_effects and not failure.is_a_workflow:
        return True
    return failure.was_interrupted and failure.has_own_effects and error.code in _INCONCLUSIVE


def has_an_unsettled_call(state: LaneState, key: str) -> bool:
    """What a person has said of a call covers all the calls inside it."""
    for inner_key in state.inner_calls.get(key, ()):
        inner = state.calls.get(inner_key)
        if inner and inner.result:
            continue
        has_started = inner and inner.attempt and not inner.attempt.read_only
        if has_started or inner_key in state.open_spawns:
            return True
        if has_an_unsettled_call(state, inner_key):
            return True
    return False


def _effects_inside(state: LaneState, key: str) -> Iterator[CallState]:
    for inner_key in state.inner_calls.get(key, ()):
        inner = state.calls.get(inner_key)
        if inner and inner.attempt and not inner.attempt.read_only:
            yield inner
        yield from _effects_inside(state, inner_key)


def _outcome_wait(state: LaneState, call: CallState, why: str) -> Wait:
    attempt = call.attempt
    assert attempt
    return new_wait(
        state,
        "outcome",
        call.key,
        address=attempt.address,
        method=attempt.method,
        arguments=attempt.arguments,
        question=why,
    )


def error_result(key: str, error: OlaneError, deps: Any = None) -> Result:
    message = redacted_message(error, deps) or error.code.name
    return Result(key, error=message, code=int(error.code), details=_details(error, deps))


def _details(error: OlaneError, deps: Any) -> Json | None:
    if error.details is None:
        return None
    try:
        return to_json(without_secrets(to_jsonable(error.details), deps=deps))
    except (TypeError, ValueError):
        return None


def error_of(result: Result) -> OlaneError:
    return OlaneError(result.error or "", result.code, load_payload(result.details))


def difference(state: LaneState, asked: InnerCall, replayed: Collection[str]) -> str | None:
    """How a tool that runs again strays from what it did before, if it does.

    `replayed` has the keys that it has asked for so far in this run.
    """
    siblings = state.inner_calls.get(outer_key(asked.call), {})
    recorded = siblings.get(asked.call)
    if recorded is None:
        moved = _same_effect_elsewhere(state, asked, siblings.values(), replayed)
        if moved is None:
            return None
        return f"Call {asked.call} would repeat call {moved.call}, {_words(moved)}."
    if is_the_same(recorded, asked):
        return None
    if asked.call not in replayed and _may_be_shown_afresh(state, recorded, asked):
        return None
    was = f"Call {asked.call} was {_words(recorded)}"
    if _words(recorded) != _words(asked):
        return f"{was}, and is now {_words(asked)}."
    return f"{was}, and now has other {'arguments' if asked.action == 'use' else 'text'}."


def left_out(state: LaneState, key: str, replayed: Collection[str]) -> str | None:
    """A call that a tool was waiting for, if it has now returned without coming back to it.

    It may leave out those that are done, as an idempotent tool does that finds its work done.
    """
    for recorded in state.inner_calls.get(key, {}).values():
        if recorded.call not in replayed and _still_waits(state, recorded.call):
            return f"It returned without call {recorded.call}, {_words(recorded)}."
    return None


def made_in_its_place(recorded: InnerCall, asked: InnerCall) -> str:
    was = f"Call {recorded.call} was {_words(recorded)}"
    if _words(recorded) == _words(asked):
        return f"{was}, and now has other values, or is made by another task."
    return f"{was}, and {_words(asked)} now comes in its place."


def ended_without(recorded: InnerCall) -> str:
    return f"It ended without call {recorded.call}, {_words(recorded)}."


def _still_waits(state: LaneState, key: str) -> bool:
    call = state.calls.get(key)
    if call and call.result:
        return False
    if key in state.open_spawns:
        return key in state.waits_by_key
    if state.waits_of(key, "approval") and not (call and call.attempt):
        return state.inner_calls[outer_key(key)][key].action == "use"
    return any(_still_waits(state, inner) for inner in state.inner_calls.get(key, ()))


def is_the_same(recorded: InnerCall, asked: InnerCall) -> bool:
    if recorded.action == asked.action == "spawn" and not recorded.address:
        return True  # version 1 kept no more of it
    return _subject(recorded) == _subject(asked)


def _subject(inner: InnerCall) -> tuple[str, ...]:
    return inner.action, inner.address, inner.method, inner.digest


def _same_effect_elsewhere(
    state: LaneState, asked: InnerCall, siblings: Collection[InnerCall], replayed: Collection[str]
) -> InnerCall | None:
    """A call whose key has changed would otherwise look new, and run a second time."""
    if len(siblings) <= len(replayed):
        return None
    for recorded in siblings:
        if recorded.call not in replayed and _subject(recorded) == _subject(asked):
            made = state.calls.get(recorded.call)
            if asked.action == "spawn" or (made and made.attempt and not made.attempt.read_only):
                return recorded
    return None


def _may_be_shown_afresh(state: LaneState, recorded: InnerCall, asked: InnerCall) -> bool:
    """A call that only waited for its approval is put to a person again, but not for ever."""
    if asked.action != "use" or _words(recorded) != _words(asked) or asked.call in state.calls:
        return False
    return len(state.waits_of(asked.call, "approval")) == 1


def _words(inner: InnerCall) -> str:
    if inner.action == "use":
        return f"{inner.method}() at {inner.address}" if inner.method else inner.address
    if inner.action == "spawn":
        return f"a sub-lane at {inner.address}" if inner.address else "a sub-lane"
    return "a question" if inner.action == "ask" else f"call.{inner.action}()"


def unstarted(state: LaneState, key: str) -> Attempt | None:
    """For a call that ends without having reached a tool. Readers see a start for every end."""
    call = state.calls.get(key)
    if call and (call.attempt or call.unstarted):
        return None
    if call and call.request:
        spec = state.tools.get(call.name)
        address, method = (spec.address, spec.method) if spec else ("", "")
        return Attempt(key, address, method or call.name, call.arguments, reaches_tool=False)
    # The arguments are left out, since they may be the very reason why it was refused.
    inner = state.inner_calls.get(outer_key(key), {}).get(key)
    if inner:
        return Attempt(key, inner.address, inner.method or inner.action, "{}", reaches_tool=False)
    return Attempt(key, "", state.start.workflow or state.next, "{}", reaches_tool=False)


def answers_to_open_calls(state: LaneState, why: str) -> Iterator[Record]:
    for call in list(state.calls.values()):
        if call.result:
            continue
        if start := unstarted(state, call.key):
            yield start
        fate = "had started, so it may have taken effect" if call.starts else "did not run"
        code = int(ErrorCode.INVALID_STATE)
        yield Result(call.key, error=f"{why} It {fate}.", code=code, cut_short=True)


def last_records(state: LaneState, *statuses: Status) -> list[Record]:
    """An owner's last records. A lane that ends leaves no call without an answer."""
    last = statuses[-1]
    records: list[Record] = []
    if last.status.ended:
        records += answers_to_open_calls(state, last.error or "The lane finished first.")
    return records + [status for status in statuses if status.status is not state.status]
