"""No SQLite connection is carried across a fork.

SQLite keeps its record of a file's locks for the whole process. A child inherits that record and
not the locks, so even a connection of its own would write unlocked, and corrupt the file. It would
also hang on any of SQLite's mutexes that another thread held at the fork.
"""

import os
import threading
from collections.abc import Callable
from weakref import WeakMethod, WeakSet

__all__ = ["ForkLock"]

_PATIENCE_SECONDS = 0.05


class ForkLock:
    """Hold it, with `with`, around each use of a connection. A fork waits until it is free.

    `before_fork` and `in_child` are methods of the connection's owner. If it is to a file, one of
    them closes it. Never make one of these locks while holding another.
    """

    def __init__(
        self,
        *,
        before_fork: Callable[[], None] | None = None,
        in_child: Callable[[], None] | None = None,
    ) -> None:
        self._lock = threading.RLock()
        self._before_fork = WeakMethod(before_fork) if before_fork else None
        self._in_child = WeakMethod(in_child) if in_child else None
        with _forking:
            _all_locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


_forking = threading.RLock()
_all_locks: WeakSet[ForkLock] = WeakSet()
_taken: list[ForkLock] = []


def _call(reference: WeakMethod[Callable[[], None]] | None) -> None:
    if reference and (method := reference()):
        method()


def _before_fork() -> None:
    _forking.acquire()
    locks = list(_all_locks)
    while busy := _take_all(locks):
        _release_taken()  # a long job, such as a delete, must not hold up the other connections
        with busy:
            pass
    for lock in locks:
        _call(lock._before_fork)


def _take_all(locks: list[ForkLock]) -> ForkLock | None:
    """Returns the first that stays busy, if one does."""
    for lock in locks:
        if not lock._lock.acquire(timeout=_PATIENCE_SECONDS):
            return lock
        _taken.append(lock)
    return None


def _release_taken() -> None:
    while _taken:
        _taken.pop()._lock.release()


def _release_all() -> None:
    _release_taken()
    _forking.release()


def _after_fork_in_child() -> None:
    for lock in _taken:
        _call(lock._in_child)
    _release_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_release_all, after_in_child=_after_fork_in_child
    )
