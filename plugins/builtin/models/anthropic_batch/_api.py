"""The Message Batches API, through the official SDK."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import quote

from attrs import Factory, frozen

from olane.kit import redacted_message
from olane.plugins.models._shared import without_keys
from olane.plugins.models.anthropic._platforms import platform_of

if TYPE_CHECKING:
    import anthropic
    from anthropic.types.messages import MessageBatch

Results: TypeAlias = Mapping[str, Mapping[str, Any]]  # by `custom_id`
_PATH = "/v1/messages/batches"
_PAGE = 1000
_SILENCE_SECONDS = 60  # and not the SDK's ten minutes, since other batches wait behind this one
_RETRY_HEADERS = ("retry-after", "x-should-retry")


@frozen
class Refusal:
    """An error of the API, as data that can be stored."""

    status: int
    body: Any
    headers: dict[str, str] = Factory(dict)


class ApiError(Exception):
    """A call that failed. It has a `refusal` if Anthropic answered. Its text has no key."""

    def __init__(self, message: str, refusal: Refusal | None = None) -> None:
        super().__init__(message)
        self.refusal = refusal

    @property
    def is_not_found(self) -> bool:
        return self.refusal is not None and self.refusal.status in (404, 410)


def request_line(custom_id: str, params: bytes) -> bytes:
    return b'{"custom_id":"%b","params":%b}' % (custom_id.encode(), params)


def size_of(batch: "MessageBatch") -> int:
    counts = batch.request_counts
    return counts.processing + counts.succeeded + counts.errored + counts.canceled + counts.expired


class Api:
    def __init__(self, client: "anthropic.AsyncAnthropic", headers: Mapping[str, str]) -> None:
        self.client = client
        self.headers = dict(headers)
        self._options: dict[str, Any] = {"extra_headers": self.headers, "timeout": _SILENCE_SECONDS}

    @property
    def key_digest(self) -> str:
        """Another key may be of another workspace, which cannot see this one's batches."""
        key = self.client.api_key or self.client.auth_token or ""
        return sha256(key.encode()).hexdigest()[:8]

    async def create(self, lines: Sequence[bytes]) -> str:
        from anthropic.types.messages import MessageBatch

        with self._errors():
            # `batches.create` would need each request decoded, only to encode it again.
            batch = await self.client.post(
                _PATH,
                cast_to=MessageBatch,
                content=b'{"requests":[%b]}' % b",".join(lines),
                options={"headers": self.headers},
            )
            if not batch.id:
                raise ValueError("the batch has no id")
            return batch.id

    async def newest_time(self) -> float:
        with self._errors():
            page = await self.client.messages.batches.list(limit=1, **self._options)
            return page.data[0].created_at.timestamp() if page.data else 0

    async def find(self, not_before: float, count: int) -> list[str]:
        """The ids of the batches of this size since then, oldest first."""
        found = []
        batches = self.client.messages.batches
        with self._errors():
            async for batch in batches.list(limit=_PAGE, **self._options):
                if batch.created_at.timestamp() < not_before:
                    break
                if size_of(batch) == count:
                    found.append(batch.id)
        return found[::-1]

    async def results(self, batch_id: str) -> Results | None:
        """None until the batch has ended. Results that are gone give an error `is_not_found`."""
        import httpx2

        with self._errors():
            batches = self.client.messages.batches
            batch = await batches.retrieve(batch_id, **self._options)
            if batch.archived_at:
                raise ApiError("Its results are no longer kept.", Refusal(410, None))
            if batch.processing_status != "ended":
                return None
            # Not from `results_url`, which would take the key past a gateway.
            response = await self.client.get(
                f"{_PATH}/{quote(batch_id, safe='')}/results",
                cast_to=httpx2.Response,
                options={"headers": self.headers, "timeout": _SILENCE_SECONDS},
            )
            lines = map(json.loads, filter(bytes.strip, response.content.split(b"\n")))
            results = {line["custom_id"]: line["result"] for line in lines}
            if len(results) != size_of(batch):
                raise ValueError(f"it has {len(results)} of {size_of(batch)} results")
            return results

    async def cancel(self, batch_id: str) -> None:
        with self._errors():
            await self.client.messages.batches.cancel(batch_id, **self._options)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        import anthropic

        try:
            yield
        except anthropic.APIStatusError as error:
            given = error.response.headers
            headers = {name: given[name] for name in _RETRY_HEADERS if name in given}
            body = json.loads(self._without_keys(json.dumps(error.body)))
            refusal = Refusal(error.status_code, body, headers)
            message = f"Anthropic answered with status {refusal.status}."
            if refusal.status == 401:
                message = f"Anthropic refused the key (401). Check {self._credentials}."
            raise ApiError(message, refusal) from None
        except anthropic.AnthropicError as error:
            cause = self._without_keys(redacted_message(error))
            raise ApiError(f"Anthropic could not be reached. {cause}") from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = self._without_keys(redacted_message(error))
            raise ApiError(f"Anthropic's answer was malformed: {cause}.") from None

    @property
    def _credentials(self) -> str:
        return platform_of(self.client).credentials

    def _without_keys(self, text: str) -> str:
        return without_keys(text, self.client.api_key, self.client.auth_token)
