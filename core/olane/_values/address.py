"""Addresses."""

import re

from olane._values.errors import ErrorCode, OlaneError

_FORM = re.compile(r"[oO]://(?:leader/)?((?:(?!\.\.?(?:/|$))[\w.@+=:~-]+(?:/|$))+)")


class Address(str):
    """`o://name` or `o://name/sub/path`, in its one spelling: `o://leader/name` is `o://name`."""

    __slots__ = ()

    def __new__(cls, text: str) -> "Address":
        match = _FORM.fullmatch(text) if isinstance(text, str) and len(text) <= 1024 else None
        if not match:
            raise OlaneError(
                f"{text!r:.100} is not an address. Write it as o://name or o://name/path.",
                ErrorCode.INVALID_REQUEST,
            )
        path = match[1].removesuffix("/")
        while path.startswith("leader/"):
            path = path.removeprefix("leader/")
        return super().__new__(cls, f"o://{path}")

    @property
    def path(self) -> str:
        return self.removeprefix("o://")


HOST = "o://host"
CAPABILITIES = "o://capabilities"
