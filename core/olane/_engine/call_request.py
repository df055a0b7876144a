"""What is asked of the call path."""

from collections.abc import Callable

from msgspec import Struct

from olane.records import Json


class CallRequest(Struct, gc=False):
    """`may_suspend` says that every call around this one is safe to run again."""

    key: str
    address: str
    method: str | None
    arguments: Json
    may_suspend: bool = True
    is_cut_off: Callable[[], bool] | None = None  # see `InnerCalls._has_cut_off`
    caller_acts: bool = True  # on the result, other than through calls that are recorded
