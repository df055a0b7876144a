"""The built-in capabilities."""

from olane.plugins.capabilities.evaluate import Evaluate
from olane.plugins.capabilities.execute import Execute

__all__ = ["Evaluate", "Execute"]
