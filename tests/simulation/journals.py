"""Beside the ledger's verdict: the form of each journal, which no outsider can see."""

import itertools
from collections import Counter, defaultdict

# Written out again on purpose: the table in the source must not be its own judge.
_LEGAL = {
    "pending": {"preflight", "waiting", "failed", "cancelled"},
    "preflight": {"running", "pending", "failed", "cancelled"},
    "running": {"postflight", "waiting", "pending", "failed", "cancelled"},
    "waiting": {"pending"},
    "postflight": {"completed"},
}


async def check_is_lawful(stored, live, fail):
    """`stored` has ended. `live` is the same lane in a host that ran it, if one still has it."""
    records = defaultdict(list)
    async for event in stored.events():
        records[event.type].append(event.data)
    statuses = ["pending", *(each.status for each in records["status"])]
    for before, after in itertools.pairwise(statuses):
        if after not in _LEGAL.get(before, ()):
            fail(f"Lane {stored.id} went from {before} to {after}.")
    if not stored.cycles == len(records["step"]) <= stored.max_cycles:
        fail(f"Lane {stored.id} has the wrong number of cycles.")
    results = Counter(each.call for each in records["result"])
    asked = sum(len(each.calls) for each in records["reply"])
    answered = sum(key.count(".") == 1 and key[0].isdigit() for key in results)
    if set(results.values()) - {1} or asked != answered:
        fail(f"Lane {stored.id} has a call with no result, or with two.")
    if live and live.state != stored.state:
        fail(f"The journal of lane {stored.id} does not fold to the state that its host had.")
