"""A forked child lets go of its parent's sockets and lock files.

Otherwise one that outlives its parent would keep the parent's addresses and ports taken, and peers
would not learn that the parent is gone.
"""

import os
import socket
from contextlib import suppress
from typing import IO, Any
from weakref import WeakSet

from olane.kit import detach_descriptor


class Endpoints:
    """Where one host listens and dials. ZeroMQ hides its sockets, so these identify them."""

    def __init__(self) -> None:
        self.listening: set[str] = set()
        self.dialled: set[str] = set()
        _all_endpoints.add(self)

    def clear(self) -> None:
        self.listening.clear()
        self.dialled.clear()


_all_endpoints: WeakSet[Endpoints] = WeakSet()
lock_files: WeakSet[IO[Any]] = WeakSet()


def _spellings(address: Any) -> set[str]:
    """The endpoints that a socket's address can stand for."""
    if not isinstance(address, tuple):
        return {f"ipc://{address}"}
    host, port = address[:2]
    hosts = (host, f"[{host}]", "0.0.0.0", "[::]")
    return {f"tcp://{each}:{port}" for each in hosts}


def _is_among(descriptor: int, listening: set[str], dialled: set[str]) -> bool:
    with suppress(OSError):  # it is no socket, or has no peer
        found = socket.socket(fileno=descriptor)
        try:
            if found.type != socket.SOCK_STREAM:
                return False
            if listening & _spellings(found.getsockname()):
                return True
            return bool(dialled & _spellings(found.getpeername()))
        finally:
            found.detach()
    return False


def _detach_sockets(listening: set[str], dialled: set[str]) -> None:
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # or wrapping a socket would make it non-blocking for the parent
    try:
        for name in os.listdir("/dev/fd"):  # noqa: PTH208
            if _is_among(int(name), listening, dialled):
                detach_descriptor(int(name))
    finally:
        socket.setdefaulttimeout(timeout)


def _after_fork_in_child() -> None:
    for file in lock_files:
        if not file.closed:
            detach_descriptor(file.fileno())
    listening = {each for endpoints in _all_endpoints for each in endpoints.listening}
    dialled = {each for endpoints in _all_endpoints for each in endpoints.dialled}
    lock_files.clear()
    _all_endpoints.clear()
    if listening or dialled:
        _detach_sockets(listening, dialled)


os.register_at_fork(after_in_child=_after_fork_in_child)
