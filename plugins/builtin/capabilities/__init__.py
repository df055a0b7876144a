"""The built-in capabilities. Each is a module of its own; these two are in almost every set."""

from olane.plugins.capabilities._history import history_of
from olane.plugins.capabilities._loaders import prompts_of
from olane.plugins.capabilities._names import legal_names
from olane.plugins.capabilities.evaluate import Evaluate
from olane.plugins.capabilities.execute import Execute

__all__ = ["Evaluate", "Execute", "history_of", "legal_names", "prompts_of"]
