"""What a forked child must not do with its parent's host."""

import os

from olane._values.errors import ErrorCode, StoreError


def check_not_forked(opened_by: int) -> None:
    """Raise unless this is the process with that id. A child has none of its parent's threads."""
    if os.getpid() != opened_by:
        raise StoreError(
            f"This host was opened by process {opened_by}, and cannot be used in a forked child. "
            "Open a new Host after the fork.",
            ErrorCode.INVALID_STATE,
        )


def detach_descriptor(descriptor: int) -> None:
    """Let go of an inherited socket or locked file, so that it dies with the parent.

    The number stays taken, since the object that has it may still close it.
    """
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, descriptor, inheritable=False)
    os.close(null)
