"""A client's answers. Each can reach only a wait of the lane that the request is about."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException

from olane import ErrorCode, Lane, OlaneError
from olane.kit import to_json
from olane.plugins.frontends._access import Access
from olane.plugins.frontends._calls import call_id
from olane.plugins.frontends._requests import RunRequest, ToolAnswer, WaitAnswer
from olane.records import Wait

_BAD_VALUES = (ErrorCode.INVALID_PARAMETERS, ErrorCode.MISSING_PARAMETERS)


class _Decision(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """A field that is misspelt must not let the call run with its old arguments."""

    approved: bool
    reason: str | None = None
    edited_args: dict[str, Any] | None = None


async def give_answers(lane: Lane, request: RunRequest, access: Access, *, moves_on: bool) -> None:
    """If the request `moves_on` to a new message, that ends the waits which it has left open."""
    for answer in request.wait_answers:
        if moves_on and answer.is_cancelled:
            continue
        try:
            await _answer_wait(lane, answer, access)
        except OlaneError as error:
            # An AG-UI client must answer a wait that has gone before it may say anything else.
            may_be_stale = moves_on or answer.is_cancelled
            if not (may_be_stale and error.code is ErrorCode.INVALID_STATE):
                raise _refusal(error) from error
    if request.tool_answers and not moves_on:
        outputs = {answer.call_id: answer for answer in request.tool_answers}
        for owner, wait in await lane.open_waits():
            output = outputs.get(call_id(owner.state, wait.key))
            if output and wait.kind in ("result", "answer"):
                try:
                    await _answer_call(lane, wait, output, access)
                except OlaneError as error:
                    raise _refusal(error) from error


async def _answer_wait(lane: Lane, answer: WaitAnswer, access: Access) -> None:
    kind = answer.wait_id.partition(":")[0]
    if kind == "approval":
        await _decide(lane, answer, access)
    elif kind != "answer":
        raise OlaneError("No such wait.", ErrorCode.INVALID_STATE)
    elif not answer.is_cancelled:
        await lane.answer(_as_text(answer.value), answer.wait_id, by=access.by)
    elif any(wait.id == answer.wait_id for _, wait in await lane.open_waits()):
        await lane.cancel()  # a question cannot be refused


async def _decide(lane: Lane, answer: WaitAnswer, access: Access) -> None:
    if not access.may_approve:
        raise HTTPException(403, "You may not approve or deny calls.")
    if answer.is_cancelled:
        await lane.deny(answer.wait_id, by=access.by)
        return
    try:
        decision = msgspec.convert(answer.value, _Decision)
    except msgspec.ValidationError as error:
        message = f'An approval is answered like {{"approved": true}}: {error!s:.200}'
        raise HTTPException(400, message) from error
    if decision.approved:
        await lane.approve(answer.wait_id, by=access.by, arguments=decision.edited_args)
    else:
        await lane.deny(answer.wait_id, by=access.by, reason=decision.reason or "")


async def _answer_call(lane: Lane, wait: Wait, answer: ToolAnswer, access: Access) -> None:
    if wait.kind == "answer" and answer.error is not None:
        await lane.cancel()
    elif wait.kind == "answer":
        await lane.answer(_as_text(answer.output), wait.id, by=access.by)
    elif answer.error is not None:
        await lane.resolve(wait.id, failed=answer.error or True, by=access.by)
    else:
        await lane.resolve(wait.id, result=answer.output, by=access.by)


def _as_text(value: Any) -> str:
    if value is None:
        raise HTTPException(400, "The answer to a question is missing.")
    return value if isinstance(value, str) else to_json(value)


def _refusal(error: OlaneError) -> Exception:
    if error.code in _BAD_VALUES:
        return HTTPException(400, error.message)  # about the values that the client sent
    if error.code is ErrorCode.INVALID_STATE:
        return HTTPException(409, "Nothing is waiting for this answer, or it has had another.")
    return error
