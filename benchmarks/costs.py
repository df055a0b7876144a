"""`host.lanes.costs` over 100,000 lanes. Give the URL of an empty PostgreSQL database to add it."""

import asyncio
import sys
import tempfile
import time
from datetime import date
from decimal import Decimal

from harness import Targets
from olane import Host, LaneStatus
from olane.kit import Batch, LaneInfo, to_json

LANES = 100_000
FIRST_DAY = (date(2027, 1, 1) - date(1970, 1, 1)).days


def lane(number):
    """Over 90 days, 5 nodes and 200 scopes. Every tenth lane ran on a second model the next day."""
    day = FIRST_DAY + number * 90 // LANES
    spending = [[day, "anthropic:claude-sonnet-5-6", 5000, 10**7, 0]]
    if not number % 10:
        spending.append([day + 1, "openai:gpt-6-luna", 5000, 10**6, 0])
    info = LaneInfo(
        id=f"lane-{number}",
        node=f"o://node{number % 5}",
        intent="Refund the order, if it is covered by the warranty.",
        status=LaneStatus.COMPLETED,
        cid=f"bafy{number}",
        created=day * 86_400_000,
        updated=day * 86_400_000,
        scope=f'"tenant-{number // 7 % 200}"',
        spending=to_json(spending),
    )
    return Batch(info.id, 0, [(b"cid", b"a block")], {}, info, release=True)


async def seconds_for(url):
    async with Host(store=url, adopt=False) as host:
        for first in range(0, LANES, 250):
            writes = [host.store.append(lane(number)) for number in range(first, first + 250)]
            await asyncio.gather(*filter(None, writes))
        began = time.perf_counter()
        costs = await host.lanes.costs()
        whole = time.perf_counter() - began
        if costs.total.cost != Decimal(1010):
            raise SystemExit(f"The total in {url} is {costs.total.cost}.")
        began = time.perf_counter()
        await host.lanes.costs(since=date(2027, 2, 1), until=date(2027, 2, 7))
        return whole, time.perf_counter() - began


async def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        for url in ("memory:", f"sqlite:///{folder}/lanes.db", *sys.argv[1:]):
            kind = url.partition(":")[0]
            whole, week = await seconds_for(url)
            targets.at_most(f"{kind}, seconds for all days", whole, 2)
            targets.at_most(f"{kind}, seconds for one week", week, 2)
    targets.finish()


asyncio.run(main())
