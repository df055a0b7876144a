"""The user's own prices: a TOML file with a table for each model's name, or pattern of names."""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from attrs import evolve, fields_dict

from olane import ErrorCode, OlaneError, Price
from olane.kit import did_you_mean, home

_BATCH = "anthropic-batch:"
_TOKEN_RATES = ("input", "output", "cache_read", "cache_write", "cache_write_1h")


def path() -> Path:
    return Path(os.environ.get("OLANE_PRICES") or home() / "prices.toml").expanduser()


def read() -> dict[str, Price]:
    file = path()
    if not (os.environ.get("OLANE_PRICES") or os.path.exists(file)):  # noqa: PTH110
        return {}
    import tomllib

    try:
        tables = tomllib.loads(file.read_text(encoding="utf-8"))
        return {name: _price(name, table) for name, table in tables.items()}
    except (OSError, ValueError, OlaneError) as error:
        message = f"The prices in {file} cannot be read, so no cost is recorded. {error}"
        raise OlaneError(message, ErrorCode.NOT_CONFIGURED) from error


def _price(name: str, table: Any) -> Price:
    known = fields_dict(Price)
    if not (isinstance(table, dict) and "input" in table and "output" in table):
        raise ValueError(f'{name!r} needs an input and an output, under a line like ["{name}"].')
    if unknown := min(table.keys() - known.keys(), default=None):
        raise ValueError(f"{name!r} has no rate {unknown!r}.{did_you_mean(unknown, known)}")
    return Price(**table)


def find(prices: Mapping[str, Price], name: str) -> Price | None:
    """A batch model with no price of its own has half that of the same model's tokens."""
    if not name.startswith(_BATCH):
        return _matching(prices, name)
    of_batches = {pattern: price for pattern, price in prices.items() if "batch" in pattern}
    if price := _matching(of_batches, name):
        return price
    whole = _matching(prices, name.replace(_BATCH, "anthropic:", 1))
    if whole is None:
        return None
    rates = {rate: getattr(whole, rate) for rate in _TOKEN_RATES}
    halves = {rate: value / 2 for rate, value in rates.items() if value is not None}
    return evolve(whole, **halves)


def _matching(prices: Mapping[str, Price], name: str) -> Price | None:
    """By the name itself, or else by the first pattern that matches it."""
    matching = (price for pattern, price in prices.items() if fnmatchcase(name, pattern))
    return prices.get(name) or next(matching, None)
