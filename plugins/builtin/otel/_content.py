"""Messages and values as the attributes of the GenAI conventions. A file is only described."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from olane import Answer, Conversation
from olane.kit import (
    FilesAside,
    LaneState,
    describe,
    escape_surrogates,
    from_json,
    is_text,
    redacted_message,
    result_text,
    to_json,
)
from olane.records import Attachment, Notice, Reply

_MOST_CHARACTERS = 16_000  # of one text: a collector drops a whole batch that is too large
_TEXT_FILE = "<file name="  # how the built-in template starts one
_FINISH_REASONS = {"cut": "length", "refused": "content_filter"}


def finish_reason(reply: Reply) -> str:
    if reply.stop == "end":
        return "tool_call" if reply.calls else "stop"
    return _FINISH_REASONS.get(reply.stop, reply.stop)


def value(given: Any) -> str:
    try:
        if isinstance(given, str):
            return clipped(given)
        with FilesAside(bytes_too=True):
            text = to_json(given)
        return clipped(to_json(_without_bytes(from_json(text))) if '"base64"' in text else text)
    except Exception as error:  # a value's own serialisers run here
        return redacted_message(error)


def _without_bytes(data: Any) -> Any:
    """A file that comes from or goes to another process is already JSON, with its bytes."""
    if isinstance(data, list):
        return [_without_bytes(item) for item in data]
    if not isinstance(data, dict):
        return data
    left_out = "base64" if "file" in data and "media_type" in data else None
    return {name: _without_bytes(item) for name, item in data.items() if name != left_out}


def clipped(text: str) -> str:
    return escape_surrogates(
        text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
    )


def exchange(lane: LaneState, answer: Any) -> dict[str, str]:
    start = lane.start
    asked = start.intent if start.params is None else value(from_json(start.params))
    found = {"gen_ai.input.messages": to_json([_from_the_user(asked, start.files)])}
    if answer is not None:
        message = {"role": "assistant", "parts": [_text(value(answer))], "finish_reason": "stop"}
        found["gen_ai.output.messages"] = to_json([message])
    return found


def request(lane: LaneState, conversation: Conversation) -> dict[str, str]:
    """Only what is new since the model's last turn, or a trace would grow with the square."""
    new = list(takewhile(lambda each: not isinstance(each, Reply), reversed(conversation.messages)))
    messages: list[dict[str, Any]] = []
    for message in reversed(new):
        if isinstance(message, Notice):
            messages.append(_notice(lane, message))
        elif isinstance(message, tuple):
            messages.append({"role": "tool", "parts": [_answer(lane, each) for each in message]})
    found = {"gen_ai.input.messages": to_json(messages)}
    if len(new) == len(conversation.messages):
        found["gen_ai.system_instructions"] = to_json([_text(conversation.system)])
    return found


def _notice(lane: LaneState, notice: Notice) -> dict[str, Any]:
    """A text file has become a part of the message, in words that a template chose."""
    given = lane.given_messages.files if lane.given_messages else ()
    files = (*given, *lane.start.files)
    if _has_text(files) and (lane.turns == lane.earlier_turns or lane.reply is None):
        return _from_the_user(lane.start.intent, files)
    return _from_the_user(_up_to_any_file(notice.text), notice.files)


def _answer(lane: LaneState, answer: Answer) -> dict[str, Any]:
    text = _up_to_any_file(answer.text)
    for call in lane.turn:
        if call.request and call.request.id == answer.call.id and call.result:
            if _has_text(call.result.files):
                text = result_text(call.result)
            elif not (call.attempt or answer.is_error):
                text = "(a page of an earlier result)"  # which may be of a file
    return {"type": "tool_call_response", "id": answer.call.id, "response": clipped(text)}


def _has_text(files: Sequence[Attachment]) -> bool:
    return any(is_text(file.media_type) for file in files)


def _up_to_any_file(text: str) -> str:
    """For those of the conversation's earlier lanes, as in a request for a summary."""
    before, found, _ = text.partition(_TEXT_FILE)
    return f"{before}..." if found else text


def _from_the_user(text: str, files: Sequence[Attachment]) -> dict[str, Any]:
    described = [_text(to_json(describe(file))) for file in files]
    return {"role": "user", "parts": [_text(text), *described]}


def response(reply: Reply) -> dict[str, str]:
    parts = [_text(reply.text)] if reply.text else []
    for call in reply.calls:
        try:
            arguments = from_json(clipped(call.arguments), 100)
        except ValueError:
            arguments = clipped(call.arguments)
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}
        )
    message = {"role": "assistant", "parts": parts, "finish_reason": finish_reason(reply)}
    return {"gen_ai.output.messages": to_json([message])}


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "content": clipped(text)}
