"""JSON-RPC frames."""

from typing import Any, TypeAlias

import msgspec

from olane import ErrorCode, OlaneError, UnknownOutcomeError
from olane.kit import from_json, redacted_message, to_json

VERSION = 1
Request: TypeAlias = dict[str, Any]
_ENVELOPE_DEPTH = 8  # around a value of the deepest nesting allowed
_encode = msgspec.json.Encoder().encode


def request(message: Request) -> bytes:
    """A call's `params` are already in JSON's own types, and are the bulk of it."""
    if "address" not in message or not str(message["method"]).isascii():
        message = from_json(to_json(message, 400), 400)
    return _encode({"jsonrpc": "2.0", "olane": VERSION} | message)


def success(request_id: Any, data: str) -> bytes:
    form = b'{"jsonrpc":"2.0","id":%b,"result":{"success":true,"data":%b}}'
    return form % (_encode(request_id), data.encode())


def failure(request_id: Any, error: OlaneError) -> bytes:
    try:
        details = from_json(to_json(error.details))
    except (TypeError, ValueError):
        details = None
    told = {
        "code": int(error.code),
        "message": redacted_message(error)[:100_000],
        "details": details,
    }
    if isinstance(error, UnknownOutcomeError):
        told["unknownOutcome"] = True
    result = {"success": False, "error": told}
    return to_json({"jsonrpc": "2.0", "id": request_id, "result": result}, 400).encode()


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
        return kind(str(told["message"]), told["code"], told.get("details"))
    except (AttributeError, KeyError, TypeError):
        return UnknownOutcomeError("The reply is malformed.", ErrorCode.INVALID_RESPONSE)


def joined(pieces: list[str], nesting: int) -> Any:
    """As `outcome`, for data that came ahead of its reply."""
    try:
        return from_json("".join(pieces), nesting + _ENVELOPE_DEPTH)
    except ValueError:
        return UnknownOutcomeError("The reply is malformed.", ErrorCode.INVALID_RESPONSE)
