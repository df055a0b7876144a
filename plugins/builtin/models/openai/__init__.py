"""The model `openai:MODEL`, for OpenAI and the servers that speak its Chat Completions API."""

from collections.abc import Callable, Mapping

from olane import Model, hookimpl
from olane.plugins.models.openai._model import OpenAIModel

__all__ = ["OpenAIModel"]


@hookimpl
def olane_models() -> Mapping[str, Callable[[str], Model]]:
    return {"openai": OpenAIModel}
