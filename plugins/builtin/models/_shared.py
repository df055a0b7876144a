"""What the models behind a vendor's SDK have in common."""

import asyncio
import re
import time
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from hashlib import sha256
from typing import Any, Generic, Protocol, TypeVar
from urllib.parse import urlsplit

from olane import ErrorCode, Model, ModelError
from olane.kit import from_json
from olane.records import ToolCall

NO_USER_MESSAGE = "(no message)"  # where an API or a template insists on one
MAY_BE_A_KEY = re.compile(r"key|token|secret|auth|cookie|pass|sig", re.IGNORECASE)


class _Closable(Protocol):
    async def close(self) -> None: ...


Client = TypeVar("Client", bound=_Closable)


class SdkModel(Model, Generic[Client]):
    """Uses the client that it was given, or makes one on first use.

    Neither may retry. The lane does, since an SDK neither retries a broken stream nor caps
    Retry-After.
    """

    def __init__(self, given: Client | None) -> None:
        self._given = given
        # A client belongs to one event loop, and `olane.run` in two threads has two.
        self._making: dict[asyncio.AbstractEventLoop, asyncio.Future[Client]] = {}

    @abstractmethod
    def _new_client(self) -> Client: ...

    @cached_property
    def _route(self) -> dict[str, Any]:
        """A gateway may choose the provider by a header or a query. Only digests are recorded."""
        client: Any = self._given
        if client is None:
            return {}
        usual = client.with_options(set_default_headers={}).default_headers
        headers = {name: v for name, v in client.default_headers.items() if name not in usual}
        route = {
            name.lower(): sha256(str(value).encode()).hexdigest()[:8]
            for name, value in (headers | dict(client.default_query)).items()
            if not MAY_BE_A_KEY.search(name)
        }
        return {"route": route} if route else {}

    async def _client(self) -> Client:
        if self._given:
            return self._given
        # Importing an SDK takes about a second, which other lanes should not wait for.
        if (making := self._making.get(loop := asyncio.get_running_loop())) is None:
            making = self._making[loop] = asyncio.ensure_future(asyncio.to_thread(self._new_client))
        return making.result() if making.done() else await asyncio.shield(making)

    async def close(self) -> None:
        making = self._making.pop(asyncio.get_running_loop(), None)
        if making and making.done() and not making.cancelled() and not making.exception():
            await making.result().close()


def arguments_of(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = from_json(call.arguments)
    except ValueError:
        arguments = None  # it was cut short; its answer says so
    return arguments if isinstance(arguments, dict) else {}


def check_settings(settings: Mapping[str, Any], client_class: str) -> None:
    refused = settings.keys() & {"api_key", "base_url", "messages", "system", "tools"}
    if name := min(refused, default=None):
        raise TypeError(
            f"{name} is not a setting. A key or a URL goes in client={client_class}(...)."
        )


def check_key(key: str) -> None:
    """Before the HTTP library does, since its error would quote the key."""
    if not (key.isascii() and key.isprintable()):
        problem = "The API key has a line break or a character outside ASCII. Copy it again."
        raise ModelError(problem, ErrorCode.INVALID_CREDENTIALS)


def without_credentials(url: str) -> str:
    """A base URL without its user, password and query."""
    parts = urlsplit(url.strip())
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def without_keys(text: str, *secrets: str | None) -> str:
    for secret in secrets:
        for part in (secret or "").split():
            text = text.replace(part, "[key]") if len(part) >= 8 else text
    return text


def refusal_code(status: int, *, is_unpaid: bool) -> ErrorCode | None:
    if is_unpaid or status in (402, 403):
        return ErrorCode.NOT_AUTHORIZED
    return ErrorCode.NOT_FOUND if status == 404 else None


def pause_after(
    status: int, headers: Mapping[str, str], *, is_transient: bool = False
) -> float | None:
    """The `retry_after` for an error. `is_transient` is what its body says of it."""
    is_transient = is_transient or status in (408, 409, 429) or status >= 500
    if not {"true": True, "false": False}.get(headers.get("x-should-retry", ""), is_transient):
        return None
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", asked := headers.get(name, "")):
            return float(asked) / per_second
    return _seconds_until(headers.get("retry-after", ""))


def _seconds_until(date: str) -> float:
    from email.utils import mktime_tz, parsedate_tz  # slow to import, and seldom needed

    try:
        parsed = parsedate_tz(date)
        return max(0, mktime_tz(parsed) - time.time()) if parsed else 0
    except (ValueError, OverflowError):
        return 0
