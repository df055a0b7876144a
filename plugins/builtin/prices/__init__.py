"""Models' prices and context windows: from the user's `prices.toml`, and from genai-prices."""

from collections.abc import Callable, Mapping
from typing import Any

from olane import Price, hookimpl
from olane.plugins.prices import _own, _published
from olane.plugins.prices._published import context_window

__all__ = ["context_window", "how_to_get_prices"]


def how_to_get_prices() -> str:
    """A sentence to show beside a cost that is unknown."""
    own = f"Your own prices go in {_own.path()}."
    if _published.is_installed():
        return own
    return f'For published prices, install the extra of that name: pip install ".[prices]". {own}'


@hookimpl(trylast=True)
def olane_prices() -> Callable[[str, Mapping[str, Any]], Price]:
    own = _own.read()

    def find(name: str, identity: Mapping[str, Any]) -> Price:
        price = _own.find(own, name) or _published.published_price(name, identity)
        if price is None:
            raise LookupError(how_to_get_prices())
        return price

    return find
