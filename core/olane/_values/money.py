"""Prices, and amounts of US dollars.

Amounts are added up as whole nanodollars. That is exact in Python and in SQL alike, and does not
depend on the application's `decimal` context.
"""

from contextlib import suppress
from decimal import Context, Decimal, InvalidOperation, localcontext
from functools import cached_property
from typing import Any, TypeAlias

from attrs import fields, frozen
from msgspec.structs import astuple

from olane._values.errors import invalid_parameters
from olane.records import Dollars, Usage

Amount: TypeAlias = Decimal | float | str

EXACT = Context(prec=40)
_MOST_DOLLARS = 10**6


def _parsed(amount: Any) -> Decimal:
    with suppress(InvalidOperation):
        number = Decimal(str(amount), EXACT)
        if number.is_finite() and 0 <= number < _MOST_DOLLARS:
            return number
    raise ValueError(f"{amount!r:.80} is not an amount of US dollars from 0 to a million")


def to_nanodollars(amount: Amount) -> int:
    """Raises `ValueError`."""
    return round(_parsed(amount).scaleb(9, EXACT))


def dollars_text(nanodollars: int) -> Dollars:
    whole, fraction = divmod(nanodollars, 10**9)
    return f"{whole}.{fraction:09}".rstrip("0").rstrip(".")


def is_sound(usage: Usage) -> bool:
    """It comes from a plugin."""
    return type(usage) is Usage and all(type(count) is int for count in astuple(usage))


@frozen(kw_only=True)
class Price:
    """US dollars for a million tokens, or for a thousand searches.

    Cache reads and writes cost as much as other input unless they are given. For anything else,
    such as tiers, override `of`.
    """

    input: Amount
    output: Amount
    cache_read: Amount | None = None
    cache_write: Amount | None = None
    cache_write_1h: Amount | None = None
    web_search: Amount | None = None
    file_search: Amount | None = None

    def __attrs_post_init__(self) -> None:
        for name in (each.name for each in fields(Price)):
            rate = getattr(self, name)
            if rate is None and name not in ("input", "output"):
                continue
            try:
                _parsed(rate)
            except ValueError as error:
                raise invalid_parameters(f"A price's {name}: {error}.") from None

    @cached_property
    def is_free(self) -> bool:
        """Whatever is used, and even if the model reports no usage."""
        rates = [getattr(self, each.name) for each in fields(Price)]
        return type(self).of is Price.of and not any(_parsed(rate or 0) for rate in rates)

    def of(self, usage: Usage) -> Decimal | None:
        """What one request cost. None if it used something that has no price here."""
        cache_read = self.input if self.cache_read is None else self.cache_read
        cache_write = self.input if self.cache_write is None else self.cache_write
        cache_write_1h = cache_write if self.cache_write_1h is None else self.cache_write_1h
        uncached = usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens
        parts = [
            (uncached, self.input, 10**6),
            (usage.output_tokens, self.output, 10**6),
            (usage.cache_read_tokens, cache_read, 10**6),
            (usage.cache_write_tokens - usage.cache_write_1h_tokens, cache_write, 10**6),
            (usage.cache_write_1h_tokens, cache_write_1h, 10**6),
            (usage.web_searches, self.web_search, 1000),
            (usage.file_searches, self.file_search, 1000),
        ]
        total = Decimal(0)
        with localcontext(EXACT):
            for count, rate, per in parts:
                if count < 0 or (count and rate is None):
                    return None
                total += count * _parsed(rate) / per if count else 0
        return total
