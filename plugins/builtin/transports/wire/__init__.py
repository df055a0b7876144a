"""The wire protocol of `docs/protocol.md`. A transport adds links and a directory to it."""

from olane.plugins.transports.wire._link import Link, Request
from olane.plugins.transports.wire._transport import WireTransport

__all__ = ["Link", "Request", "WireTransport"]
