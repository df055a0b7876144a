"""With no settings, a conversation that pauses is kept in Anthropic's cache for longer."""

import pytest
from batches_support import office

from billing_server import text, turns_taken
from olane.plugins.models.anthropic import AnthropicModel


@pytest.mark.parametrize(
    ("minutes", "settings", "lifetimes"),
    [
        ([0, 1, 2, 3, 4], {}, ["5m"] * 5),
        ([0, 10, 20, 30, 40], {}, ["5m", "5m", "1h", "1h", "1h"]),
        ([0, 100, 200, 300, 400], {}, ["5m", "5m", "1h", "1h", "5m"]),
        ([0, 10, 20, 30, 40], {"cache_control": {"type": "ephemeral"}}, ["5m"] * 5),
    ],
    ids=["no pause", "pauses", "pauses of over an hour", "the user's choice"],
)
async def test_the_lifetime_follows_the_pauses(server, store, minutes, settings, lifetimes):
    server.script = lambda _: [text("Yes.")]
    server.time_of = lambda request: 60 * minutes[turns_taken(request)]
    async with office(store, model=AnthropicModel(**settings)) as (_, node):
        lanes = [await node.run("Is it so? " * 500, thread="chat") for _ in minutes]
    marks = [charge.request["cache_control"] for charge in server.charges]
    assert [mark.get("ttl", "5m") for mark in marks] == lifetimes
    assert sum(lane.cost for lane in lanes) == server.bill
