"""Which server a model is on, and what it may be sent."""

import os
import re
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from olane import ErrorCode, ModelError, OlaneError
from olane.plugins.models._shared import without_credentials

if TYPE_CHECKING:
    import openai

OPENAI = "https://api.openai.com/v1"
_NO_KEY = "unused"  # the SDK insists on one


class Server:
    def __init__(self, named: str | None, client: "openai.AsyncOpenAI | None") -> None:
        usual = os.environ.get("OPENAI_BASE_URL", "").strip() or OPENAI
        url = str(client.base_url) if client else named or usual
        self.url = _without_secrets(url)
        # The key is meant for one server. A name, which may come from a journal, cannot move it.
        self._is_usual = not client and self.url == _without_secrets(usual)
        self._whole_url = usual if self._is_usual else url
        parts = urlsplit(url)
        has_secrets = bool("@" in parts.netloc or parts.query)
        self.was_named_with_secrets = has_secrets and not (client or self._is_usual)
        host = urlsplit(self.url).hostname or ""
        self.is_openai = f".{host}".endswith(".api.openai.com")
        self.is_azure_client = bool(client) and _is_azure(client)
        self.is_azure = self.is_azure_client or host.endswith(".openai.azure.com")
        self.has_ollamas_port = urlsplit(self.url).port == 11434

    def new_client(self) -> "openai.AsyncOpenAI":
        import openai

        key = os.environ.get("OPENAI_API_KEY", "").strip() if self._is_usual else ""
        if not key and self.url == OPENAI:
            message = "OpenAI needs a key. Set OPENAI_API_KEY, or name a server: openai:MODEL@URL."
            raise ModelError(message, ErrorCode.INVALID_CREDENTIALS)
        return openai.AsyncOpenAI(
            api_key=key or _NO_KEY,
            base_url=self._whole_url,
            max_retries=0,
            default_headers=None if self._is_usual else _anonymous_headers(),
        )

    async def ollamas_window(self, client: "openai.AsyncOpenAI", model: str) -> int | None:
        """The context that Ollama has loaded a model with. Versions before 0.10 do not tell."""
        import openai

        try:
            loaded: Any = await client.get(
                self.url.removesuffix("/v1") + "/api/ps",
                cast_to=object,
                options={"security": {"bearer_auth": True}, "timeout": 5},
            )
            for each in loaded["models"]:
                if each["name"].lower() in (model.lower(), f"{model}:latest".lower()):
                    return int(each["context_length"]) or None
        except (openai.APIError, LookupError, TypeError, ValueError):
            pass
        return None


def split_name(name: str) -> tuple[str, str | None]:
    """`MODEL` or `MODEL@URL`."""
    model, *urls = re.split(r"@(?=https?://)", name, maxsplit=1, flags=re.IGNORECASE)
    if not model or "@localhost" in model or re.search(r"@[\d.]+:\d", model):
        message = "Name the model as openai:MODEL or openai:MODEL@http://HOST:PORT/v1."
        raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
    return model, urls[0] if urls else None


def _is_azure(client: object) -> bool:
    import openai

    return isinstance(client, openai.AsyncAzureOpenAI)


def _anonymous_headers() -> dict[str, Any]:
    """They undo what the SDK takes from the environment, which is meant for the usual server."""
    import openai

    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    names = {line.partition(":")[0].strip() for line in lines if ":" in line}
    names |= {"OpenAI-Organization", "OpenAI-Project"}
    omitted: dict[str, Any] = {n: openai.omit for n in names if n.lower() != "authorization"}
    return omitted | {"Authorization": f"Bearer {_NO_KEY}"}


def _without_secrets(url: str) -> str:
    """A base URL without its user, password and query."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return without_credentials(url)
    except ValueError:
        pass
    message = "The base URL of an OpenAI server must look like http://localhost:11434/v1."
    raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
