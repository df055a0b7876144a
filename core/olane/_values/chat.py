"""A conversation as JSON data: what `host.lanes.messages` gives, and `chat_history` takes."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

from olane._values.errors import invalid_parameters
from olane._values.files import as_file


class ChatMessage(TypedDict):
    """`docs/conversations.md` describes each field."""

    role: Literal["user", "assistant"]
    content: str
    calls: NotRequired[list[dict[str, Any]]]
    files: NotRequired[list[Any]]
    output: NotRequired[Any]
    id: NotRequired[str]
    lane: NotRequired[str]
    node: NotRequired[str]
    time: NotRequired[int]


_FIELDS = ChatMessage.__annotations__.keys()
_CALL_FIELDS = ("name", "arguments", "result", "error")


def checked_messages(given: Sequence[Any]) -> list[dict[str, Any]]:
    """With only the fields that a model is shown."""
    checked = []
    for number, message in enumerate(given):
        if problem := _problem(message):
            raise invalid_parameters(f"chat_history[{number}] {problem}")
        kept = {"role": message["role"], "content": message.get("content") or ""}
        if message.get("output") is not None:
            kept["output"] = message["output"]
        if message.get("files"):
            kept["files"] = [as_file(file) for file in message["files"]]
        if message.get("calls"):
            kept["calls"] = [
                {name: call[name] for name in _CALL_FIELDS if name in call}
                for call in message["calls"]
            ]
        checked.append(kept)
    return checked


def _problem(message: Any) -> str | None:
    if not isinstance(message, Mapping):
        return f'must be like {{"role": "user", "content": "..."}}, got {message!r:.80}.'
    role = message.get("role")
    if role in ("system", "developer"):
        return f"has the role {role!r}. Give that text as instructions=."
    if role == "tool" or message.get("tool_calls"):
        return 'must have its calls as "calls": [{"name": ..., "arguments": ..., "result": ...}].'
    if role not in ("user", "assistant"):
        return f"must have the role 'user' or 'assistant', got {role!r:.80}."
    if unknown := [name for name in message if name not in _FIELDS and message[name] is not None]:
        return f"has no field {unknown[0]!r:.80}."
    if not isinstance(message.get("content") or "", str):
        return 'must have text as its "content". Files go under "files".'
    return _problem_of_parts(message)


def _problem_of_parts(message: Mapping[str, Any]) -> str | None:
    own, other = ("files", "calls") if message["role"] == "user" else ("calls", "files")
    if message.get(other):
        return f"has the role {message['role']!r}, and so no {other}."
    if not isinstance(message.get(own) or [], (list, tuple)):
        return f"must have a list as its {own}."
    for call in message.get("calls") or ():
        if not (isinstance(call, Mapping) and isinstance(call.get("name"), str) and call["name"]):
            return f'has a call with no "name": {call!r:.80}.'
    return None
