"""Files in the results of a lane's calls. On the wire each has its bytes, as `base64`."""

from typing import Any

from olane import Call, OlaneError
from olane.kit import LaneCall, with_files


def is_asked_by_a_model(call: Call) -> bool:
    """Then plain bytes in the result count as a file, since base64 would mean nothing to it."""
    return isinstance(call, LaneCall) and call.runner.calls.files_aside(call.key).bytes_too


def with_the_files_in_it(result: Any) -> Any:
    try:
        return with_files(result)
    except OlaneError:  # it only looks like a file, and the result of a call must not be lost
        return result
