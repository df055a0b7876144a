"""The model `pydantic-ai:PROVIDER:MODEL`, for Gemini, Bedrock and all else that pydantic-ai has."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from olane import ErrorCode, Model, OlaneError, hookimpl

if TYPE_CHECKING:
    from olane.plugins.models.pydantic_ai._model import PydanticAIModel

__all__ = ["PydanticAIModel"]


@hookimpl
def olane_models() -> Mapping[str, Callable[[str], Model]]:
    return {"pydantic-ai": lambda name, **settings: _model_class()(name, **settings)}


def __getattr__(name: str) -> Any:
    if name == "PydanticAIModel":
        return _model_class()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _model_class() -> "type[PydanticAIModel]":
    """Every host imports this module, and pydantic-ai takes most of a second to import."""
    if not find_spec("pydantic_ai"):
        raise OlaneError(
            "The model 'pydantic-ai' needs the extra of that name: pip install \".[pydantic-ai]\"",
            ErrorCode.NOT_CONFIGURED,
        )
    from olane.plugins.models.pydantic_ai._model import PydanticAIModel

    return PydanticAIModel
