"""Version 1 of the journal had no `inner` records. Its other records imply them."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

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
