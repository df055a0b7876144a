"""The transport `nats://HOST:PORT`."""

from collections.abc import Callable, Mapping

from olane import hookimpl
from olane.kit import Transport


def _from_url(url: str) -> Transport:
    from olane_transport_nats.transport import NatsTransport

    return NatsTransport(url)


@hookimpl
def olane_transports() -> Mapping[str, Callable[[str], Transport]]:
    return {"nats": _from_url}
