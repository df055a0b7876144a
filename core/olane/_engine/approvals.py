"""Policies and approvals. A call runs only with the values that its approver saw."""

from typing import TYPE_CHECKING, Any, NoReturn

from attrs import evolve, frozen
from msgspec.structs import replace

from olane._engine.call_request import CallRequest
from olane._engine.waits import last_wait, new_wait
from olane._nodes.arguments import BoundCall, bind, final_values, without_secret_defaults
from olane._nodes.policy import needs_approval
from olane._nodes.registry import Target
from olane._schema.json import digest, load_payload, to_json
from olane._values.errors import ErrorCode, OlaneError
from olane._values.secrets import redacted_message
from olane.records import Attempt, Wait

if TYPE_CHECKING:
    from olane._engine.runner import Runner

_ABSENT = object()


@frozen
class _Proposal:
    """A call, with its final values as policies see them and as a person is shown them."""

    call: BoundCall
    values: Any
    shown: Any

    @classmethod
    async def of(cls, call: BoundCall) -> "_Proposal":
        values = await final_values(call)
        return cls(call, values, without_secret_defaults(values, call.values))


async def authorize(
    runner: "Runner", request: CallRequest, target: Target, call: BoundCall
) -> BoundCall:
    """The call as it may run. Raises if it is denied, and suspends if a person must be asked."""
    earlier = last_wait(runner.state, "approval", request.key)
    if not (earlier or runner.services.policies or call.tool.requires_approval):
        return call
    asked = digest(call.address, call.tool.name, to_json(call.values))
    wait = earlier if earlier and earlier.id.endswith(asked) else None
    signal = runner.signals.get(wait.id) if wait else None
    proposal = await _Proposal.of(call)

    def ask(proposal: _Proposal, note: str = "") -> NoReturn:
        new = _approval_wait(runner, request.key, proposal, asked, note)
        runner.calls.suspend(new, request.may_suspend)

    if wait is None or signal is None:
        asks = await _ask_policies(runner, proposal)
        if wait:
            runner.calls.suspend(wait, request.may_suspend)
        if asks or earlier:
            ask(proposal)
        return call

    answer = load_payload(signal.value)
    if answer.get("approved") is not True:
        reason = f" The reason given: {answer['reason']}" if answer.get("reason") else ""
        message = f"{call.tool.name}() was not approved, and did not run.{reason}"
        raise OlaneError(message, ErrorCode.NOT_AUTHORIZED)
    seen = load_payload(wait.arguments)
    target = evolve(target, path_params={})  # those were shown, and can be edited, like the rest
    if "arguments" in answer:
        try:
            edited = bind(target, answer["arguments"])
        except OlaneError as error:
            ask(proposal, f"The edited arguments were refused. {redacted_message(error)}")
        proposal = await _Proposal.of(edited)
        is_as_seen = _was_seen(proposal.shown, answer["arguments"], seen)
    elif wait.schema is None:
        is_as_seen = True  # version 1 showed the arguments as they were sent, which `asked` covers
    else:
        proposal = await _as_seen(target, proposal, seen)
        is_as_seen = proposal.shown == seen
    await _ask_policies(runner, proposal)
    if not is_as_seen:
        ask(proposal, "The tool would get other values than those that were approved.")
    return proposal.call


async def _ask_policies(runner: "Runner", proposal: _Proposal) -> bool:
    return await needs_approval(
        runner.services.policies, proposal.call, proposal.values, runner.lane, runner.deps
    )


def _approval_wait(runner: "Runner", key: str, proposal: _Proposal, asked: str, note: str) -> Wait:
    call = proposal.call
    are_objects = isinstance(proposal.shown, dict) and isinstance(call.values, dict)
    defaults = [name for name in proposal.shown if name not in call.values] if are_objects else []
    return new_wait(
        runner.state,
        "approval",
        key,
        asked,
        address=call.address,
        method=call.tool.name,
        arguments=to_json(proposal.shown),
        question=note,
        schema=call.tool.signature.parameters.text,
        defaults=tuple(defaults),
    )


async def _as_seen(target: Target, proposal: _Proposal, seen: Any) -> _Proposal:
    """Put the approved values back, where a default has changed or an edit has been confirmed."""
    sent = proposal.call.values
    if proposal.shown == seen or not (isinstance(seen, dict) and isinstance(sent, dict)):
        return proposal
    values = {name: value for name, value in sent.items() if name in seen}
    values |= {name: v for name, v in seen.items() if proposal.shown.get(name, _ABSENT) != v}
    try:
        restored = await _Proposal.of(bind(target, values))
    except OlaneError:
        return proposal
    return restored if restored.shown == seen else proposal


def _was_seen(final: Any, typed: Any, shown: Any) -> bool:
    """Whether each final value is one that the approver typed, or else left as it was shown."""
    if not (isinstance(final, dict) and isinstance(typed, dict)):
        return bool(final == typed)
    shown = shown if isinstance(shown, dict) else {}
    for name, value in final.items():
        if name in typed:
            if not _was_seen(value, typed[name], shown.get(name)):
                return False
        elif value != shown.get(name, _ABSENT):
            return False
    return True


def as_approved(
    attempt: Attempt, asked: BoundCall, approved: BoundCall, runner: "Runner"
) -> Attempt:
    """The record of a call's start, with both forms of its arguments if a person edited them."""
    if approved is asked or approved.values == asked.values:
        return attempt
    waits = runner.state.waits_of(attempt.call, "approval")
    answers = (runner.signals[wait.id].value for wait in waits if wait.id in runner.signals)
    was_edited = any("arguments" in load_payload(answer) for answer in answers)
    requested = attempt.arguments if was_edited else None
    return replace(attempt, arguments=to_json(approved.values), requested=requested)
