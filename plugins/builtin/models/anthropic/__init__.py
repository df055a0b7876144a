"""The model `anthropic:MODEL`."""

from collections.abc import Callable, Mapping

from olane import Model, hookimpl
from olane.plugins.models.anthropic._model import AnthropicModel

__all__ = ["AnthropicModel"]


@hookimpl
def olane_models() -> Mapping[str, Callable[[str], Model]]:
    return {"anthropic": AnthropicModel}
