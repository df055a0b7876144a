"""The model `anthropic:MODEL`, and the same through Bedrock, Vertex and Foundry."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from olane import Model, hookimpl
from olane.kit import Default
from olane.plugins.models.anthropic._model import AnthropicModel
from olane.plugins.models.anthropic._platforms import Bedrock, Foundry, Vertex

__all__ = ["AnthropicModel"]

# The SDK finds credentials if all the variables of one of these are set.
_WORKLOAD = ("ANTHROPIC_FEDERATION_RULE_ID", "ANTHROPIC_ORGANIZATION_ID")
_CREDENTIALS = (
    ("ANTHROPIC_API_KEY",),
    ("ANTHROPIC_AUTH_TOKEN",),
    ("ANTHROPIC_PROFILE",),
    (*_WORKLOAD, "ANTHROPIC_IDENTITY_TOKEN"),
    (*_WORKLOAD, "ANTHROPIC_IDENTITY_TOKEN_FILE"),
)


def _on_bedrock(model: str, *, region: str | None = None, **settings: Any) -> Model:
    return AnthropicModel(model, _platform=Bedrock(region=region), **settings)


def _on_vertex(
    model: str, *, region: str | None = None, project: str | None = None, **settings: Any
) -> Model:
    return AnthropicModel(model, _platform=Vertex(region=region, project=project), **settings)


def _on_foundry(model: str, **settings: Any) -> Model:
    return AnthropicModel(model, _platform=Foundry(), **settings)


@hookimpl
def olane_models() -> Mapping[str, Callable[[str], Model]]:
    return {
        "anthropic": AnthropicModel,
        Bedrock.provider: _on_bedrock,
        Vertex.provider: _on_vertex,
        Foundry.provider: _on_foundry,
    }


@hookimpl
def olane_defaults() -> Iterable[Default]:
    has_credentials = any(
        all(os.environ.get(name, "").strip() for name in names) for names in _CREDENTIALS
    )
    lacks = None if has_credentials else "For Claude, set ANTHROPIC_API_KEY."
    return [Default("model", "anthropic", rank=10, lacks=lacks)]
