"""Limits on sizes."""

from attrs import field, frozen
from attrs.validators import ge, le

from olane._values.errors import OlaneError


@frozen(kw_only=True)
class Limits:
    input_bytes: int = 8 * 2**20
    result_bytes: int = 64 * 2**20
    call_bytes: int = 64 * 2**20
    # Deeper values would exhaust Python's stack before they met the limit.
    nesting: int = field(default=200, validator=[ge(1), le(300)])
    lane_depth: int = 5
    # How long a process that owes us an answer may give no sign of life.
    silence_seconds: float = 10

    def check_size(self, what: str, text: str, limit: str) -> None:
        allowed = getattr(self, limit)
        if len(text) * 4 > allowed and (
            len(text) > allowed or len(text.encode(errors="replace")) > allowed
        ):
            raise OlaneError(f"{what} is over the limit of {allowed:,} bytes (Limits.{limit}).")
