"""The Vercel AI SDK's UI message stream. One turn is one assistant message."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from olane import File, Lane
from olane.plugins.frontends import _requests
from olane.plugins.frontends._history import History
from olane.plugins.frontends._requests import RunRequest, ToolAnswer, WaitAnswer, decode
from olane.plugins.frontends._transcript import Transcript, UserMessage, answer_id
from olane.plugins.frontends._updates import (
    CallEnded,
    CallStarted,
    Cancelled,
    Completed,
    Failed,
    NewStep,
    OpenWait,
    Output,
    Retract,
    Text,
    Update,
    Waiting,
)

Json = dict[str, Any]
# The SDK sends an approval by itself only when every other call of the step has an output.
_SUSPENDED = {"waiting": True}


class _Approval(msgspec.Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    media_type: str | None = None
    tool_call_id: str = ""
    state: str = ""
    output: Any = None
    error_text: str = ""
    approval: _Approval | None = None


class _Message(msgspec.Struct):
    id: str
    role: str
    parts: list[_Part] = []


class _Body(msgspec.Struct, rename="camel"):
    id: str
    messages: list[msgspec.Raw]  # only the last turn's are decoded
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None


class AiSdk:
    """One exchange with a client."""

    headers = (("x-vercel-ai-ui-message-stream", "v1"),)
    last_line = b"data: [DONE]\n\n"

    def __init__(self, thread: str = "") -> None:
        self._continued: _Message | None = None  # the message that the client will add to
        self._transcript = Transcript("")
        self._steps_held = 0
        self._open_text: str | None = None

    # Reading

    def read(self, data: bytes) -> RunRequest:
        body = decode(data, _Body)
        message = None
        for raw in reversed(body.messages):
            each = decode(raw, _Message)
            if each.role == "user":
                message = _user_message(each)
                break
            if each.role == "assistant" and self._continued is None:
                self._continued = each
        parts = self._continued.parts if self._continued else []
        if_known: Literal["follow", "edit", "regenerate"] = "follow"
        names_the_message = message is not None and body.message_id == message.id
        key = ""
        if body.trigger == "regenerate-message":
            if_known = "regenerate"
            if body.message_id and not names_the_message:  # so it names the answer to replace
                key = _requests.checked_id("messageId", body.message_id)
        elif names_the_message:
            if_known = "edit"
        return RunRequest(
            thread=body.id,
            message=message,
            if_known=if_known,
            key=key,
            wait_answers=tuple(_wait_answers(parts)),
            tool_answers=tuple(_tool_answers(parts)),
        )

    # Streaming

    def begin(self, lane: Lane) -> Iterator[Json]:
        self._transcript = Transcript(answer_id(lane.id))
        yield {"type": "start", "messageId": self._transcript.id}
        if self._continued and self._continued.id == self._transcript.id:
            # The client keeps its earlier steps, and gets its last one again.
            self._steps_held = sum(part.type == "step-start" for part in self._continued.parts)

    def encode(self, update: Update) -> Iterator[Json]:
        transcript = self._transcript
        is_too_late = isinstance(update, CallStarted) and self._is_in_an_earlier_step(update.id)
        transcript.add(update)
        is_held = len(transcript.steps) < self._steps_held
        match update:
            case Waiting() | Completed() | Cancelled() | Failed():
                yield from self._close_text()
                yield from self._end(update)
            case _ if is_held or is_too_late:
                pass
            case NewStep() if len(transcript.steps) == self._steps_held:
                yield {"type": "reset-step"}
            case NewStep():
                yield from self._close_text()
                if len(transcript.steps) > 1:
                    yield {"type": "finish-step"}
                yield {"type": "start-step"}
            case Text():
                if self._open_text is None:
                    self._open_text = transcript.steps[-1].id
                    yield {"type": "text-start", "id": self._open_text}
                yield {"type": "text-delta", "id": self._open_text, "delta": update.text}
            case Retract():
                self._open_text = None
                yield {"type": "reset-step"}
            case Output():
                yield _output_part(update)
            case CallStarted():
                yield from self._close_text()
                yield _input_chunk(update, runs_on_server=True)
            case CallEnded():
                yield from _output_chunks(update)

    def _is_in_an_earlier_step(self, call_id: str) -> bool:
        """The client would take new arguments for such a call as a second call."""
        return self._transcript.step_of(call_id) is not self._transcript.steps[-1]

    def _close_text(self) -> Iterator[Json]:
        if self._open_text is not None:
            yield {"type": "text-end", "id": self._open_text}
            self._open_text = None

    def _end(self, end: Waiting | Completed | Cancelled | Failed) -> Iterator[Json]:
        if len(self._transcript.steps) < self._steps_held:
            yield {"type": "reset-step"}  # the client's last step broke off, and had no second try
        if isinstance(end, Waiting):
            yield from self._waits(end.waits)
        if self._transcript.steps:
            yield {"type": "finish-step"}
        match end:
            case Waiting():
                yield {"type": "finish", "finishReason": "tool-calls"}
            case Completed():
                yield {"type": "finish", "finishReason": "stop"}
            case Cancelled():
                yield {"type": "abort"}
            case Failed():
                yield {"type": "message-metadata", "messageMetadata": {"error": end.code}}
                yield {"type": "error", "errorText": end.message}

    def _waits(self, waits: tuple[OpenWait, ...]) -> Iterator[Json]:
        for call_id in _suspended_calls(self._transcript):
            yield from _output_chunks(CallEnded(call_id, _SUSPENDED))
        for wait in waits:
            if wait.kind != "approval":
                yield _input_chunk(wait.call, runs_on_server=False)
                continue
            if self._is_in_an_earlier_step(wait.call.id):  # where its arguments may be stale
                yield _input_chunk(wait.call, runs_on_server=True)
            approval = {"approvalId": wait.id, "toolCallId": wait.call.id}
            reason = {"reason": wait.message} if wait.message else {}
            yield {"type": "tool-approval-request", **approval, **reason}

    # History

    @staticmethod
    def messages(history: History) -> list[Json]:
        messages = []
        for each in history:
            if isinstance(each, UserMessage):
                parts = [*map(_file_part, each.files), {"type": "text", "text": each.text}]
                messages.append({"id": each.id, "role": "user", "parts": parts})
            elif each.steps:
                messages.append({"id": each.id, "role": "assistant", "parts": list(_parts(each))})
        return messages


def _suspended_calls(transcript: Transcript) -> list[str]:
    """Those around a call that waits, such as the one that started its sub-lane."""
    if not any(wait.kind == "approval" for wait in transcript.waits):
        return []
    settled = {*transcript.ends, *(wait.call.id for wait in transcript.waits)}
    return [call_id for call_id in transcript.steps[-1].calls if call_id not in settled]


def _user_message(message: _Message) -> UserMessage:
    texts = [part.text for part in message.parts if part.type == "text"]
    files = [_file(part) for part in message.parts if part.type == "file"]
    return _requests.user_message(message.id, texts, files)


def _file(part: _Part) -> File:
    header, _, encoded = part.url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise _requests.not_data()
    return _requests.uploaded_file(encoded, part.filename, part.media_type)


def _wait_answers(parts: list[_Part]) -> Iterator[WaitAnswer]:
    for part in parts:
        if part.state == "approval-responded" and part.approval:
            decision = {"approved": part.approval.approved, "reason": part.approval.reason}
            yield WaitAnswer(part.approval.id, decision)


def _tool_answers(parts: list[_Part]) -> Iterator[ToolAnswer]:
    for part in parts:
        if part.state == "output-available":
            yield ToolAnswer(part.tool_call_id, part.output)
        elif part.state == "output-error":
            yield ToolAnswer(part.tool_call_id, None, part.error_text)


def _input_chunk(call: CallStarted, *, runs_on_server: bool) -> Json:
    return {
        "type": "tool-input-available",
        "toolCallId": call.id,
        "toolName": call.name,
        "input": call.arguments,
        "providerExecuted": runs_on_server,
    }


def _output_chunks(end: CallEnded) -> Iterator[Json]:
    call = {"toolCallId": end.id}
    if end.denied_approval:
        approval = {"approvalId": end.denied_approval}
        yield {"type": "tool-approval-request", **approval, **call}
        yield {"type": "tool-approval-response", **approval, "approved": False}
        yield {"type": "tool-output-denied", **call}
    elif end.error is not None:
        yield {"type": "tool-output-error", **call, "errorText": end.error}
    else:
        yield {"type": "tool-output-available", **call, "output": end.output}


def _output_part(output: Output) -> Json:
    return {"type": "data-output", "id": "output", "data": output.value}


def _file_part(file: File) -> Json:
    url = f"data:{file.media_type};base64,{_requests.as_base64(file)}"
    return {"type": "file", "mediaType": file.media_type, "filename": file.name, "url": url}


def _parts(transcript: Transcript) -> Iterator[Json]:
    waits = {wait.call.id: wait for wait in transcript.waits}
    suspended = {name: CallEnded(name, _SUSPENDED) for name in _suspended_calls(transcript)}
    ends = transcript.ends | suspended
    for step in transcript.steps:
        yield {"type": "step-start"}
        if step.text:
            yield {"type": "text", "text": step.text, "state": "done"}
        for call in step.calls.values():
            wait = waits.get(call.id)
            yield {
                "type": f"tool-{call.name}",
                "toolCallId": call.id,
                "input": call.arguments,
                "providerExecuted": wait is None or wait.kind == "approval",
                **_tool_state(ends.get(call.id), wait),
            }
    if transcript.output:
        yield _output_part(transcript.output)


def _tool_state(end: CallEnded | None, wait: OpenWait | None) -> Json:
    if wait and wait.kind == "approval":
        return {"state": "approval-requested", "approval": {"id": wait.id}}
    if end is None:
        return {"state": "input-available"}
    if end.denied_approval:
        return {
            "state": "output-denied",
            "approval": {"id": end.denied_approval, "approved": False},
        }
    if end.error is not None:
        return {"state": "output-error", "errorText": end.error}
    return {"state": "output-available", "output": end.output}
