"""Messages and values as the attributes of the GenAI conventions."""

from itertools import takewhile
from typing import Any

from olane import Conversation
from olane.kit import escape_surrogates, from_json, redacted_message, to_json
from olane.records import Notice, Reply

_MOST_CHARACTERS = 16_000  # of one text: a collector drops a whole batch that is too large
_FINISH_REASONS = {"cut": "length", "refused": "content_filter"}


def finish_reason(reply: Reply) -> str:
    if reply.stop == "end":
        return "tool_call" if reply.calls else "stop"
    return _FINISH_REASONS.get(reply.stop, reply.stop)


def value(given: Any) -> str:
    try:
        return clipped(given if isinstance(given, str) else to_json(given))
    except Exception as error:  # a value's own serialisers run here
        return redacted_message(error)


def clipped(text: str) -> str:
    return escape_surrogates(
        text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
    )


def exchange(intent: str, answer: Any) -> dict[str, str]:
    found = {"gen_ai.input.messages": to_json([{"role": "user", "parts": [_text(intent)]}])}
    if answer is not None:
        message = {"role": "assistant", "parts": [_text(value(answer))], "finish_reason": "stop"}
        found["gen_ai.output.messages"] = to_json([message])
    return found


def request(conversation: Conversation) -> dict[str, str]:
    """Only what is new since the model's last turn, or a trace would grow with the square."""
    new = list(takewhile(lambda each: not isinstance(each, Reply), reversed(conversation.messages)))
    messages: list[dict[str, Any]] = []
    for message in reversed(new):
        if isinstance(message, Notice):
            messages.append({"role": "user", "parts": [_text(message.text)]})
        elif isinstance(message, tuple):
            parts = [
                {"type": "tool_call_response", "id": each.call.id, "response": clipped(each.text)}
                for each in message
            ]
            messages.append({"role": "tool", "parts": parts})
    found = {"gen_ai.input.messages": to_json(messages)}
    if len(new) == len(conversation.messages):
        found["gen_ai.system_instructions"] = to_json([_text(conversation.system)])
    return found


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
