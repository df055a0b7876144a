"""What Olane 0.1.0 left out. Its journals had no `inner` records, which the others imply."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from olane._journal import codec
from olane._journal.steps import CallState
from olane._schema.json import digest, load_payload
from olane.records import Attempt, Child, InnerCall, Record, Status, Wait


def implied_inner_calls(record: Record, calls: Mapping[str, CallState]) -> Iterator[InnerCall]:
    for implied in _implied(record):
        known = calls.get(implied.call)
        if "." in implied.call and not (known and known.request):
            yield implied


def _implied(record: Record) -> Iterator[InnerCall]:
    if isinstance(record, Attempt):
        yield _use(record)
    elif isinstance(record, Child):
        yield InnerCall(record.call, "spawn")
    elif isinstance(record, Status):
        for wait in record.waits:
            wait = replace(wait, call=wait.key or wait.call)  # as it was stored
            if wait.kind == "answer":
                yield InnerCall(wait.call, "ask", digest=digest(wait.question))
            elif wait.kind == "time":
                yield InnerCall(wait.call, "wait_until")
            elif wait.kind == "lane":
                yield InnerCall(wait.call, "spawn")
            elif wait.kind == "approval" and wait.method != "intent":  # which may be a spawn
                yield _use(wait)


def _use(made: Attempt | Wait) -> InnerCall:
    arguments = digest(load_payload(made.arguments))
    return InnerCall(made.call, "use", made.address, made.method, arguments)


def tokens_of_sub_lanes(blocks: Iterable[codec.Block], indexed_cid: str) -> int:
    """For a store's migration: how many of the `tokens` that 0.1.0 indexed are not a lane's own."""
    tokens = 0
    for cid, data in blocks:
        with suppress(Exception):  # one damaged lane must not keep a store from opening
            fields, _ = codec.decode(data)
            if fields["record"] == "child" and type(child := codec.structure(fields, {})) is Child:
                tokens += child.usage.total_tokens
        if codec.damaged_cid_text(cid) == indexed_cid:
            break
    return tokens
