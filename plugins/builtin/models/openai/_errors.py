"""What a server said went wrong, in whichever shape it said it, and what that means for a lane."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from olane import ErrorCode, ModelError
from olane.plugins.models._shared import pause_after, refusal_code, without_keys

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|model_context_window_exceeded"
    r"|maximum (context|prompt|model) length|(prompt|input) is too long"
    r"|exceed\w* (the )?(model's |model |available |maximum |max )*(context|token limit)"
    r"|input token count.*exceeds|reduce the length of the (messages|prompt)"
    r"|longer than the model's context|greater than the context length|context length of only"
    r"|max_new_tokens. must be <=",
    re.IGNORECASE,
)
_UNPAID = re.compile(
    r"insufficient_quota|billing_hard_limit|billing_not_active|spend(ing)?.limit"
    r"|insufficient.(balance|credits)",
    re.IGNORECASE,
)
# A client gets one afresh for each request, as from Entra, and does not tell which.
_WEB_TOKEN = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]*")
# In the middle of a stream there is no status to tell these from an outage.
_LASTING = re.compile(r"invalid_|_policy|policy_violation|content_filter|_mismatch|unsupported_")


class ServerError(Exception):
    """`status` is that of the HTTP response, or None for an error in the middle of a stream."""

    def __init__(
        self, body: object, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        self.body = body
        self.headers = headers or {}
        self.is_in_stream = status is None
        self.status = status or _status_in(body)
        self.text = body if isinstance(body, str) else json.dumps(body, default=str)

    @property
    def is_overflow(self) -> bool:
        # A rate limit may advise a shorter prompt too.
        return self.status != 429 and bool(_OVERFLOW.search(self.text))

    def for_the_lane(self, server: str, keys: Iterable[str], *, has_own_client: bool) -> ModelError:
        said = without_keys(_words(self.body) or "It gave no reason", *keys)
        said = _WEB_TOKEN.sub("[key]", said)[:500].rstrip(".")
        request_id = self.headers.get("x-request-id") or self.headers.get("apim-request-id")
        reference = f" The request's id is {request_id:.100}." if request_id else ""
        if self.status == 401:
            fix = "Check OPENAI_API_KEY, which is sent only to OPENAI_BASE_URL or else to OpenAI"
            fix = "Check the client's credentials" if has_own_client else fix
            message = f"{server} refused the API key (401: {said}). {fix}.{reference}"
            return ModelError(message, ErrorCode.INVALID_CREDENTIALS)
        what = "broke off its reply"
        if not self.is_in_stream:
            what = f"answered with an error ({self.status})"
        is_unpaid = bool(_UNPAID.search(self.text))
        return ModelError(
            f"{server} {what}: {said}.{self._hint()}{reference}",
            refusal_code(self.status, is_unpaid=is_unpaid),
            retry_after=None if is_unpaid else pause_after(self.status, self.headers),
        )

    def _hint(self) -> str:
        if re.search(r"/v1/responses|Responses API", self.text):
            return " To speak Responses to this server, name the model openai-responses:MODEL@URL."
        if self.status == 404:
            return " Check the model's name, and that the URL ends in /v1."
        return ""


def _status_in(body: object) -> int:
    details = body if isinstance(body, dict) else {}
    code = str(details.get("code") or details.get("type") or "")
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    return 400 if _LASTING.search(code) else 500


def _words(body: Any) -> str:
    """Google wraps its error in a list, FastAPI has `detail`, and OpenRouter `metadata.raw`."""
    if isinstance(body, list):
        return "; ".join(filter(None, map(_words, body)))
    if not isinstance(body, dict):
        return "" if body is None else " ".join(str(body).split())
    fields = ("error", "message", "detail", "msg", "errors")
    said = next((_words(body[name]) for name in fields if body.get(name)), "")
    if isinstance(body.get("loc"), list):
        said += f" at {'.'.join(map(str, body['loc']))}"
    if isinstance(metadata := body.get("metadata"), dict) and metadata.get("raw"):
        said = f"{said.rstrip('.')}: {_words(_parsed(metadata['raw']))}"
    return said or (json.dumps(body) if body else "")


def _parsed(text: Any) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError):
        return text
