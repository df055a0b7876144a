"""Where Claude is served: the Claude API, Amazon Bedrock, Google Vertex AI, Microsoft Foundry.

A model's name and settings may come from a journal or a remote caller. So they choose at most a
region of the provider's own, and any other address for the credentials is the environment's.
"""

import os
import re
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from attrs import evolve

from olane import ErrorCode, OlaneError
from olane.plugins.models._files import FileLimits
from olane.plugins.models._shared import without_credentials

if TYPE_CHECKING:
    import anthropic

Client: TypeAlias = (
    "anthropic.AsyncAnthropic | anthropic.AsyncAnthropicBedrock | anthropic.AsyncAnthropicVertex"
    " | anthropic.AsyncAnthropicBedrockMantle"
)

# Sizes are before base64, which adds a third. Each request leaves 2 MB for its text.
_LIMITS = FileLimits(
    image_bytes=7_500_000,
    request_bytes=22_500_000,
    request_files=100,
    image_pixels=8000,
    many_files=20,
    pixels_among_many=2000,
)


class Platform:
    """The Claude API. With a `client`, that says where the requests go."""

    provider: ClassVar = "anthropic"
    title: ClassVar = "Anthropic"
    credentials: ClassVar = "ANTHROPIC_API_KEY"
    limits: ClassVar = _LIMITS
    hosted_tools: ClassVar[tuple[str, ...]] = ("web_search", "web_fetch", "code_execution")
    has_automatic_caching: ClassVar = True

    def __init__(self, client: Any = None) -> None:
        self._client = client

    @cached_property
    def url(self) -> str:
        """Read once, so that requests go where the journal says that they do."""
        return str(self._client.base_url) if self._client else self._usual_url()

    def _usual_url(self) -> str:
        return _variable("ANTHROPIC_BASE_URL") or "https://api.anthropic.com"

    def identity(self) -> dict[str, Any]:
        return {"endpoint": without_credentials(self.url)}

    def new_client(self) -> Client:
        import anthropic

        # Without the variable, a profile may name a server of its own.
        url = None if self.url == "https://api.anthropic.com" else self.url
        return anthropic.AsyncAnthropic(base_url=url, max_retries=0)


class Bedrock(Platform):
    provider = "anthropic-bedrock"
    title = "Amazon Bedrock"
    credentials = "your AWS credentials or AWS_BEARER_TOKEN_BEDROCK"
    limits = evolve(_LIMITS, image_bytes=3_750_000, request_bytes=13_500_000)
    hosted_tools = ()
    has_automatic_caching = False

    def __init__(self, client: Any = None, *, region: str | None = None) -> None:
        super().__init__(client)
        _require_extra("bedrock", "boto3")  # which signs requests and reads the stream
        if client:
            self._region = client.aws_region
        else:
            self._region = _place("region", region, "AWS_REGION", "AWS_DEFAULT_REGION")

    def _usual_url(self) -> str:
        usual = f"https://bedrock-runtime.{self._region}.amazonaws.com"
        return _variable("ANTHROPIC_BEDROCK_BASE_URL") or usual

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"region": self._region}

    def new_client(self) -> Client:
        import anthropic

        return anthropic.AsyncAnthropicBedrock(
            aws_region=self._region, base_url=self.url, max_retries=0
        )


class Vertex(Platform):
    provider = "anthropic-vertex"
    title = "Vertex AI"
    credentials = "your Google application default credentials"
    limits = evolve(_LIMITS, image_bytes=3_750_000, request_bytes=21_000_000)
    hosted_tools = ("web_search",)
    has_automatic_caching = False

    def __init__(
        self, client: Any = None, *, region: str | None = None, project: str | None = None
    ) -> None:
        super().__init__(client)
        if client:
            self._region = client.region
            self._project = client.project_id
        else:
            _require_extra("vertex", "google.auth")
            self._region = _place("region", region, "CLOUD_ML_REGION")
            self._project = _place("project", project, "ANTHROPIC_VERTEX_PROJECT_ID")

    def _usual_url(self) -> str:
        if self._region == "global":
            server = "aiplatform.googleapis.com"
        elif self._region in ("us", "eu"):
            server = f"aiplatform.{self._region}.rep.googleapis.com"
        else:
            server = f"{self._region}-aiplatform.googleapis.com"
        return _variable("ANTHROPIC_VERTEX_BASE_URL") or f"https://{server}/v1"

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"region": self._region, "project": self._project}

    def new_client(self) -> Client:
        import anthropic

        return anthropic.AsyncAnthropicVertex(
            region=self._region, project_id=self._project, base_url=self.url, max_retries=0
        )


class Foundry(Platform):
    provider = "anthropic-foundry"
    title = "Microsoft Foundry"
    credentials = "ANTHROPIC_FOUNDRY_API_KEY"

    def __init__(self, client: Any = None) -> None:
        super().__init__(client)
        if not self.url:
            raise _not_configured(
                f"{self.title} needs ANTHROPIC_FOUNDRY_RESOURCE or ANTHROPIC_FOUNDRY_BASE_URL."
            )

    def _usual_url(self) -> str:
        resource = _variable("ANTHROPIC_FOUNDRY_RESOURCE")
        of_resource = resource and f"https://{resource}.services.ai.azure.com/anthropic"
        return _variable("ANTHROPIC_FOUNDRY_BASE_URL") or of_resource

    def new_client(self) -> Client:
        import anthropic

        key = _variable(self.credentials) or None
        return anthropic.AsyncAnthropicFoundry(api_key=key, base_url=self.url, max_retries=0)


def platform_of(client: Any) -> Platform:
    if client is None:
        return Platform()
    import anthropic

    if isinstance(client, (anthropic.AsyncAnthropicBedrock, anthropic.AsyncAnthropicBedrockMantle)):
        return Bedrock(client)
    if isinstance(client, anthropic.AsyncAnthropicVertex):
        return Vertex(client)
    if isinstance(client, anthropic.AsyncAnthropicFoundry):
        return Foundry(client)
    if isinstance(client, anthropic.AsyncAnthropic):
        return Platform(client)
    raise TypeError(
        "client must be one of the SDK's async clients, such as AsyncAnthropic or "
        f"AsyncAnthropicBedrock, got {type(client).__name__}."
    )


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _place(setting: str, given: str | None, *variables: str) -> str:
    """A region becomes part of a host's name, so it has no dot."""
    value = given or next(filter(None, map(_variable, variables)), None)
    if value is None:
        raise _not_configured(f"It needs a {setting}. Set {variables[0]}, or add {setting}=...")
    pattern = r"[a-z0-9-]+" if setting == "region" else r"[a-z0-9][a-z0-9.:-]*"
    if not re.fullmatch(pattern, str(value)):
        raise _not_configured(f"{value!r:.80} is not the id of a {setting}.")
    return str(value)


def _require_extra(extra: str, module: str) -> None:
    if not (find_spec(module.partition(".")[0]) and find_spec(module)):
        raise _not_configured(
            f"The model 'anthropic-{extra}' needs an extra: pip install \".[{extra}]\""
        )


def _not_configured(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.NOT_CONFIGURED)
