"""The user's own prices: a TOML file with a table for each model's name, or pattern of names."""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from attrs import fields_dict

from olane import ErrorCode, OlaneError, Price
from olane.kit import did_you_mean, home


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
        message = f"The prices in {file} cannot be read. {error}"
        raise OlaneError(message, ErrorCode.NOT_CONFIGURED) from error


def _price(name: str, table: Any) -> Price:
    known = fields_dict(Price)
    if not (isinstance(table, dict) and "input" in table and "output" in table):
        raise ValueError(f'{name!r} needs an input and an output, under a line like ["{name}"].')
    if unknown := min(table.keys() - known.keys(), default=None):
        raise ValueError(f"{name!r} has no rate {unknown!r}.{did_you_mean(unknown, known)}")
    return Price(**table)


def find(prices: Mapping[str, Price], name: str) -> Price | None:
    """By the name itself, or else by the first pattern that matches it."""
    matching = (price for pattern, price in prices.items() if fnmatchcase(name, pattern))
    return prices.get(name) or next(matching, None)
