"""An Olane capability that sends mail."""

import os
from collections.abc import Iterable

from olane import Capability, hookimpl
from olane_capability_email._capability import SendEmail
from olane_capability_email._settings import Smtp

__all__ = ["SendEmail", "Smtp"]

olane_api = 1


@hookimpl
def olane_capabilities() -> Iterable[Capability]:
    return [SendEmail(Smtp.from_environment(os.environ))]
