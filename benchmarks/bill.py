"""What the same work costs through Olane, pydantic-ai and agno: `bill.py [chat | TICKETS]`.

The contestants work against a loopback server, which bills their requests by `billing.py` and does
not know whose they are. A back office's requests are then billed under several assumptions.
"""

import re
import sys
from typing import NamedTuple

import harness
from billing import PromptCache, blocks_of, dollars
from billing_server import BillingServer, text, turns_taken, use
from contestants import shop


class Entry(NamedTuple):
    name: str
    label: str
    settings: dict

    @property
    def is_batched(self):
        return self.settings.get("batch", False)


def mark(ttl):
    return {"cache_control": {"type": "ephemeral", "ttl": ttl}}


AGNO_5M = {"cache_system_prompt": True, "request_params": mark("5m")}
AGNO_1H = AGNO_5M | {"extended_cache_time": True, "request_params": mark("1h")}
AT_ONCE = [
    Entry("olane", "defaults", {}),
    Entry("pydantic_ai", "defaults", {}),
    Entry("pydantic_ai", "cache=True", {"cache": True}),
    Entry("agno", "defaults", {}),
    Entry("agno", "cache_system_prompt", {"cache_system_prompt": True}),
    Entry("agno", "and cache_control", AGNO_5M),
]
FOR_AN_HOUR = [
    Entry("olane", "1h", mark("1h")),
    Entry("pydantic_ai", "cache='1h'", {"cache": "1h"}),
    Entry("agno", "1h", AGNO_1H),
]
BATCHED = [
    Entry("olane", "batch", {"batch": True}),
    Entry("olane", "batch, 1h", {"batch": True, **mark("1h")}),
    Entry("olane", "batch, no cache", {"batch": True, "cache_control": None}),
    Entry("pydantic_ai", "batch, cache=True", {"batch": True, "cache": True}),
    Entry("pydantic_ai", "batch, prefix only", {"batch": True, "cache": {"messages": False}}),
    Entry("pydantic_ai", "batch, no cache", {"batch": True}),
]


def users_words(request):
    messages = [each for each in request["messages"] if each["role"] == "user"]
    blocks = [block for message in messages for block in blocks_of(message["content"])]
    return [block["text"] for block in blocks if block["type"] == "text"]


def script(request):
    """In the chat, an order is looked up. For a ticket, it is refunded too."""
    words = users_words(request)[-1]
    order = re.search(r"order (A\d+)", words)
    has_result = blocks_of(request["messages"][-1]["content"])[0]["type"] == "tool_result"
    if order and not has_result:
        return [use("look_up", order=order[1])]
    if "Ticket" in words and turns_taken(request) == 1:
        return [use("refund", order=order[1], cents=2490)]
    return [text(shop.ANSWER)]


def charges_of(entry, tickets, seconds_at=lambda _: 0):
    with BillingServer(script, time_of=seconds_at) as server:
        job = {"url": server.url, "settings": entry.settings, "tickets": tickets}
        right = harness.run(entry.name, prefix="bill", **job)["right"]
    if not tickets:
        assert users_words(server.charges[-1].request) == shop.CHAT, "it dropped some history"
    assert (right, server.refusals) == (tickets or len(shop.CHAT), [])
    assert len(server.charges) == (3 * tickets or 75)
    return server.charges


def bill_again(entry, charges, seconds_at, may_hit=True):
    cache = PromptCache()
    bill = 0
    for charge in sorted(charges, key=lambda charge: seconds_at(charge.request)):
        tokens = cache.charge(charge.request, seconds_at(charge.request), may_hit=may_hit)
        tokens["output"] = charge.tokens["output"]
        bill += dollars(tokens, in_a_batch=entry.is_batched)
    return float(bill)


def a_turn_a_minute(request):
    return 60 * len(users_words(request))


def with_breaks(request):
    """Ten minutes more, after every tenth turn."""
    return a_turn_a_minute(request) + 600 * ((len(users_words(request)) - 1) // 10)


def show(label, cells):
    print(f"{label:36}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def measure(entries, bills_of):
    bills = {}
    for entry in entries:
        figures = bills[entry.name, entry.label] = bills_of(entry)
        show(f"{entry.name}: {entry.label}", [f"${figure:.4f}" for figure in figures])
    return bills


def best_of_the_peers(bills, column):
    return min(figures[column] for (name, _), figures in bills.items() if name != "olane")


def total(charges):
    return float(sum(charge.dollars for charge in charges))


def compare_chats(targets):
    def bills_of(entry):
        return [total(charges_of(entry, 0, pace)) for pace in (a_turn_a_minute, with_breaks)]

    show("A chat of 50 turns", ["a turn a minute", "with breaks"])
    bills = measure(AT_ONCE + FOR_AN_HOUR, bills_of)
    ratio = bills["olane", "defaults"][0] / best_of_the_peers(bills, 0)
    targets.at_most("The chat with no settings, over the peers' best", ratio, 1)


def compare_back_offices(targets, tickets):
    def at_once(entry):
        return [total(charges_of(entry, tickets))]

    def in_batches(entry):
        charges = charges_of(entry, tickets)
        return [
            bill_again(entry, charges, lambda request: 120 * turns_taken(request)),
            bill_again(entry, charges, lambda request: 1800 * turns_taken(request)),
            bill_again(entry, charges, lambda _: 0, may_hit=False),
        ]

    show(f"{tickets:,} tickets, at once", [])
    best = best_of_the_peers(measure(AT_ONCE, at_once), 0)
    show("In batches", ["of 2 minutes", "of 30 minutes", "with no hits"])
    bills = measure(BATCHED, in_batches)
    ours = bills["olane", "batch"]
    show("Ours over the peers' best at once", [f"{figure / best:.3f}" for figure in ours])
    ratios = [figure / best_of_the_peers(bills, column) for column, figure in enumerate(ours)]
    show("Ours over the peers' best batches", [f"{ratio:.3f}" for ratio in ratios])
    targets.at_most("Batches with hits, over the peers' best at once", ours[0] / best, 0.5)


if __name__ == "__main__":
    only = sys.argv[1] if len(sys.argv) > 1 else None
    targets = harness.Targets()
    if only in (None, "chat"):
        compare_chats(targets)
    if only != "chat":
        compare_back_offices(targets, int(only or 1000))
    targets.finish()
