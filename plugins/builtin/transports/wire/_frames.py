"""JSON-RPC frames."""

import json
from typing import Any, TypeAlias

from olane import ErrorCode, OlaneError, UnknownOutcomeError
from olane.kit import describe, from_json, to_json

VERSION = 1
Request: TypeAlias = dict[str, Any]
_ENVELOPE_DEPTH = 8  # around a value of the deepest nesting allowed
_CODES = frozenset(ErrorCode)
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


def request(message: Request) -> bytes:
    """The message must hold only JSON's own types."""
    return _bytes(f'{{"jsonrpc":"2.0","olane":{VERSION},{_encode(message)[1:]}')


def success(request_id: Any, data: str) -> bytes:
    spelt = request_id if type(request_id) is int else _encode(request_id)
    return _bytes(f'{{"jsonrpc":"2.0","id":{spelt},"result":{{"success":true,"data":{data}}}}}')


def failure(request_id: Any, error: OlaneError) -> bytes:
    try:
        details = from_json(to_json(error.details))
    except (TypeError, ValueError):
        details = None
    told = {"code": int(error.code), "message": describe(error)[:100_000], "details": details}
    if isinstance(error, UnknownOutcomeError):
        told["unknownOutcome"] = True
    result = {"success": False, "error": told}
    return _bytes(_encode({"jsonrpc": "2.0", "id": request_id, "result": result}))


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def parse(data: bytes, nesting: int) -> dict[str, Any]:
    try:
        message = from_json(data.decode(), nesting + _ENVELOPE_DEPTH)
    except ValueError as error:
        raise OlaneError(f"The frame is not JSON: {str(error)[:200]}.") from error
    if type(message) is not dict or type(message.get("id")) not in (int, str, type(None)):
        raise OlaneError('A frame must be an object, whose "id" is a string or an integer.')
    return message


def check_request(message: Request) -> None:
    if (version := message.get("olane", VERSION)) != VERSION:
        raise OlaneError(
            f"The request has protocol version {version!r:.20}, and this Olane speaks {VERSION}.",
            ErrorCode.NOT_IMPLEMENTED,
        )
    if message.get("jsonrpc") != "2.0" or message.get("id") is None:
        raise OlaneError('A request needs "jsonrpc": "2.0" and an "id".')


def outcome(result: Any) -> Any:
    """The data of a reply, or the error that it stands for."""
    try:
        if result["success"] is True:
            return result["data"]
        told = result["error"]
        kind = UnknownOutcomeError if told.get("unknownOutcome") else OlaneError
        code = told["code"] if told["code"] in _CODES else ErrorCode.UNKNOWN
        return kind(str(told["message"]), code, told.get("details"))
    except (AttributeError, KeyError, TypeError):
        return UnknownOutcomeError("The reply is malformed.", ErrorCode.INVALID_RESPONSE)
