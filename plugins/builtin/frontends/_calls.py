"""What a browser is shown of a lane's calls. Errors, and the calls that code makes, stay here."""

from typing import Any

from olane.kit import CAPABILITIES, CallState, LaneState, load_payload
from olane.plugins.frontends._updates import CallEnded, CallStarted, OpenWait
from olane.records import Result, Wait

QUESTION_TOOL = "ask_user"
_ANSWER_TOOL = "final_answer"


def call_id(state: LaneState, key: str) -> str:
    """A model's own ids repeat from lane to lane."""
    return f"{state.start.id}:{key}"


def parsed(arguments: str) -> Any:
    try:
        return load_payload(arguments)
    except ValueError:  # a model can send anything
        return arguments


def is_client_tool(state: LaneState, call: CallState) -> bool:
    return any(spec.name == call.name for spec in state.start.client_tools)


def is_shown(state: LaneState, call: CallState) -> bool:
    if call.request:
        return not (state.start.output and call.name == _ANSWER_TOOL)
    return bool(state.waits_of(call.key, "approval"))


def call_of_wait(state: LaneState, wait: Wait) -> CallStarted:
    """A question stands as a call too. For an approval, these are the values that the tool gets."""
    shown_id = call_id(state, wait.key)
    if wait.kind == "answer":
        return CallStarted(shown_id, QUESTION_TOOL, {"question": wait.question})
    return CallStarted(shown_id, wait.method, parsed(wait.arguments))


def open_wait(state: LaneState, wait: Wait) -> OpenWait:
    call = call_of_wait(state, wait)
    if wait.kind == "answer":
        return OpenWait("question", wait.id, call, wait.question)
    if wait.kind == "result":
        return OpenWait("client_tool", wait.id, call)
    # Its own note can quote the error of a validator.
    message = "The arguments changed or were refused. Check them again." if wait.question else ""
    return OpenWait("approval", wait.id, call, message, load_payload(wait.schema))


def end_of_call(state: LaneState, result: Result) -> CallEnded:
    call = state.calls[result.call]
    shown_id = call_id(state, call.key)
    if result.error is None:
        output = load_payload(result.value) if _has_a_public_result(state, call) else None
        return CallEnded(shown_id, output)
    if denied := _denied_approval(state, call.key):
        return CallEnded(shown_id, error="The call was not approved.", denied_approval=denied.id)
    if result.cut_short:
        return unfinished(shown_id)
    return CallEnded(shown_id, error="The call failed.")


def unfinished(shown_id: str) -> CallEnded:
    return CallEnded(shown_id, error="The turn ended before this call did.")


def _has_a_public_result(state: LaneState, call: CallState) -> bool:
    """Capabilities and sub-lanes report to the model, with catalogues, traces and errors."""
    attempt = call.attempt
    if attempt is None or is_client_tool(state, call):
        return True
    return attempt.address != CAPABILITIES and attempt.method != "intent"


def _denied_approval(state: LaneState, key: str) -> Wait | None:
    for wait in state.waits_of(key, "approval"):
        signal = state.signals.get(wait.id)
        answer = parsed(signal.value) if signal else None
        if isinstance(answer, dict) and answer.get("approved") is False:
            return wait
    return None
