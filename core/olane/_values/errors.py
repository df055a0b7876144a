"""Errors, each with a code that survives the wire."""

import difflib
import logging
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

logger = logging.getLogger("olane")


class ErrorCode(IntEnum):
    UNKNOWN = 4001
    NOT_FOUND = 4002
    NOT_IMPLEMENTED = 4003
    NOT_CONFIGURED = 4004
    NOT_AUTHORIZED = 4005
    MISSING_PARAMETERS = 4006
    INVALID_PARAMETERS = 4007
    INVALID_RESPONSE = 4008
    INVALID_REQUEST = 4009
    INVALID_STATE = 4010
    INVALID_ACTION = 4011
    INVALID_CREDENTIALS = 4012
    TRANSPORT_NOT_SUPPORTED = 4013
    FAILED_TO_DIAL_TARGET = 4014
    INVALID_CAPABILITY = 4015
    CONNECTION_LIMIT_REACHED = 4016
    TIMEOUT = 4017
    INTERNAL_ERROR = 4018
    SEND_FAILED = 4019
    RECEIVE_FAILED = 4020


_CODES = frozenset(ErrorCode)
# By name, since each database driver has an `OperationalError` of its own (PEP 249).
_TRANSIENT = frozenset({"ConnectionError", "TimeoutError", "gaierror", "OperationalError"})


class Suspended(BaseException):
    """Unwinds a tool or a capability when its lane must wait. Catching it changes nothing."""


class OlaneError(Exception):
    """The base of all that Olane raises. A tool may raise it to choose the code."""

    code = ErrorCode.INVALID_REQUEST

    def __init__(self, message: str, code: int | None = None, details: Any = None) -> None:
        super().__init__(message)
        self.message = message
        self.details = details
        if code is not None:
            self.code = ErrorCode(code) if code in _CODES else ErrorCode.UNKNOWN

    def as_json(self) -> dict[str, Any]:
        return {"code": int(self.code), "message": self.message, "details": self.details}


class UnknownOutcomeError(OlaneError):
    """A call started, and nobody knows whether it took effect."""

    code = ErrorCode.TIMEOUT


class NotSentError(OlaneError):
    """A transport could not reach a node, so the call did not run. It never crosses the wire."""

    code = ErrorCode.FAILED_TO_DIAL_TARGET


class TransientError(OlaneError):
    """One of the application's callbacks failed, in a way that is worth another try."""

    code = ErrorCode.NOT_CONFIGURED


class ModelError(OlaneError):
    """A model gave no reply. With `retry_after` (seconds; 0 if unknown) it is asked again."""

    code = ErrorCode.INVALID_RESPONSE

    def __init__(
        self, message: str, code: int | None = None, *, retry_after: float | None = None
    ) -> None:
        super().__init__(message, code)
        self.retry_after = retry_after


class StoreError(OlaneError):
    """The store cannot be read or written, or what it holds is damaged."""

    code = ErrorCode.INTERNAL_ERROR


class DamageError(StoreError):
    """What the store holds is not what was written, so no second try would help."""


class OwnershipError(StoreError):
    """Another host owns the lane, or wrote to it first."""

    code = ErrorCode.INVALID_STATE


def is_transient(error: BaseException) -> bool:
    """Whether a network or a database was out of reach. Libraries wrap the error that says so."""
    cause: BaseException | None = error
    for _ in range(10):
        names = {kind.__name__ for kind in type(cause).__mro__}
        if names & _TRANSIENT:
            return True
        cause = cause and (cause.__cause__ or cause.__context__)
    return False


def invalid_parameters(message: str) -> OlaneError:
    return OlaneError(message, ErrorCode.INVALID_PARAMETERS)


def did_you_mean(wrong: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence with the near matches, led by a space, or nothing."""
    by_lower = {name.lower(): prefix + name for name in known}
    near = difflib.get_close_matches(wrong[:200].lower(), by_lower, cutoff=0.7)
    return f" Did you mean {' or '.join(by_lower[name] for name in near)}?" if near else ""
