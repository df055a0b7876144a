"""The transports `ipc` and `tcp://HOST:PORT`, on ZeroMQ."""

from collections.abc import Callable, Mapping

from olane import hookimpl
from olane.kit import Transport


def _from_url(url: str) -> Transport:
    from olane.plugins.transports.zeromq.transport import ZeroMQTransport

    return ZeroMQTransport(url)


@hookimpl
def olane_transports() -> Mapping[str, Callable[[str], Transport]]:
    return {"ipc": _from_url, "tcp": _from_url}


@hookimpl
def olane_commands() -> Mapping[str, str]:
    return {name: f"{__name__}.commands:{name}_command" for name in ("leader", "keys")}
