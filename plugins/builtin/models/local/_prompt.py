"""A conversation as plain chat messages, which any model's own template can lay out."""

import json
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from olane import Answer, Conversation
from olane.plugins.models._shared import NO_USER_MESSAGE
from olane.plugins.models.local._schema import parameters
from olane.records import Notice, Reply, ToolCall, ToolSpec

if TYPE_CHECKING:
    from jinja2 import Environment

FINAL = "final_answer"
_PAGER = "read_result"


def is_final(tool: ToolSpec) -> bool:
    return tool.name == FINAL and not tool.address


def offered(conversation: Conversation) -> list[ToolSpec]:
    """The tools that make sense now. A small model tries whatever it is shown."""
    paging = any(isinstance(each, tuple) and _paged(each) for each in conversation.messages)
    return [tool for tool in conversation.tools if paging or not _is_pager(tool)]


def messages(conversation: Conversation, repeated: ToolCall | None = None) -> list[dict[str, str]]:
    """Earlier messages never change, so llama.cpp only has to read the new ones."""
    tools = [tool for tool in conversation.tools if not _is_pager(tool)]
    pager = [tool for tool in conversation.tools if _is_pager(tool)]
    system = _render(
        "system",
        instructions=conversation.system,
        tools=_described(tools),
        typed=any(map(is_final, tools)),
    )
    turns = [("system", system)]
    for message in conversation.messages:
        if isinstance(message, Notice):
            if message.text.strip():
                turns.append(("user", message.text))
        elif isinstance(message, Reply):
            turns.append(("assistant", _as_written(message)))
        else:
            new, pager = (pager, []) if _paged(message) else ([], pager)
            turns.append(("user", _render("results", answers=message, tools=_described(new))))
    if repeated:
        turns.append(("user", _render("repeated", call=repeated)))
    # A given history may start with the assistant, and a fork may end with it.
    if turns[-1][0] != "user":
        turns.append(("user", NO_USER_MESSAGE))
    if turns[1][0] != "user":
        turns.insert(1, ("user", NO_USER_MESSAGE))
    return _alternating(turns)


def _alternating(turns: list[tuple[str, str]]) -> list[dict[str, str]]:
    """Some chat templates refuse two messages in a row from one side."""
    merged: list[dict[str, str]] = []
    for role, text in turns:
        if merged and merged[-1]["role"] == role:
            merged[-1]["content"] += f"\n\n{text}"
        else:
            merged.append({"role": role, "content": text})
    return merged


def _as_written(reply: Reply) -> str:
    native = json.loads(reply.native or "null")
    is_local = reply.model.partition(":")[0] in ("", "local")
    if is_local and isinstance(native, dict) and "local" in native and _says(native, reply):
        return str(native["local"])
    return _render("reply", reply=reply)


def _says(native: dict[str, Any], reply: Reply) -> bool:
    """False once a wrapper has changed the reply, as by redaction. Older ones have no digest."""
    return native.get("of") in (None, digest_of(reply))


def digest_of(reply: Reply) -> str:
    said = [reply.text, [(call.name, call.arguments) for call in reply.calls]]
    return sha256(json.dumps(said).encode()).hexdigest()[:16]


def _is_pager(tool: ToolSpec) -> bool:
    return tool.name == _PAGER and not tool.address


def _paged(answers: tuple[Answer, ...]) -> bool:
    return any(_PAGER in answer.text for answer in answers)


def _described(tools: Sequence[ToolSpec]) -> list[tuple[ToolSpec, list[dict[str, Any]]]]:
    return [(tool, parameters(json.loads(tool.schema))) for tool in tools]


def _render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.j2").render(values).strip()


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader("olane.prompts", "local")
    return Environment(
        loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
