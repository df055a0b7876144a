"""The model `anthropic:MODEL`."""

import os
from collections.abc import Callable, Iterable, Mapping

from olane import Model, hookimpl
from olane.kit import Default
from olane.plugins.models.anthropic._model import AnthropicModel

__all__ = ["AnthropicModel"]


@hookimpl
def olane_models() -> Mapping[str, Callable[[str], Model]]:
    return {"anthropic": AnthropicModel}


@hookimpl
def olane_defaults() -> Iterable[Default]:
    has_key = os.environ.get("ANTHROPIC_API_KEY", "").strip()
    lacks = None if has_key else "For Claude, set ANTHROPIC_API_KEY."
    return [Default("model", "anthropic", rank=10, lacks=lacks)]
