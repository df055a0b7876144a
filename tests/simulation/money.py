"""What the models charged, beside what the lanes recorded."""

from collections import Counter
from decimal import Decimal

from olane import Price
from simulation.scenario import Cleanup, Outage, PowerCut, Restart

BUDGET = Decimal("0.3")
# Dollars for a million input tokens. A reply has a hundred, and so costs $0.10 or $0.20.
_RATES = {"simulated": 1000, "spare": 2000}
PRICES = {name: Price(input=rate, output=0) for name, rate in _RATES.items()}


def charge(name, usage):
    return Decimal(usage.input_tokens * _RATES[name]) / 10**6


async def check_lane(simulation, lane, stored):
    """Returns what the lane itself spent, by model."""
    fail = simulation.ledger.fail
    scenario = simulation.scenario
    has_a_budget = lane.request.limit == "dollars" and not lane.schedule
    outages = {each.what for each in scenario.troubles if isinstance(each, Outage)}
    may_wait = not scenario.has_a_spare or outages & {"model", "stream"}
    spent = Counter()
    before_this_cycle = 0
    async for event in stored.events():
        record = event.data
        if event.type == "step":
            before_this_cycle = spent.total()
        if event.type == "reply" and has_a_budget and before_this_cycle >= BUDGET:
            fail(f"{lane.label} asked its model again after it had spent its budget.")
        if event.type in ("reply", "spent", "prompt") and record.usage.input_tokens:
            spent[record.model] += charge(record.model, record.usage)
    if not may_wait and any(wait.kind == "model" for wait in stored.state.waits.values()):
        fail(f"{lane.label} waited for a model while its spare was up.")
    if stored.info.cost != spent.total():
        fail(f"{lane.label} has a cost of {stored.info.cost}, and its records come to {spent}.")
    return spent


async def check_totals(simulation, host, recorded):
    """A host that dies takes the requests with it that it had not stored."""
    fail = simulation.ledger.fail
    scenario = simulation.scenario
    charged = simulation.ledger.charged
    totals = {name: each.cost for name, each in (await host.lanes.costs()).by_model.items()}
    if Counter(totals) != recorded:
        fail(f"The totals are {totals}, and the journals come to {recorded}.")
    is_whole = not any(map(_may_lose_records, (*scenario.troubles, *scenario.chores)))
    if not recorded <= charged or (is_whole and recorded != charged):
        fail(f"The models charged {charged}, and the lanes recorded {recorded}.")


def _may_lose_records(event):
    match event:
        case Cleanup() | PowerCut() | Restart(how="kill") | Outage(what="store" | "disk"):
            return True
    return False
