"""Where mail goes out. None of this is the model's to see or to choose."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn, Self

from attrs import field, fields_dict, frozen

from olane import ErrorCode, OlaneError
from olane.kit import did_you_mean
from olane_capability_email._mail import is_address, is_one_line

_PREFIX = "OLANE_SMTP_"
_PORTS = {"starttls": 587, "tls": 465, "none": 25}
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


@frozen(kw_only=True)
class Smtp:
    """Each field is also an environment variable: `host` is `OLANE_SMTP_HOST`."""

    host: str
    sender: str = ""
    sender_name: str = ""
    port: int = 0
    security: str = ""
    user: str = ""
    password: str = field(default="", repr=False)
    ca_file: str = ""
    timeout: float = 60

    def __attrs_post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F:.]*:[0-9a-fA-F.]*", self.host):
            _refuse("host", "must be a host's name alone, with no scheme or port")
        if not is_address(self.sender):
            _refuse("sender", "must be the bare address that mail comes from")
        if not is_one_line(self.sender_name):
            _refuse("sender_name", "must be one line")
        if not 0 <= self.port < 2**16:
            _refuse("port", "must be from 1 to 65535")
        if self.protection not in _PORTS:
            _refuse("security", "must be starttls, tls or none")
        if self.protection == "none" and self.host.lower() not in _THIS_MACHINE:
            _refuse("security", "can be none only for a server on this machine")
        if bool(self.user) != bool(self.password):
            _refuse("password" if self.user else "user", "is missing")
        if not (self.user + self.password).isascii():
            _refuse("user" if self.password.isascii() else "password", "must be ASCII")
        if not 0 < self.timeout < 2**31:
            _refuse("timeout", "must be a number of seconds above 0")

    @property
    def protection(self) -> str:
        return self.security.lower() or ("tls" if self.port == _PORTS["tls"] else "starttls")

    @property
    def endpoint(self) -> tuple[str, int]:
        return self.host, self.port or _PORTS[self.protection]

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self | None:
        """None if no variable is set. A mistake in one is an error that names it."""
        known = {_PREFIX + name.upper(): name for name in fields_dict(cls)}
        values: dict[str, Any] = {}
        for variable, text in environment.items():
            if not (variable.startswith(_PREFIX) and text.strip()):
                continue
            if not (name := known.get(variable)):
                near = did_you_mean(variable.removeprefix(_PREFIX), map(str.upper, known.values()))
                message = f"{variable} is not a setting.{near} There are: {', '.join(known)}."
                raise OlaneError(message, ErrorCode.NOT_CONFIGURED)
            # A file of variables that was saved with CRLF leaves a CR on each value.
            text = text.strip("\r\n") if name == "password" else text.strip()
            try:
                values[name] = {"port": int, "timeout": float}.get(name, str)(text)
            except ValueError:
                _refuse(name, "must be a number")
        return cls(host=values.pop("host", ""), **values) if values else None


def _refuse(name: str, problem: str) -> NoReturn:
    raise OlaneError(f"{_PREFIX}{name.upper()} {problem}.", ErrorCode.NOT_CONFIGURED) from None
