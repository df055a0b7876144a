"""Making a wait, under names that no other wait of its family has or will have."""

from typing import Any

from olane._journal.state import LaneState
from olane.records import Wait, WaitKind


def new_wait(state: LaneState, kind: WaitKind, key: str, digest: str = "", **fields: Any) -> Wait:
    name = state.next_wait_name(key)
    # The nonce keeps an old answer from fitting a lane that has the id of a deleted one.
    suffix = state.start.nonce[:8] + digest
    wait_id = f"{kind}:{name}:{suffix}" if suffix else f"{kind}:{name}"
    return Wait(wait_id, kind, name, key=key, **fields)


def last_wait(state: LaneState, kind: WaitKind, key: str) -> Wait | None:
    waits = state.waits_of(key, kind)
    return waits[-1] if waits else None
