"""Building a pydantic-ai model, and what differs between the SDKs behind them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import MCPServerTool

from olane import ErrorCode, ModelError, OlaneError
from olane.kit import redacted_message
from olane.plugins.models._shared import check_key, without_credentials

_KEYS_IN_A_CLIENT = (
    "api_key",  # OpenAI, Anthropic, Groq
    "auth_token",
    "_api_client.api_key",  # Google
    "_api_client._credentials.token",
    "sdk_configuration.security.api_key",  # Mistral
    "_request_signer._auth_token.token",  # Bedrock
)
_is_asking = ContextVar("olane_is_asking", default=False)


def build(wanted: str | Model) -> Model:
    model = _by_name(wanted) if isinstance(wanted, str) else wanted
    if not isinstance(model, Model):
        raise TypeError(f"Expected 'PROVIDER:MODEL' or a pydantic-ai model, got {type(model)}.")
    if isinstance(unwrapped(model), FallbackModel):
        raise TypeError("In place of a FallbackModel, give Olane a list: model=[first, second].")
    if model.system == "ollama":
        raise _ollama_error()
    for key in _keys(model):
        check_key(key)
    if events := _in_client(model, "meta.events"):
        event = "needs-retry.bedrock-runtime.ConverseStream"
        events.register_first(event, _refuse_retry, unique_id="olane-no-retries")
    return model


def _by_name(name: str) -> Model:
    provider, _, model = name.partition(":")
    if not (provider and model):
        message = f"Name the model as pydantic-ai:PROVIDER:MODEL, got 'pydantic-ai:{name}'."
        raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
    if provider == "ollama":
        raise _ollama_error()
    try:
        return infer_model(name)
    except Exception as error:  # each SDK has its own for missing credentials
        # The rest is advice on pydantic-ai's own agent.
        cause = redacted_message(error).partition(" To try Pydantic AI")[0]
        message = f"The model 'pydantic-ai:{name}' cannot be set up. {cause}"
        if isinstance(error, UserError) and "environment variable" in cause:
            raise ModelError(message, ErrorCode.INVALID_CREDENTIALS) from None
        raise OlaneError(message, ErrorCode.NOT_CONFIGURED) from None


def _ollama_error() -> OlaneError:
    return OlaneError(
        "Ollama cuts a long prompt in silence, which pydantic-ai does not notice. "
        "Name the model as openai:MODEL@http://localhost:11434/v1.",
        ErrorCode.NOT_CONFIGURED,
    )


def unwrapped(model: Model) -> Model:
    while isinstance(model, WrapperModel):
        model = model.wrapped
    return model


def can_stream(model: Model) -> bool:
    return type(unwrapped(model)).request_stream is not Model.request_stream


def whereabouts(model: Model) -> dict[str, Any]:
    """One provider may have several APIs, and one of Google's endpoints serves every project."""
    inner = unwrapped(model)
    found = {
        "api": type(inner).__name__,
        "endpoint": inner.base_url and without_credentials(inner.base_url),
        "project": _in_client(model, "_api_client.project"),
        "location": _in_client(model, "_api_client.location"),
    }
    return {name: value for name, value in found.items() if value}


def secrets(model: Model, settings: Mapping[str, Any], hosted_tools: Iterable[Any]) -> list[str]:
    """All that a server might quote in an error."""
    variables = model.provider.credential_env_vars if model.provider else ()
    found = [*_keys(model), *(os.environ.get(name, "") for name in variables)]
    found += (settings.get("extra_headers") or {}).values()
    for tool in hosted_tools:
        if isinstance(tool, MCPServerTool):
            found += [tool.authorization_token or "", *(tool.headers or {}).values()]
    return found


def _keys(model: Model) -> list[str]:
    found = (_in_client(model, path) for path in _KEYS_IN_A_CLIENT)
    return [key for key in found if isinstance(key, str)]


def _in_client(model: Model, path: str) -> Any:
    with suppress(AttributeError):
        return attrgetter(f"provider.client.{path}")(model)
    return None


@contextmanager
def no_retries() -> Iterator[None]:
    """For boto3, which has no setting for one request. Other users of its client still retry."""
    token = _is_asking.set(True)
    try:
        yield
    finally:
        _is_asking.reset(token)


def _refuse_retry(**_: Any) -> bool | None:
    return False if _is_asking.get() else None
