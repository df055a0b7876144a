"""What is kept of a reply, to be sent back as it came: thinking, citations, hosted tools."""

import json
from typing import Any

from attrs import asdict, frozen

from olane.records import Reply

Block = dict[str, Any]
_THINKING = ("thinking", "redacted_thinking")


@frozen
class Native:
    blocks: list[Block] | None = None
    """A call is only a marker here. None if the reply's text and calls say it all."""
    container: str | None = None
    """Where the hosted tools ran their code."""
    starts_afresh: bool = False
    """The API refused the earlier replies' native forms, so this one was made without them."""

    def as_json(self) -> str | None:
        if self.container or self.starts_afresh:
            return json.dumps(asdict(self, recurse=False))
        return None if self.blocks is None else json.dumps(self.blocks)


def native_of(reply: Reply) -> Native:
    """A reply from an old journal does not name its model, so the form may be another's."""
    data = json.loads(reply.native or "null")
    if isinstance(data, dict) and data.keys() == {"blocks", "container", "starts_afresh"}:
        return Native(**data)
    if isinstance(data, list) and all(isinstance(b, dict) and "type" in b for b in data):
        return Native(data)
    return Native()


def agree(blocks: list[Block], reply: Reply) -> bool:
    """False once a wrapper has changed the reply, as by redaction."""
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    calls = sum(block["type"] == "tool_use" for block in blocks)
    return calls == len(reply.calls) and "".join(text.split()) == "".join(reply.text.split())


def blocks_to_keep(blocks: list[Block], *, goes_on: bool) -> list[Block] | None:
    """`goes_on` is whether the next request takes the turn up, and so runs a pending tool."""
    if all(
        block["type"] in ("text", "tool_use") and not block.get("citations") for block in blocks
    ):
        return None
    answered = {block.get("tool_use_id") for block in blocks}
    kept = []
    for block in blocks:
        kind = block["type"]
        if kind == "thinking" and not block.get("signature"):
            continue  # it was cut short
        if kind == "server_tool_use" and not (goes_on or block["id"] in answered):
            continue
        if kind == "tool_use":
            kept.append({"type": "tool_use"})
        elif arguments := block.pop("partial_json", None):
            kept.append(block | {"input": _parsed(arguments)})
        else:
            kept.append(block)
    while kept and (kept[-1]["type"] in _THINKING or _is_blank(kept[-1])):
        kept.pop()  # the API refuses a turn that ends in thinking
    return _without_blank_text(kept)


def _without_blank_text(blocks: list[Block]) -> list[Block]:
    """The API refuses blank text. But between thinking blocks, dropping it counts as a change."""
    thoughts = [index for index, block in enumerate(blocks) if block["type"] in _THINKING]
    kept = []
    for index, block in enumerate(blocks):
        if not _is_blank(block):
            kept.append(block)
        elif thoughts and thoughts[0] < index < thoughts[-1]:
            kept.append(block | {"text": block["text"] or " "})
    return kept


def _is_blank(block: Block) -> bool:
    return block["type"] == "text" and not block["text"].strip()


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return {}
