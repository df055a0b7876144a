"""The models `openai:MODEL` and `openai-responses:MODEL`, for OpenAI and compatible servers."""

from collections.abc import Callable, Mapping

from olane import Model, hookimpl
from olane.plugins.models.openai._model import OpenAIModel, OpenAIResponsesModel

__all__ = ["OpenAIModel", "OpenAIResponsesModel"]


@hookimpl
def olane_models() -> Mapping[str, Callable[[str], Model]]:
    return {"openai": OpenAIModel, "openai-responses": OpenAIResponsesModel}
