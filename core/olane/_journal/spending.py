"""What a lane has spent: in all, and its own share by day and model, for the store's index."""

from decimal import Decimal

from attrs import Factory, define

from olane._schema.json import to_json
from olane._values.errors import ErrorCode, OlaneError
from olane._values.money import dollars_text, to_nanodollars
from olane.records import Dollars, Json

DAY_MS = 24 * 3600_000


@define
class Tally:
    tokens: int = 0
    nanodollars: int = 0
    unpriced: int = 0  # requests


@define
class Spending:
    nanodollars: int = 0
    """All that has a price, with the sub-lanes that have ended."""
    unknown_price: str = ""
    """The first thing that had none, in words."""
    misses_sub_lanes: bool = False
    """Whether the lane ended before one of its sub-lanes, which its journal then cannot add."""
    misses_replies: bool = False
    """Whether it or a sub-lane left a request, as in a batch, that may be billed all the same."""
    _own: dict[tuple[int, str], Tally] = Factory(dict)

    @property
    def unpriced(self) -> str:
        """A request that `nanodollars` lacks, in words."""
        unread = "a request whose reply was never read" if self.misses_replies else ""
        return self.unknown_price or unread

    @property
    def cost(self) -> Decimal | None:
        if self.unpriced or self.misses_sub_lanes:
            return None
        return Decimal(dollars_text(self.nanodollars))

    def add(self, time: int, model: str, tokens: int, cost: Dollars | None) -> None:
        if cost == "0" and not tokens:
            return
        nanodollars = _nanodollars(cost)
        own = self._tally(time, model)
        own.tokens += tokens
        own.nanodollars += nanodollars
        self.nanodollars += nanodollars
        if cost is None:
            own.unpriced += 1
            self.unknown_price = self.unknown_price or f"a request to {model!r}"

    def add_unread_reply(self, time: int, model: str) -> None:
        """Unlike a price that is unknown, this does not end a lane that has a `cost_budget`."""
        self._tally(time, model).unpriced += 1
        self.misses_replies = True

    def _tally(self, time: int, model: str) -> Tally:
        key = time // DAY_MS, model
        if (own := self._own.get(key)) is None:
            own = self._own[key] = Tally()
        return own

    def add_sub_lane(self, cost: Dollars | None) -> None:
        self.nanodollars += _nanodollars(cost)
        if cost is None:
            self.unknown_price = self.unknown_price or "a request of a sub-lane"

    def as_json(self) -> Json:
        """As `LaneInfo.spending` describes it."""
        if not self._own:
            return "[]"
        return to_json(
            [
                [day, _for_any_database(model), own.tokens, own.nanodollars, own.unpriced]
                for (day, model), own in self._own.items()
            ]
        )


def _for_any_database(name: str) -> str:
    return name if name.isprintable() else ascii(name)[1:-1]


def _nanodollars(cost: Dollars | None) -> int:
    if cost is None or cost == "0":
        return 0
    try:
        return to_nanodollars(cost)
    except ValueError as error:
        raise OlaneError(
            f"The lane takes no such cost: {error}.", ErrorCode.INVALID_STATE
        ) from None
