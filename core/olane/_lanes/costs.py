"""Totals of what stored lanes have spent, from the store's index alone."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

from attrs import frozen

from olane._journal.spending import Tally
from olane._journal.store import CostRow
from olane._schema.json import load_payload
from olane._values.errors import invalid_parameters
from olane._values.money import dollars_text
from olane.records import Json

_DAY_ZERO = date(1970, 1, 1)


@frozen
class CostTotal:
    tokens: int
    known_cost: Decimal
    """US dollars for the requests that have a price."""
    unpriced: int
    """How many have none. A lane whose line in the index has no prices counts as one."""

    @property
    def cost(self) -> Decimal | None:
        return None if self.unpriced else self.known_cost

    def as_json(self) -> dict[str, Any]:
        known = f"{self.known_cost:f}"
        return {
            "cost": None if self.unpriced else known,
            "known_cost": known,
            "unpriced": self.unpriced,
            "tokens": self.tokens,
        }


@frozen
class Costs:
    """Days are in UTC and in order. The rest are the dearest first, and scopes are JSON text."""

    total: CostTotal
    by_day: Mapping[date, CostTotal]
    by_model: Mapping[str, CostTotal]
    by_node: Mapping[str, CostTotal]
    by_scope: Mapping[Json, CostTotal]

    def as_json(self) -> dict[str, Any]:
        return self.total.as_json() | {
            "by_day": [{"day": str(day), **each.as_json()} for day, each in self.by_day.items()],
            "by_model": [
                {"model": model or None, **each.as_json()} for model, each in self.by_model.items()
            ],
            "by_node": [{"node": node, **each.as_json()} for node, each in self.by_node.items()],
            "by_scope": [
                {"scope": load_payload(scope), **each.as_json()}
                for scope, each in self.by_scope.items()
            ],
        }


def day_numbers(since: date | None, until: date | None) -> tuple[int, int]:
    for name, given in (("since", since), ("until", until)):
        if given is not None and (not isinstance(given, date) or isinstance(given, datetime)):
            raise invalid_parameters(f"{name} must be a datetime.date, got {given!r:.80}.")
    if since and until and since > until:
        raise invalid_parameters(f"since ({since}) is after until ({until}).")
    return ((since or _DAY_ZERO) - _DAY_ZERO).days, ((until or date.max) - _DAY_ZERO).days


def added_up(rows: Iterable[CostRow]) -> Costs:
    total = Tally()
    days: dict[int, Tally] = defaultdict(Tally)
    models: dict[str, Tally] = defaultdict(Tally)
    nodes: dict[str, Tally] = defaultdict(Tally)
    scopes: dict[Json, Tally] = defaultdict(Tally)
    for row in rows:
        for tally in (total, days[row.day], models[row.model], nodes[row.node], scopes[row.scope]):
            tally.tokens += row.tokens
            tally.nanodollars += row.nanodollars
            tally.unpriced += row.unpriced
    by_day = {_DAY_ZERO + timedelta(days=day): _total(days[day]) for day in sorted(days)}
    return Costs(_total(total), by_day, _dearest(models), _dearest(nodes), _dearest(scopes))


def _dearest(tallies: Mapping[str, Tally]) -> dict[str, CostTotal]:
    in_order = sorted(tallies, key=lambda key: (-tallies[key].nanodollars, key))
    return {key: _total(tallies[key]) for key in in_order}


def _total(tally: Tally) -> CostTotal:
    return CostTotal(tally.tokens, Decimal(dollars_text(tally.nanodollars)), tally.unpriced)
