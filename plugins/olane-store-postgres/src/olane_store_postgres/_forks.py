"""A forked child lets go of its parent's connections.

The server frees an owner's lanes when its socket closes, and a socket is open for as long as any
process has it.
"""

import os
from typing import Any
from weakref import WeakSet

import psycopg

from olane.kit import detach_descriptor

_connections: WeakSet[psycopg.AsyncConnection[Any]] = WeakSet()
_forks_begun = 0
_forks_ended = 0


async def connect(**options: Any) -> psycopg.AsyncConnection[Any]:
    """A connection whose socket no child has."""
    while True:
        ended_before = _forks_ended
        db = await psycopg.AsyncConnection.connect(**options)
        _connections.add(db)
        if _forks_begun == ended_before:
            return db
        await db.close()  # a child has its socket, which was not yet known


def _before_fork() -> None:
    global _forks_begun
    _forks_begun += 1


def _after_fork_in_parent() -> None:
    global _forks_ended
    _forks_ended += 1


def _after_fork_in_child() -> None:
    global _forks_ended
    _forks_ended = _forks_begun
    for db in _connections:
        if not db.closed:
            detach_descriptor(db.fileno())
    _connections.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
