"""Dollars as the command prints them."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from olane import Lane
from olane.kit import Costs, CostTotal, one_line
from olane.plugins.prices import how_to_get_prices

_MOST_ROWS = 20


def dollars(cost: Decimal | None) -> str:
    """To four places, or to as many as it takes not to look like nothing."""
    if cost is None:
        return "unknown"
    return f"${cost:,.4f}" if cost >= Decimal("0.0001") else f"${cost:f}"


def cost_of(lane: Lane) -> str:
    if lane.cost is None and lane.state.spending.misses_replies:
        return "unknown: it left a request whose reply it never read, and which may be billed."
    if lane.cost is None and not lane.state.spending.unpriced:
        return "unknown: it ended before a sub-lane did. `olane lanes` has each one's own cost."
    if lane.cost is None:
        return f"unknown: {lane.state.spending.unpriced} has no price. {how_to_get_prices()}"
    budget = lane.state.start.cost_budget
    return f"{dollars(lane.cost)} of a budget of ${budget}" if budget else dollars(lane.cost)


def as_rows(costs: Costs) -> list[list[Sequence[str]]]:
    groups: dict[str, Mapping[Any, CostTotal]] = {
        "MODEL": costs.by_model,
        "NODE": costs.by_node,
        "SCOPE": costs.by_scope,
    }
    days = [_row(total, str(day)) for day, total in costs.by_day.items()]
    tables = [[("COST", "TOKENS", "DAY (UTC)"), _row(costs.total, "all"), *days]]
    for heading, totals in groups.items():
        shown = list(totals.items())[:_MOST_ROWS]
        rows = [_row(total, name or "(not recorded)") for name, total in shown]
        if len(totals) > len(shown):
            rows.append(("", "", f"and {len(totals) - len(shown):,} more, which --json lists"))
        if rows:
            tables.append([("COST", "TOKENS", heading), *rows])
    return tables


def _row(total: CostTotal, label: str) -> Sequence[str]:
    cost = dollars(total.cost)
    if total.cost is None and total.known_cost:
        cost = f"{dollars(total.known_cost)} + unknown"
    return cost, f"{total.tokens:,}", one_line(label, 100)
