"""Answers as a store keeps them: one JSON value that also says who gave the answer, and when."""

from typing import Any

from olane._schema.json import load_payload, to_json
from olane._values import world
from olane.records import Json, Signal

CANCEL = Signal("cancel", "true")
# The answer to a wait that a later turn of its thread has made pointless. It cancels the lane.
PASSED = '{"passed":true}'
# It only makes a lane and its ancestors look again, and is not journalled.
WAKE = "wake:"


def stored_answer(wait_id: str, answer: dict[str, Any] | str, by: str) -> Signal:
    fields = {"text": answer} if isinstance(answer, str) else answer
    return Signal(wait_id, to_json(fields | {"by": by, "at": world.now_ms()}))


def signal_record(stored: Signal) -> Signal:
    """A signal from a store, as a journal holds it."""
    fields = load_payload(stored.value)
    if not (isinstance(fields, dict) and "at" in fields):
        return stored
    by = fields.pop("by", "")
    at = fields.pop("at")
    return Signal(stored.id, to_json(fields.get("text", fields)), str(by), int(at))


def wake_signal(value: Json = "null") -> Signal:
    """Each has a new id, since only the first signal of an id marks a lane."""
    return Signal(f"{WAKE}{world.current.new_id()}", value)
