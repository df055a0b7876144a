"""Models' prices and context windows, from genai-prices."""

from olane.plugins.prices._published import context_window

__all__ = ["context_window"]
