"""AG-UI. Each step of a turn is one assistant message, and each wait an interrupt."""

from collections.abc import Iterator
from typing import Any, Literal
from uuid import uuid4

import msgspec

from olane import File, Lane
from olane.kit import to_json
from olane.plugins.frontends import _requests
from olane.plugins.frontends._history import History
from olane.plugins.frontends._requests import RunRequest, ToolAnswer, WaitAnswer, decode
from olane.plugins.frontends._transcript import Transcript, UserMessage, answer_id
from olane.plugins.frontends._updates import (
    CallEnded,
    CallStarted,
    Cancelled,
    CaughtUp,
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


class _Source(msgspec.Struct, rename="camel"):
    type: str
    value: str
    mime_type: str | None = None


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    source: _Source | None = None
    metadata: Any = None


class _Message(msgspec.Struct, rename="camel"):
    id: str
    role: str
    content: msgspec.Raw = msgspec.Raw(b'""')
    tool_call_id: str = ""
    error: str | None = None


class _Tool(msgspec.Struct):
    name: str


class _Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _Body(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[msgspec.Raw]  # only the last turn's are decoded
    tools: list[_Tool] | None = None
    resume: list[_Resume] | None = None
    forwarded_props: Any = None


class AgUi:
    """One exchange with a client."""

    headers: tuple[tuple[str, str], ...] = ()
    last_line = b""

    def __init__(self, thread: str = "") -> None:
        self._run = {"threadId": thread, "runId": str(uuid4())}
        self._earlier: list[msgspec.Raw] = []  # the client's messages, up to the user's last
        self._transcript = Transcript("")
        self._is_catching_up = False
        self._may_hold_output = False  # from a connection that dropped
        self._open_text: str | None = None

    # Reading

    def read(self, data: bytes) -> RunRequest:
        body = decode(data, _Body)
        self._run = {"threadId": body.thread_id, "runId": body.run_id}
        message = None
        later: list[_Message] = []
        for raw in reversed(body.messages):
            each = decode(raw, _Message)
            if each.role == "user":
                message = _user_message(each)
                break
            later.append(each)
        self._earlier = body.messages[: len(body.messages) - len(later)]
        self._is_catching_up = any(each.role in ("assistant", "tool") for each in later)
        answers = [
            WaitAnswer(each.interrupt_id, each.payload, each.status == "cancelled")
            for each in body.resume or ()
        ]
        # The protocol has no word for it, and a run without the answer can be a reconnect.
        props = body.forwarded_props
        regenerates = isinstance(props, dict) and props.get("regenerate") is True
        if_known: Literal["edit", "regenerate"] = "regenerate" if regenerates else "edit"
        return RunRequest(
            thread=body.thread_id,
            message=message,
            if_known="follow" if self._is_catching_up else if_known,
            key=_requests.checked_id("runId", body.run_id),
            wait_answers=tuple(answers),
            tool_answers=tuple(_tool_answer(each) for each in later if each.role == "tool"),
            tool_names=frozenset(tool.name for tool in body.tools or ()),
        )

    # Streaming

    def begin(self, lane: Lane) -> Iterator[Json]:
        self._transcript = Transcript(answer_id(lane.id))
        # Clients do not send their activity messages, so the request does not say.
        self._may_hold_output = bool(lane.state.start.output and lane.state.conversation)
        yield {"type": "RUN_STARTED", **self._run}

    def encode(self, update: Update) -> Iterator[Json]:
        transcript = self._transcript
        had_output = transcript.output is not None
        transcript.add(update)
        match update:
            case Waiting() | Completed() | Cancelled() | Failed():
                yield from self._close_text()
                yield from self._end(update)
            case CaughtUp() if self._is_catching_up:
                self._is_catching_up = False
                yield self._snapshot()
            case _ if self._is_catching_up:
                pass  # the client has some of this already, and text would be doubled
            case NewStep():
                yield from self._close_text()
            case Text():
                if self._open_text is None:
                    self._open_text = transcript.steps[-1].id
                    yield {"type": "TEXT_MESSAGE_START", "messageId": self._open_text}
                content = {"messageId": self._open_text, "delta": update.text}
                yield {"type": "TEXT_MESSAGE_CONTENT", **content}
            case Retract():
                if self._open_text is not None:
                    yield from self._close_text()
                    yield self._snapshot()
                if had_output:
                    yield self._output_event(None)
            case Output():
                yield self._output_event(update.value)
            case CallStarted():
                yield from self._close_text()
                yield from self._call_events(update)
            case CallEnded():
                result = _tool_message(update)
                yield {"type": "TOOL_CALL_RESULT", "messageId": result.pop("id"), **result}

    def _close_text(self) -> Iterator[Json]:
        if self._open_text is not None:
            yield {"type": "TEXT_MESSAGE_END", "messageId": self._open_text}
            self._open_text = None

    def _snapshot(self) -> Json:
        """The protocol's one way to take a message back is to send all the others.

        Those before this turn are the client's own, and only go back to it.
        """
        # In JSON a bare line break is only spacing, but it would end the event.
        earlier = [msgspec.Raw(bytes(raw).translate(None, b"\r\n")) for raw in self._earlier]
        return {"type": "MESSAGES_SNAPSHOT", "messages": [*earlier, *_messages(self._transcript)]}

    def _output_event(self, value: Any) -> Json:
        activity = {"activityType": "output", "content": {"output": value}}
        return {"type": "ACTIVITY_SNAPSHOT", "messageId": self._transcript.id, **activity}

    def _call_events(self, call: CallStarted) -> Iterator[Json]:
        named = {"toolCallId": call.id}
        parent = {"parentMessageId": self._transcript.step_of(call.id).id}
        yield {"type": "TOOL_CALL_START", **named, "toolCallName": call.name, **parent}
        yield {"type": "TOOL_CALL_ARGS", **named, "delta": to_json(call.arguments)}
        yield {"type": "TOOL_CALL_END", **named}

    def _end(self, end: Waiting | Completed | Cancelled | Failed) -> Iterator[Json]:
        if self._may_hold_output and isinstance(end, Cancelled | Failed):
            yield self._output_event(None)
        finished = {"type": "RUN_FINISHED", **self._run}
        match end:
            case Waiting():
                for wait in end.waits:
                    if wait.kind != "approval":
                        yield from self._call_events(wait.call)
                yield finished | {"outcome": _outcome(end.waits)}
            case Completed():
                result = {} if end.output is None else {"result": end.output}
                yield finished | {"outcome": {"type": "success"}, **result}
            case Cancelled():
                yield finished | {"outcome": {"type": "cancelled"}}
            case Failed():
                yield {"type": "RUN_ERROR", "message": end.message, "code": end.code}

    # History

    @staticmethod
    def messages(history: History) -> list[Json]:
        messages: list[Json] = []
        for each in history:
            if isinstance(each, UserMessage):
                parts = [{"type": "text", "text": each.text}, *map(_file_part, each.files)]
                content = parts if each.files else each.text
                messages.append({"id": each.id, "role": "user", "content": content})
                continue
            messages += _messages(each)
            if each.output:
                activity = {"activityType": "output", "content": {"output": each.output.value}}
                messages.append({"id": each.id, "role": "activity", **activity})
        return messages


def _user_message(message: _Message) -> UserMessage:
    content = _content(message)
    if isinstance(content, str):
        return _requests.user_message(message.id, [content], [])
    texts = [part.text for part in content if part.type == "text"]
    files = [_file(part) for part in content if part.type != "text"]
    return _requests.user_message(message.id, texts, files)


def _content(message: _Message) -> str | list[_Part]:
    form: Any = str | list[_Part]
    content: str | list[_Part] = decode(message.content, form)
    return content


def _file(part: _Part) -> File:
    if part.source is None or part.source.type != "data":
        raise _requests.not_data()
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    return _requests.uploaded_file(part.source.value, name, part.source.mime_type)


def _tool_answer(message: _Message) -> ToolAnswer:
    content = _content(message)
    if not isinstance(content, str):
        content = "\n".join(part.text for part in content if part.type == "text")
    return ToolAnswer(message.tool_call_id, content, message.error)


def _file_part(file: File) -> Json:
    kind = file.media_type.partition("/")[0]
    return {
        "type": kind if kind in ("image", "audio", "video") else "document",
        "source": {"type": "data", "value": _requests.as_base64(file), "mimeType": file.media_type},
        "metadata": {"filename": file.name},
    }


def _messages(transcript: Transcript) -> Iterator[Json]:
    for step in transcript.steps:
        message: Json = {"id": step.id, "role": "assistant"}
        if step.text:
            message["content"] = step.text
        if step.calls:
            message["toolCalls"] = [_tool_call(call) for call in step.calls.values()]
        if step.text or step.calls:
            yield message
        for call_id in step.calls:
            if call_id in transcript.ends:
                yield _tool_message(transcript.ends[call_id])


def _tool_call(call: CallStarted) -> Json:
    function = {"name": call.name, "arguments": to_json(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _tool_message(end: CallEnded) -> Json:
    """A result's event has no field for an error, so that goes in its metadata."""
    message = {"id": f"{end.id}:result", "role": "tool", "toolCallId": end.id}
    if end.error is not None:
        error = "denied" if end.denied_approval else "failed"
        return message | {"content": end.error, "metadata": {"error": error}}
    return message | {"content": end.output if isinstance(end.output, str) else to_json(end.output)}


def _outcome(waits: tuple[OpenWait, ...]) -> Json:
    interrupts = [_interrupt(wait) for wait in waits if wait.kind != "client_tool"]
    if interrupts:
        return {"type": "interrupt", "interrupts": interrupts}
    return {"type": "success", "pendingToolCallIds": [wait.call.id for wait in waits]}


def _interrupt(wait: OpenWait) -> Json:
    interrupt: Json = {"id": wait.id, "toolCallId": wait.call.id}
    if wait.message:
        interrupt["message"] = wait.message
    if wait.kind == "question":
        return interrupt | {"reason": "input_required", "responseSchema": {"type": "string"}}
    fields = {
        "approved": {"type": "boolean"},
        "reason": {"type": "string"},
        "editedArgs": {"type": "object"},
    }
    return interrupt | {
        "reason": "tool_call",
        "responseSchema": {"type": "object", "properties": fields, "required": ["approved"]},
        "metadata": {
            "tool": wait.call.name,
            "arguments": wait.call.arguments,
            "parameters": wait.schema,
        },
    }
